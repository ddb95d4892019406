"""Finds the rewards that a run was given, for an evaluation that isn't given any."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kit.rewards.source import load_reward
from kit.runs import trust
from kit.runs.folder import Run
from kit.types import Reward, Task


def _can_load(run: Run, source: str) -> bool:
    is_there = Path(source.rpartition(":")[0]).expanduser().is_file()
    return is_there and trust.was_named(run.record, source)


def recorded_rewards(run: Run, task: Task | None = None) -> Sequence[Reward] | None:
    """Return the rewards last given for a run in this process, to `load_task`, or with --reward."""
    if run.rewards:
        return run.rewards
    if task and task.replaced_rewards is not None:
        return task.rewards
    saved = run.record.rewards
    if saved and all(_can_load(run, reward.source) for reward in saved):
        return [
            replace(load_reward(r.source), name=r.name, weight=r.weight, success=r.success)
            for r in saved
        ]
    return None
