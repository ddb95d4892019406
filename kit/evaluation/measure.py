"""Playing a policy on a fixed set of problems."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from kit.config import Config
from kit.evaluation.results import Evaluation
from kit.rewards.scoring import score
from kit.rollout import State, play, samples_of, try_reply
from kit.types import (
    Episode,
    KitError,
    Message,
    Policy,
    Problem,
    Reply,
    Reward,
    Sampling,
    Task,
    fingerprint_of,
    seed_of,
)

_SIDE_BY_SIDE = 64


@dataclass(frozen=True)
class Plan:
    """What is played. None of it depends on the run's seed, so that runs can be compared."""

    split: str
    episodes: int
    levels: tuple[int, ...]
    sampling: Sampling

    def problems(self, task: Task) -> list[Problem]:
        count = len(self.levels)
        return [
            task.problem(self.split, self.levels[i % count], i // count)
            for i in range(self.episodes)
        ]

    def to_json(self) -> dict[str, Any]:
        """Saved results are recognised by a hash of these values, so the fields must stay."""
        names = ("max_new_tokens", "temperature", "top_p", "top_k")
        return vars(self) | {"sampling": {name: getattr(self.sampling, name) for name in names}}

    def values(self) -> list[Any]:
        *values, sampling = self.to_json().values()
        return [*values, list(sampling.values())]

    def name(self, task: Task) -> str:
        return fingerprint_of(task.name, task.fingerprint, self.values())


def plan_of(task: Task, config: Config, split: str = "test") -> Plan:
    levels, size = config.levels_of(task), task.size(split)
    # Each evaluation seed has problems of its own: at temperature 0 a repeat would add nothing.
    episodes = config.eval_episodes * config.eval_seeds
    episodes = config.validation_episodes if split == "validation" else episodes
    episodes = episodes if size is None else min(episodes, size * levels)
    if not episodes:
        raise KitError(f"There are no {split} problems to play. Raise eval_episodes, or add rows.")
    sampling = replace(config.sampling(task), temperature=config.eval_temperature)
    return Plan(split, episodes, tuple(range(levels)), sampling)


def _totals(task: Task, rewards: Sequence[Reward], episodes: Sequence[Episode]) -> list[float]:
    samples = [samples_of(task, episode) for episode in episodes]
    totals = iter(score(rewards, [sample for some in samples for sample in some]).totals)
    return [sum(next(totals) or 0.0 for _ in some) for some in samples]


def scores_of(task: Task, rewards: Sequence[Reward], episodes: Sequence[Episode]) -> list[float]:
    """Return the task's own score of each episode, or failing that the rewards' total."""
    own = [task.score(episode) for episode in episodes]
    unscored = [episode for episode, value in zip(episodes, own, strict=True) if value is None]
    totals = iter(_totals(task, rewards, unscored) if unscored else ())
    return [next(totals) if value is None else value for value in own]


def _best_episodes(
    policy: Policy,
    task: Task,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
    rewards: Sequence[Reward],
    n: int,
) -> list[Episode]:
    """Let the rewards pick among `n` replies at each turn, or among `n` whole episodes."""
    if task.credit == "episode":
        played = play(policy, task, [p for p in problems for _ in range(n)], sampling, seed)
        totals = _totals(task, rewards, played)
        starts = range(0, len(played), n)
        return [played[max(range(i, i + n), key=totals.__getitem__)] for i in starts]

    def choose(state: State, prompt: list[Message], replies: list[Reply]) -> Reply:
        totals = _totals(task, rewards, [try_reply(task, state, prompt, r) for r in replies])
        return replies[totals.index(max(totals))]

    return play(policy, task, problems, sampling, seed, choose, n)


def measure(
    policy: Policy,
    task: Task,
    plan: Plan,
    rewards: Sequence[Reward] = (),
    n: int = 1,
    watch: Callable[[Episode, float], object] = lambda episode, score: None,
    finished: Callable[[], object] = lambda: None,
) -> Evaluation:
    """Play and score a plan. The task's own rewards measure; `rewards` stand in if it has none."""
    rewards = task.rewards or rewards
    problems, episodes, scores = plan.problems(task), [], []
    for start in range(0, len(problems), _SIDE_BY_SIDE):
        some, seed = problems[start : start + _SIDE_BY_SIDE], seed_of("eval", start)
        if n == 1:
            played = play(policy, task, some, plan.sampling, seed, finished=finished)
        else:
            varied = replace(plan.sampling, temperature=plan.sampling.temperature or 1.0)
            played = _best_episodes(policy, task, some, varied, seed, rewards, n)
        for episode, value in zip(played, scores_of(task, rewards, played), strict=True):
            watch(episode, value)
            if n > 1:
                finished()
            episodes.append(episode)
            scores.append(value)
    turns = [turn for episode in episodes for turn in episode.turns]
    valid = [bool(turn.step.info["valid"]) for turn in turns if "valid" in turn.step.info]
    verbs = Counter(verb for turn in turns if (verb := turn.step.info.get("verb")))
    return Evaluation(
        scores=scores,
        problems=plan.name(task),
        score_name=task.score_name,
        valid_rate=fmean(valid) if valid else None,
        verbs={verb: count / verbs.total() for verb, count in verbs.most_common()},
        truncated=fmean(turn.reply.truncated for turn in turns),
        n=n,
    )
