"""Evaluations in a run folder. Each is tied to the weights, problems and scoring that made it."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kit.evaluation import behaviour
from kit.evaluation.comparison import Comparison
from kit.evaluation.measure import Plan, measure, plan_of
from kit.evaluation.replays import IN_FULL, Replay, replay_of
from kit.evaluation.results import Evaluation, paired, read_policies, saved_results, side_by_side
from kit.progress import FractionalBar
from kit.restore import at_stage
from kit.rewards.hashes import hashes
from kit.rubric import Mark, Rubric, marks_whole_episodes
from kit.runs import stages
from kit.runs.changes import alike, differing
from kit.runs.files import write_json
from kit.runs.folder import Run, evaluation_file
from kit.runs.record import Behaviour, Probe
from kit.seeds import fingerprint_of
from kit.types import Episode, Policy, Reward, Scripted, Task

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy


def _with_progress(
    label: str, policy: Policy, task: Task, plan: Plan, rewards: Sequence[Reward], n: int = 1
) -> Evaluation:
    """Measure under a progress bar, and keep the episodes."""
    replays: list[Replay] = []

    def watch(episode: Episode, mark: Mark) -> None:
        replays.append(replay_of(task, episode, mark, in_full=len(replays) < IN_FULL and n == 1))

    label = f"Evaluating {label}" + f", best of {n}" * (n > 1)
    delay = 1 if isinstance(policy, Scripted) else 0  # most baselines are done at once
    with FractionalBar(desc=label, total=plan.episodes, unit="problem", delay=delay) as bar:
        return replace(measure(policy, task, plan, rewards, n, watch, bar.reach), episodes=replays)


def _problems_of(task: Task, plan: Plan) -> str:
    """Hash what is played. The name of a data file isn't part of it, so the file may move."""
    data = [problem.data for problem in plan.problems(task)]
    return behaviour.digest([task.fingerprint or task.name, plan.values(), data])


def _names(task: Task, plan: Plan, signature: str) -> dict[str, Any]:
    """Name the problems of a result, and the series that they are the first of."""
    any_size = replace(plan, episodes=1, sampling=replace(plan.sampling, max_new_tokens=0))
    return {
        "problems": _problems_of(task, plan) + signature,
        "series": _problems_of(task, any_size) + signature,
    }


def evaluate_policy(
    policy: Policy, task: Task, plan: Plan, rewards: Sequence[Reward]
) -> Evaluation:
    """Evaluate a policy as it is, and save nothing."""
    names = _names(task, plan, behaviour.signature(task, Rubric(task, rewards).deciding))
    return replace(_with_progress("the policy", policy, task, plan, rewards), **names)


def evaluate_stage(
    policy: LoraPolicy,
    task: Task,
    run: Run,
    stage: str,
    split: str,
    known: Sequence[Reward] = (),
    may_replace: bool = True,
) -> Evaluation:
    """Evaluate a stage and the task's baselines, unless the saved results still hold.

    If they don't, every stage that they covered is evaluated again, so that all stay comparable.
    Unless it `may_replace` them, only this stage is, and its result isn't saved.
    """
    plan, saved = plan_of(task, run.config, split), run.evaluations(split)
    results, weights, wanted = read_policies(saved), saved.get("weights", {}), {stage}
    rubric = Rubric(task, known)
    rewards, same_score = rubric.deciding, saved.get("score") == rubric.name

    def best_of(name: str) -> int:
        """Return how many replies to sample for a best-of-N result that is missing, or else 0."""
        n = run.config.eval_best_of
        has = name in results and getattr(results[name].best_of, "n", 0) == n
        return n if n > 1 and not has and (name != "base" or marks_whole_episodes(task)) else 0

    # Results that the user's rewards scored stand while those rewards aren't at hand.
    is_saved = stage in results and not best_of(stage)
    if is_saved and not (known or same_score) and _still_holding(run, saved, task, plan, ()):
        return saved_results(run, split)[stage]

    if seen := _still_holding(run, saved, task, plan, rewards) if same_score else None:
        first = next(iter(results.values()))
        names: dict[str, Any] = {"problems": first.problems, "series": first.series}
    elif results and not may_replace:
        print("The run was trained with other rewards, so this score isn't saved over its own.")
        with at_stage(policy, run, stage):
            return evaluate_policy(policy, task, plan, known)
    else:
        if results:
            _explain(saved, rubric)
        wanted |= {s for s in stages.STAGES if s in results and stages.identity(run.path, s)}
        results, weights, seen = {}, {}, behaviour.observe(task, rewards)
        names = _names(task, plan, behaviour.signature(task, rewards, seen))
    if not known and stage not in results:
        _name_missing_rewards(run, rubric)

    shaping = _shaping(rubric)
    earlier = saved.get("measured_with", {}).get("shaping", {})
    edited = {name for name in shaping if earlier.get(name, shaping[name]) != shaping[name]}
    before, results = results, {name: _without(r, edited) for name, r in results.items()}
    players = {**task.baselines(), **dict.fromkeys(sorted(wanted), policy)}
    for name, player in players.items():
        n = best_of(name) if name in wanted else 0
        if name in results and not n:
            continue
        with at_stage(policy, run, name) if name in wanted else nullcontext():
            if name not in results:
                result = _with_progress(name, player, task, plan, known)
                results[name] = replace(result, **names)
                weights[name] = stages.identity(run.path, name) if name in wanted else ""
            if n:
                best = _with_progress(name, player, task, plan, known, n)
                results[name] = replace(results[name], best_of=replace(best, **names))

    if results != before or "measured_with" not in saved:
        seen = behaviour.extend(task, rewards, seen, _probes(results[stage].episodes[:4], split))
        for name, result in results.items():
            if result.episodes and split == "test":
                write_json(run.path / "episodes" / f"{name}.json", result.episodes)
        measured_with = {
            "problems": _problems_of(task, plan),
            "rewards": _described(rewards),
            "shaping": earlier | shaping,
            "behaviour": seen.model_dump(),
        }
        summary = {"score": rubric.name, **plan.to_json(), **_summary(results)}
        write_json(
            evaluation_file(run, split),
            summary | {"weights": weights, "measured_with": measured_with},
        )
    return saved_results(run, split)[stage]


def _shaping(rubric: Rubric) -> dict[str, str]:
    """Hash the rewards that are only reported. Editing one is no reason to evaluate again."""
    others = (reward for reward in rubric.reported if reward not in rubric.deciding)
    return {reward.name: fingerprint_of(hashes(reward.function)) for reward in others}


def _without(result: Evaluation, rewards: Container[str]) -> Evaluation:
    return replace(
        result,
        rewards={name: mean for name, mean in result.rewards.items() if name not in rewards},
        best_of=result.best_of and _without(result.best_of, rewards),
    )


def _explain(saved: Mapping[str, Any], rubric: Rubric) -> None:
    why = "The saved evaluations may be of other problems, settings or scoring"
    if saved.get("score") != rubric.name:
        why = f"The score was {saved.get('score')} and is now {rubric.name}"
    print(f"{why}, so {', '.join(saved['policies'])} will be evaluated again.")


def _name_missing_rewards(run: Run, rubric: Rubric) -> None:
    trained = [reward.name for reward in run.record.rewards if reward.weight]
    if trained and rubric.own and {own.name for own in rubric.own}.isdisjoint(trained):
        print(
            f"The run was trained with rewards that aren't at hand ({', '.join(trained)}), so the "
            f"score is the task's own {rubric.name}. To score by them, give rewards= or --reward."
        )


def _summary(results: Mapping[str, Evaluation]) -> dict[str, Any]:
    names = [name for name in (*stages.STAGES, *results) if name in results]
    ordered = side_by_side({name: results[name] for name in names})
    return {
        "policies": {name: result.to_json() for name, result in ordered.items()},
        "best_of": {name: r.best_of.to_json() for name, r in ordered.items() if r.best_of},
        "differences": Comparison(paired(ordered)).differences,
    }


def _described(rewards: Sequence[Reward]) -> list[Any]:
    return [
        [r.name, float(r.weight), r.task, *([] if r.success is None else [float(r.success)])]
        for r in rewards
    ]


def _probes(replays: Sequence[Mapping[str, Any]], split: str) -> list[Probe]:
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
        scores = [m.total or 0.0 for m in Rubric(task, rewards).grade(episodes, in_full=False)]
        return all(alike(float(r["score"]), float(s)) for r, s in zip(replays, scores, strict=True))
    return False
