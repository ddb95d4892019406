"""Playing a policy on a fixed set of problems."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from kit.config import Config
from kit.evaluation.replays import confusions
from kit.evaluation.results import Evaluation
from kit.evaluation.scoring import Grade, Scoring
from kit.rollout import State, play, try_reply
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


def samples_whole_episodes(task: Task) -> bool:
    """Say whether best-of-N picks among independent episodes, which also give pass@k."""
    return task.credit == "episode" or task.max_turns == 1


class _Progress:
    """Turns decoding work and finished episodes into a count of problems that rises steadily."""

    def __init__(
        self, problems: int, n: int, turns: int, report: Callable[[float], object]
    ) -> None:
        self.problems, self.report = problems, report
        self.most_replies, self.replies = problems * n * turns, 0.0
        self.ended = 0.0

    def decoded(self, replies: float) -> None:
        self.replies += replies
        # An episode may end at any turn, so both counts understate how much is done.
        left = max(1 - self.replies / self.most_replies, 0) * (1 - self.ended / self.problems)
        self.report(self.problems * (1 - left))

    def finished(self, problems: float) -> None:
        self.ended += problems
        self.decoded(0)


def _play(
    policy: Policy,
    scoring: Scoring,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
    n: int,
    report: Callable[[float], object],
) -> list[tuple[Episode, Grade, int]]:
    """Return each problem's episode, its grade, and how many of its sampled episodes passed.

    With `n` above 1, the rewards pick among `n` whole episodes, or among `n` replies at each turn.
    """
    task = scoring.task
    progress = _Progress(len(problems), n, task.max_turns, report)
    temperature = sampling.temperature or float(n > 1)
    sampling = replace(sampling, temperature=temperature, progress=progress.decoded)

    def choose(state: State, prompt: list[Message], replies: list[Reply]) -> Reply:
        paid = scoring.paid([try_reply(task, state, prompt, reply) for reply in replies])
        return replies[max(range(n), key=lambda i: paid[i].score)]

    copies = n if samples_whole_episodes(task) else 1
    repeated = [problem for problem in problems for _ in range(copies)]
    chooser, finished = choose if n > copies else None, partial(progress.finished, 1 / copies)
    played = play(policy, task, repeated, sampling, seed, chooser, n // copies, finished)
    grades = scoring.grade(played)
    paid = grades if copies == 1 or scoring.replaces else scoring.paid(played)
    results = []
    for start in range(0, len(played), copies):
        group = range(start, start + copies)
        best = max(group, key=lambda i: paid[i].score)
        results.append((played[best], grades[best], sum(grades[i].passed for i in group)))
    return results


def measure(
    policy: Policy,
    task: Task,
    plan: Plan,
    rewards: Sequence[Reward] = (),
    n: int = 1,
    watch: Callable[[Episode, float], object] = lambda episode, score: None,
    report: Callable[[float], object] = lambda done: None,
) -> Evaluation:
    """Play a plan and score it as `Scoring` says. `report` is told how many problems are done."""
    scoring, problems = Scoring(task, rewards), plan.problems(task)
    episodes: list[Episode] = []
    grades, passes = [], []

    def report_batch(done: float) -> None:
        report(len(episodes) + done)

    for start in range(0, len(problems), _SIDE_BY_SIDE):
        some, seed = problems[start : start + _SIDE_BY_SIDE], seed_of("eval", start)
        for episode, grade, passed in _play(
            policy, scoring, some, plan.sampling, seed, n, report_batch
        ):
            watch(episode, grade.score)
            episodes.append(episode)
            grades.append(grade)
            passes.append(passed)
    turns = [turn for episode in episodes for turn in episode.turns]
    valid = [bool(turn.step.info["valid"]) for turn in turns if "valid" in turn.step.info]
    verbs = Counter(verb for turn in turns if (verb := turn.step.info.get("verb")))
    scores, marks = [grade.score for grade in grades], [grade.mark for grade in grades]
    failures = [e for e, grade in zip(episodes, grades, strict=True) if not grade.passed]
    return Evaluation(
        scores=scores,
        problems=plan.name(task),
        score_name=scoring.name,
        valid_rate=fmean(valid) if valid else None,
        verbs={verb: count / verbs.total() for verb, count in verbs.most_common()},
        truncated=fmean(turn.reply.truncated for turn in turns),
        n=n,
        marks=marks if marks != scores else (),
        passes=passes if n > 1 and samples_whole_episodes(task) else (),
        task_score=_task_score(scoring, episodes),
        confusions=confusions(task.answer_labels, failures) or (),
    )


def _task_score(scoring: Scoring, episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the task's own mean score where the user's rewards took its place.

    It is the check on those rewards: a model that games them doesn't raise it.
    """
    own = Scoring(scoring.task, scoring.own)
    if not (scoring.replaces and scoring.own) or own.replaces:
        return {}
    return {own.name: fmean(grade.score for grade in own.grade(episodes))}
