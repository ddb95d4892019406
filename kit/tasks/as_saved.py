"""Gives a task the splits and the marking that its run has, if an earlier release began that."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence

from kit.rewards import accuracy
from kit.runs.record import TaskRecord
from kit.tasks.data.dataset import DatasetTask, DataWarning
from kit.tasks.data.marking import ChosenSimilarity
from kit.tasks.load import with_layers, with_tables
from kit.types import Reward, Task


def as_saved(task: Task, saved: TaskRecord) -> Task:
    if saved.split_by_wording:
        task = with_tables(task, DatasetTask.split_by_wording)
    return with_layers(task, _word_for_word) if saved.matches_free_text else task


def rewards_as_saved(rewards: Sequence[Reward], saved: TaskRecord) -> Sequence[Reward]:
    """Do the same for rewards, which may have been taken from the task."""
    return tuple(map(_matched, rewards)) if saved.matches_free_text else rewards


def _matched(reward: Reward) -> Reward:
    if not isinstance(reward, ChosenSimilarity):
        return reward
    name = "accuracy".join(reward.name.rsplit("similarity", 1))  # a part's name may come first
    return Reward(accuracy, reward.weight, name, reward.task, success=reward.success)


def _word_for_word(task: Task) -> Task:
    if not any(isinstance(reward, ChosenSimilarity) for reward in task.own_rewards):
        return task
    other = copy.copy(task)
    other.rewards = tuple(map(_matched, task.rewards))
    other.replaced_rewards = task.replaced_rewards and tuple(map(_matched, task.replaced_rewards))
    if isinstance(other, DatasetTask):
        other.score_name = "accuracy"
        warnings.warn(
            f"{task.name} holds free text, but this run's accuracy asks for the same words, as it "
            "did when the run began. A run in a new folder gives part marks.",
            DataWarning,
            stacklevel=1,
        )
    return other
