"""Finds the rewards that a run was given, for an evaluation that isn't given any."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kit.rewards.scoring import RewardError
from kit.rewards.source import load_reward
from kit.rubric import Rubric
from kit.runs import trust
from kit.runs.folder import Run
from kit.types import Reward, Task

# A function from a notebook's cell can't be saved in the run, so this process keeps it.
_given: dict[tuple[Path, str], Sequence[Reward] | None] = {}


def _key(run: Run) -> tuple[Path, str]:
    return run.path.resolve(), run.record.id


@contextmanager
def naming(run: Run, task: Task, rewards: Sequence[Reward]) -> Iterator[None]:
    """Make these the rewards of the run's later evaluations, unless they turn out to be broken."""
    # Rewards that come with a task aren't kept, as it may be edited and loaded again.
    is_new = Rubric(task, rewards).rewards != Rubric(task).rewards
    _given[_key(run)] = rewards if is_new else None
    try:
        yield
    except RewardError:
        _given.pop(_key(run), None)
        raise


def _can_load(run: Run, source: str) -> bool:
    is_there = Path(source.rpartition(":")[0]).expanduser().is_file()
    return is_there and trust.was_named(run.record, source)


def recorded_rewards(run: Run, task: Task | None = None) -> Sequence[Reward] | None:
    """Return the rewards last given for a run in this process, to `load_task`, or with --reward."""
    if rewards := _given.get(_key(run)):
        return rewards
    if task and task.replaced_rewards is not None:
        return task.rewards
    saved = run.record.rewards
    if saved and all(_can_load(run, reward.source) for reward in saved):
        return [
            replace(load_reward(r.source), name=r.name, weight=r.weight, success=r.success)
            for r in saved
        ]
    return None
