"""Evaluations in a run folder. Each is tied to the weights, problems and scoring that made it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from kit.evaluation import behaviour
from kit.evaluation.measure import Plan, measure, plan_of, scores_of
from kit.evaluation.results import Comparison, Evaluation, read_policies
from kit.rollout import State, pictures_of, text_of
from kit.runs import stages
from kit.runs.changes import alike, differing
from kit.runs.files import write_json
from kit.runs.folder import Run, evaluation_file
from kit.runs.record import Behaviour, Probe
from kit.types import Episode, Policy, Reward, Task

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy

KEPT_EPISODES = 12
Replays = list[dict[str, Any]]


def _replay(task: Task, episode: Episode, score: float) -> dict[str, Any]:
    start, *pictures = pictures_of(task, State(episode.problem), episode.turns)
    turns = [
        {
            "prompt": text_of(turn.prompt),
            "reply": turn.reply.text,
            "reward": turn.step.reward,
            "info": turn.step.info,
            "picture": picture,
        }
        for turn, picture in zip(episode.turns, pictures, strict=True)
    ]
    problem = episode.problem
    return {
        "index": problem.index,
        "level": problem.level,
        "score": score,
        "picture": start,
        "turns": turns,
    }


def _with_progress(
    label: str, policy: Policy, task: Task, plan: Plan, rewards: Sequence[Reward], n: int = 1
) -> tuple[Evaluation, Replays]:
    """Measure under a progress bar. Also return the first episodes, whatever their scores."""
    replays: Replays = []

    def watch(episode: Episode, score: float) -> None:
        if len(replays) < KEPT_EPISODES:
            replays.append(_replay(task, episode, score))

    label = f"Evaluating {label}" + f", best of {n}" * (n > 1)
    with tqdm(desc=label, total=plan.episodes, unit="episode", delay=1) as bar:
        return measure(policy, task, plan, rewards, n, watch, bar.update), replays


def _problems_of(task: Task, plan: Plan) -> str:
    """Hash what is played. The name of a data file isn't part of it, so the file may move."""
    data = [problem.data for problem in plan.problems(task)]
    return behaviour.digest([task.fingerprint or task.name, plan.values(), data])


def evaluate_policy(
    policy: Policy, task: Task, plan: Plan, rewards: Sequence[Reward]
) -> Evaluation:
    """Evaluate a policy as it is, and save nothing."""
    basis = _problems_of(task, plan) + behaviour.signature(task, rewards)
    return replace(_with_progress("the policy", policy, task, plan, rewards)[0], problems=basis)


def evaluate_stage(
    policy: LoraPolicy, task: Task, run: Run, stage: str, split: str, rewards: Sequence[Reward]
) -> Evaluation:
    """Evaluate a stage and the task's baselines, unless the saved results still hold.

    If they don't, every stage that they covered is evaluated again, so that all stay comparable.
    """
    plan, saved = plan_of(task, run.config, split), run.evaluations(split)
    results, weights, wanted = read_policies(saved), saved.get("weights", {}), {stage}
    if seen := _still_holding(run, saved, task, plan, rewards):
        basis = next(iter(results.values())).problems
    else:
        if results:
            print(
                "The saved evaluations may be of other problems, settings or scoring, so "
                f"{', '.join(results)} will be evaluated again."
            )
        wanted |= {s for s in stages.STAGES if s in results and stages.identity(run.path, s)}
        results, weights, seen = {}, {}, behaviour.observe(task, rewards)
        basis = _problems_of(task, plan) + behaviour.signature(task, rewards, seen)

    before, replays = dict(results), {}
    players = {**task.baselines(), **dict.fromkeys(sorted(wanted), policy)}
    for name, player in players.items():
        n = run.config.eval_best_of if name in wanted and name != "base" else 1
        lacks_best = n > 1 and not (name in results and getattr(results[name].best_of, "n", 0) == n)
        if name in results and not lacks_best:
            continue
        with policy.stage(run, name) if name in wanted else nullcontext():
            if name not in results:
                result, replays[name] = _with_progress(name, player, task, plan, rewards)
                results[name] = replace(result, problems=basis)
                weights[name] = stages.identity(run.path, name) if name in wanted else ""
            if lacks_best:
                best = _with_progress(name, player, task, plan, rewards, n)[0]
                results[name] = replace(results[name], best_of=replace(best, problems=basis))

    if results != before or "measured_with" not in saved:
        seen = behaviour.extend(task, rewards, seen, _probes(replays.get(stage, [])[:4], split))
        for name in replays if split == "test" else ():
            write_json(run.path / "episodes" / f"{name}.json", replays[name])
        measured_with = {
            "problems": _problems_of(task, plan),
            "rewards": _described(rewards),
            "behaviour": seen.model_dump(),
        }
        summary = {"score": task.score_name, **plan.to_json(), **_summary(results)}
        write_json(
            evaluation_file(run, split),
            summary | {"weights": weights, "measured_with": measured_with},
        )
    return results[stage]


def _summary(results: Mapping[str, Evaluation]) -> dict[str, Any]:
    ordered = {name: results[name] for name in (*stages.STAGES, *results) if name in results}
    return {
        "policies": {name: result.to_json() for name, result in ordered.items()},
        "best_of": {name: r.best_of.to_json() for name, r in ordered.items() if r.best_of},
        "differences": Comparison(ordered).differences,
    }


def _described(rewards: Sequence[Reward]) -> list[Any]:
    return [[reward.name, float(reward.weight), reward.task] for reward in rewards]


def _probes(replays: Replays, split: str) -> list[Probe]:
    return [
        Probe(
            split=split,
            level=r["level"],
            index=r["index"],
            replies=[t["reply"] for t in r["turns"]],
        )
        for r in replays
    ]


def _still_holding(
    run: Run, saved: Mapping[str, Any], task: Task, plan: Plan, rewards: Sequence[Reward]
) -> Behaviour | None:
    """Return the behaviour that the saved results rest on, or None if they can't be trusted."""
    if not saved.get("policies"):
        return None
    if not (measured_with := saved.get("measured_with")):
        return (
            behaviour.observe(task, rewards) if _replays_alike(run, task, plan, rewards) else None
        )
    if measured_with["problems"] != _problems_of(task, plan):
        return None
    if rewards and measured_with["rewards"] != _described(rewards):
        return None
    old = Behaviour.model_validate(measured_with["behaviour"])
    new = behaviour.observe(task, rewards, old)
    pairs = [(old.task, new.task), *((old.rewards.get(k, {}), v) for k, v in new.rewards.items())]
    return None if any(differing(*pair) for pair in pairs) else old


def _replays_alike(run: Run, task: Task, plan: Plan, rewards: Sequence[Reward]) -> bool:
    """Check results from format 1, which saved no behaviour, by scoring their episodes again."""
    results = read_policies(run.evaluations(plan.split))
    if plan.split != "test" or any(r.problems != plan.name(task) for r in results.values()):
        return False
    replays = [replay for name in results for replay in run.episodes(name)]
    with suppress(Exception):  # evaluating again will report it
        episodes = [behaviour.replay(task, probe) for probe in _probes(replays, plan.split)]
        scores = scores_of(task, rewards, episodes)
        return all(alike(float(r["score"]), float(s)) for r, s in zip(replays, scores, strict=True))
    return False
