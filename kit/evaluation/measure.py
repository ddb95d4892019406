"""Playing a policy on a fixed set of problems."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from kit.config import Config
from kit.evaluation.replays import confusions
from kit.evaluation.results import Evaluation, means
from kit.rewards.outage import MissingMarks
from kit.rollout import State, play, try_reply
from kit.rubric import Mark, Rubric, marks_whole_episodes
from kit.seeds import fingerprint_of, seed_of, seeded
from kit.tasks.mixture import parts_of, repeats
from kit.tasks.tools import questions_of
from kit.types import Episode, KitError, Message, Policy, Problem, Reply, Reward, Sampling, Task

_SIDE_BY_SIDE = 64


@dataclass(frozen=True)
class Plan:
    """What is played. None of it depends on the run's seed, so that runs can be compared."""

    split: str
    episodes: int
    levels: tuple[int, ...]
    sampling: Sampling

    def problems(self, task: Task) -> list[Problem]:
        places = ((level, index) for index in itertools.count() for level in self.levels)
        # A problem that was played twice would make the interval too narrow.
        fresh = (place for place in places if not repeats(task, *place))
        return [task.problem(self.split, *at) for at in itertools.islice(fresh, self.episodes)]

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
    if size is not None:
        parts = parts_of(task).values()
        episodes = min(episodes, size * sum(min(levels, p.levels) for p in parts) // len(parts))
    if not episodes:
        raise KitError(f"There are no {split} problems to play. Raise eval_episodes, or add rows.")
    sampling = replace(config.sampling(task), temperature=config.eval_temperature)
    return Plan(split, episodes, tuple(range(levels)), sampling)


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


@dataclass(frozen=True)
class _Played:
    """A problem's episode, its mark, and how many of its sampled episodes succeeded."""

    episode: Episode
    mark: Mark
    passes: int


def _best(totals: Sequence[float | None]) -> int:
    known = [-math.inf if total is None else total for total in totals]
    return known.index(max(known))


def _play(
    policy: Policy,
    rubric: Rubric,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
    n: int,
    report: Callable[[float], object],
    in_full: bool,
) -> list[_Played]:
    """With `n` above 1, the rewards pick among `n` episodes, or among `n` replies at each turn."""
    task = rubric.task
    progress = _Progress(len(problems), n, task.max_turns, report)
    temperature = sampling.temperature or float(n > 1)
    sampling = replace(sampling, temperature=temperature, progress=progress.decoded)

    def choose(state: State, prompt: list[Message], replies: list[Reply]) -> Reply:
        return replies[_best(rubric.paid([try_reply(task, state, prompt, r) for r in replies]))]

    copies = n if marks_whole_episodes(task) else 1
    repeated = [problem for problem in problems for _ in range(copies)]
    chooser, finished = choose if n > copies else None, partial(progress.finished, 1 / copies)
    played = play(policy, task, repeated, sampling, seed, chooser, n // copies, finished)
    with seeded(seed):
        marks = rubric.grade(played, in_full)
    paid = [m.total for m in marks] if copies == 1 or rubric.replaces else rubric.paid(played)
    results = []
    for start in range(0, len(played), copies):
        group = slice(start, start + copies)
        best = start + _best(paid[group])
        passes = sum(bool(mark.success) for mark in marks[group])
        results.append(_Played(played[best], marks[best], passes))
    return results


def measure(
    policy: Policy,
    task: Task,
    plan: Plan,
    rewards: Sequence[Reward] = (),
    n: int = 1,
    watch: Callable[[Episode, Mark], object] = lambda episode, mark: None,
    report: Callable[[float], object] = lambda done: None,
    in_full: bool = True,
) -> Evaluation:
    """Play a plan and mark it by its `Rubric`. `report` is told how many problems are done.

    Unless `in_full`, only the scores are wanted.
    """
    rubric, problems = Rubric(task, rewards), plan.problems(task)
    played: list[_Played] = []

    def report_batch(done: float) -> None:
        report(len(played) + done)

    for start in range(0, len(problems), _SIDE_BY_SIDE):
        some, seed = problems[start : start + _SIDE_BY_SIDE], seed_of("eval", start)
        played += _play(policy, rubric, some, plan.sampling, seed, n, report_batch, in_full)
    scored = [(one, one.mark.total) for one in played if one.mark.total is not None]
    if not scored:
        raise MissingMarks(
            f"The score {rubric.name} was None for all {len(played)} {plan.split} replies, so this "
            "evaluation isn't kept. Check what the rewards return, and run it again."
        )
    for one, _ in scored:
        watch(one.episode, one.mark)
    result = Evaluation(
        scores=[score for _, score in scored],
        problems=plan.name(task),
        score_name=rubric.name,
        n=n,
        unscored=[i for i, one in enumerate(played) if one.mark.total is None] or (),
    )
    return _with_details(result, rubric, [one for one, _ in scored]) if in_full else result


def _with_details(result: Evaluation, rubric: Rubric, played: Sequence[_Played]) -> Evaluation:
    episodes = [one.episode for one in played]
    turns = [turn for episode in episodes for turn in episode.turns]
    valid = [bool(turn.step.info["valid"]) for turn in turns if "valid" in turn.step.info]
    verbs = Counter(verb for turn in turns if (verb := turn.step.info.get("verb")))
    successes = [one.mark.success for one in played if one.mark.success is not None]
    is_known = len(successes) == len(played)
    failures = [one.episode for one in played if one.mark.success is False]
    return replace(
        result,
        valid_rate=fmean(valid) if valid else None,
        verbs={verb: count / verbs.total() for verb, count in verbs.most_common()},
        truncated=fmean(turn.reply.truncated for turn in turns),
        successes=successes if is_known else (),
        rewards=means([one.mark.scores for one in played]),
        passes=[one.passes for one in played] if is_known and result.n > 1 else (),
        task_score=_task_score(rubric, episodes),
        confusions=confusions(questions_of(rubric.task).answer_labels, failures) or (),
    )


def _task_score(rubric: Rubric, episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the task's own mean score where the user's rewards took its place.

    It is the check on those rewards: a model that games them doesn't raise it.
    """
    own = Rubric(rubric.task, rubric.own)
    if not (rubric.replaces and rubric.own) or own.replaces:
        return {}
    return means([{own.name: mark.total} for mark in own.grade(episodes, in_full=False)])
