"""Draw groups from a real policy, to see what training would have to work with."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from kit.auditing.findings import Finding
from kit.auditing.marks import TOLERANCE, Marks
from kit.auditing.probes import Trial, trial_of
from kit.config import Config
from kit.progress import Bar, FractionalBar
from kit.rollout import State, branch
from kit.rubric import Rubric
from kit.types import Episode, Policy, Problem, Reply, Reward, Sampling, Task

GROUPS = 8
_LONGER = 4
# An update passes over the same tokens as sampling did, forwards and then backwards.
_STEP_OVER_SAMPLING = (1.5, 4.0)


@dataclass(frozen=True)
class Measured:
    """Shares from 0 to 1: of replies for the first three, and of groups for the next two.

    `solved` and `dead` are None where success is unknown.
    """

    solved: float | None
    truncated: float
    never_ending: float
    tied: float
    dead: float | None
    replies: int
    limit: int
    longest_finished: int
    steps: int
    sampling_seconds: float
    run_minutes: tuple[float, float]
    unpaid: tuple[str, ...] = ()  # the rewards with a weight that gave no reply anything

    def __str__(self) -> str:
        low, high = self.run_minutes
        succeed = "" if self.solved is None else f"{self.solved:.0%} succeed, "
        return (
            f"Of the model's {self.replies} replies, {succeed}"
            f"{self.truncated:.0%} are cut off at {self.limit} tokens and {self.never_ending:.0%} "
            f"never end. {self.tied:.0%} of groups are tied. Sampling a step takes "
            f"{self.sampling_seconds:.1f} s, so {self.steps} steps should take {low:.1f} to "
            f"{high:.1f} minutes."
        )


def _replies(groups: Sequence[Sequence[Episode]]) -> list[Reply]:
    return [turn.reply for group in groups for episode in group for turn in episode.turns]


def _cut_share(replies: Sequence[Reply]) -> float:
    return sum(reply.truncated for reply in replies) / len(replies)


def _draw(
    policy: Policy, task: Task, states: Sequence[State], n: int, sampling: Sampling, seed: int
) -> list[list[Episode]]:
    most = len(states) * n * (task.max_turns if task.credit == "episode" else 1)
    with FractionalBar(desc="Sampling replies", total=most, delay=3) as bar:
        groups = branch(policy, task, states, n, replace(sampling, progress=bar.advance), seed)
        bar.reach(most)  # episodes may end before their last turn
    return groups


def measure(
    policy: Policy,
    task: Task,
    rewards: Sequence[Reward],
    problems: Sequence[Problem],
    config: Config,
) -> tuple[Measured, list[Trial], list[Marks]]:
    """Also return the replies, as a trial for each place in a group, and each reward's marks."""
    sampling, states = config.sampling(task), [State(problem) for problem in problems]
    began = time.perf_counter()
    groups = _draw(policy, task, states, config.group_size, sampling, config.seed)
    drawn = time.perf_counter()
    trials = [trial_of(task, f"model {i}", one) for i, one in enumerate(zip(*groups, strict=True))]
    rubric, tied, dead = Rubric(task, rewards), [], []
    marked = [
        rubric.mark([trial.samples[place][0] for trial in trials])
        for place in Bar(range(len(groups)), desc="Scoring groups", delay=1)
    ]
    for group in marked:
        totals = [mark.total for mark in group if mark.total is not None] or [0.0]
        tied.append(max(totals) - min(totals) <= TOLERANCE)
        dead.append(tied[-1] and not any(mark.success for mark in group))
    successes = [mark.success for group in marked for mark in group if mark.success is not None]
    marks = [
        Marks(r, {t.label: [[g[i].scores[r.name]] for g in marked] for i, t in enumerate(trials)})
        for r in rewards
    ]
    per_step = config.groups / len(states)
    seconds, scoring = (drawn - began) * per_step, (time.perf_counter() - drawn) * per_step
    low, high = ((seconds * k + scoring) * config.steps / 60 for k in _STEP_OVER_SAMPLING)

    replies = _replies(groups)
    cut = [s for s, group in zip(states, groups, strict=True) if _cut_share(_replies([group]))]
    longer, never_ending = [], 0.0
    if cut:
        roomy = replace(sampling, max_new_tokens=_LONGER * sampling.max_new_tokens)
        longer = _replies(_draw(policy, task, cut[:2], 8, roomy, config.seed))
        never_ending = min(_cut_share(replies), _cut_share(longer) * len(cut) / len(states))
    measured = Measured(
        solved=fmean(successes) if successes else None,
        truncated=_cut_share(replies),
        never_ending=never_ending,
        tied=sum(tied) / len(groups),
        dead=fmean(dead) if successes else None,
        replies=len(replies),
        limit=sampling.max_new_tokens,
        longest_finished=max((len(r.ids) for r in replies + longer if not r.truncated), default=0),
        steps=config.steps,
        sampling_seconds=seconds,
        run_minutes=(low, high),
        unpaid=tuple(
            one.reward.name
            for one in marks
            if one.reward.weight > 0 and not any(map(any, one.values()))
        ),
    )
    return measured, trials, marks


def advice(measured: Measured) -> Iterator[Finding]:
    warm_start = "Run kit.warm_start first"
    if measured.never_ending >= 0.25:
        yield Finding(
            "never_ends",
            f"{measured.never_ending:.0%} of replies don't end even at {_LONGER * measured.limit} "
            f"tokens. {warm_start}, which teaches the model to stop, or use an instruct model.",
            severity="problem" if measured.never_ending >= 0.5 else "note",
        )
    if measured.truncated - measured.never_ending >= 0.2:
        enough = 8 * math.ceil(max(measured.longest_finished, measured.limit + 1) / 8)
        yield Finding(
            "truncated",
            f"{measured.truncated:.0%} of replies are cut off at {measured.limit} tokens. Set "
            f"max_new_tokens={enough}, or teach shorter replies with kit.warm_start.",
            severity="problem" if measured.truncated >= 0.8 else "note",
        )
    if measured.tied >= 0.5:
        fix = (
            f"{warm_start}, use easier problems, or add a reward that gives part marks."
            if measured.dead is None or 2 * measured.dead >= measured.tied
            else "The model already solves most of them: use harder problems."
        )
        yield Finding(
            "tied",
            f"In {measured.tied:.0%} of groups every reply earns the same, which teaches nothing. "
            + fix,
            severity="problem" if measured.tied >= 0.85 else "note",
        )
    elif measured.solved == 0:
        yield Finding(
            "unsolved",
            f"None of {measured.replies} replies succeeded, so only side rewards would teach. "
            f"{warm_start}, or use easier problems.",
            severity="note",
        )
