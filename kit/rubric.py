"""What the held-out score is: the task's own, or the rewards that the user gave in its place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from kit.rewards.scoring import as_rewards, score
from kit.rollout import samples_of
from kit.tasks.mixture import Mixture, parts_of
from kit.types import Episode, KitError, Reward, Sample, Task

FULL_MARK = 0.99


@dataclass(frozen=True)
class Grade:
    """An episode's held-out `score`, and its `mark`, which leaves out the lighter rewards."""

    score: float
    mark: float

    @property
    def passed(self) -> bool:
        return self.mark >= FULL_MARK


def _outweigh(rewards: Sequence[Reward], task: Task) -> bool:
    """Say whether the user's rewards weigh at least as much as those that are the task's own."""
    own = [reward.function for reward in task.own_rewards]
    users = sum(abs(reward.weight) for reward in rewards if reward.function not in own)
    return 0 < users >= sum(abs(reward.weight) for reward in rewards if reward.function in own)


class Scoring:
    """How a task is scored, given the rewards that it is trained with (by default its `rewards`).

    Rewards that are outweighed by the task's own only shape replies, and don't change the score.
    In a mixture, each part is decided by itself.
    """

    def __init__(self, task: Task, rewards: Sequence[Reward] = ()) -> None:
        given = as_rewards(rewards or task.rewards) if rewards or task.rewards else []
        self.task = task
        self.own = as_rewards(task.own_rewards) if task.own_rewards else []
        self._replaced = {
            name
            for name, part in parts_of(task).items()
            if _outweigh([reward for reward in given if reward.task in ("", name)], part)
        }
        self.replaces = bool(self._replaced)
        self.rewards = given if self.replaces else self.own

    @property
    def name(self) -> str:
        if not self.replaces:
            return self.task.score_name
        terms = [
            reward.name if reward.weight == 1 else f"{reward.weight:g} × {reward.name}"
            for reward in self.rewards
            if reward.weight
        ]
        return f"reward ({' + '.join(terms)})"

    def grade(self, episodes: Sequence[Episode]) -> list[Grade]:
        own = [None if self._is_replaced(e.problem.data) else self.task.score(e) for e in episodes]
        unscored = [episode for episode, value in zip(episodes, own, strict=True) if value is None]
        paid = iter(self.paid(unscored) if unscored else ())
        return [next(paid) if value is None else Grade(value, value) for value in own]

    def paid(self, episodes: Sequence[Episode]) -> list[Grade]:
        """Grade episodes by the rewards' total, whether or not the task has a score."""
        if not self.rewards:
            raise KitError(
                f"{self.task.name} has no answers or rewards to score replies by. Pass yours, as "
                "in kit.evaluate(..., rewards=[my_reward]) or --reward FILE.py:FUNCTION."
            )
        samples = [samples_of(self.task, episode) for episode in episodes]
        scores = score(self.rewards, [sample for some in samples for sample in some])
        each = (
            Grade(total or 0.0, self._heaviest(scores.of(i)))
            for i, total in enumerate(scores.totals)
        )
        turns = [[next(each) for _ in some] for some in samples]
        return [Grade(sum(g.score for g in some), sum(g.mark for g in some)) for some in turns]

    def solved(self, sample: Sample, scores: Mapping[str, float | None]) -> bool:
        """Say whether a reply succeeded. Rewards that replace the task's own have the last word."""
        solved = self.task.solved(sample, scores)
        if not self._is_replaced(sample.columns):
            return solved
        mark = self._heaviest(scores)
        return mark >= FULL_MARK or (solved and mark > 0)

    def _heaviest(self, values: Mapping[str, float | None]) -> float:
        """Return what the heaviest reward that applies paid, or the mean of several that tie."""
        by_weight: dict[float, list[float]] = {}
        for reward in self.rewards:
            if reward.weight and (value := values[reward.name]) is not None:
                signed = value if reward.weight > 0 else -value
                by_weight.setdefault(abs(reward.weight), []).append(signed)
        return fmean(by_weight[max(by_weight)]) if by_weight else 0.0

    def _is_replaced(self, columns: Mapping[str, Any]) -> bool:
        part = columns["task"] if isinstance(self.task, Mixture) else ""
        return part in self._replaced
