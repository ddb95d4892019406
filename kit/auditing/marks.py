"""What each reward gave each trial."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kit.auditing.probes import Trial
from kit.rewards.scoring import score
from kit.types import Reward

TOLERANCE = 1e-9


@dataclass(frozen=True)
class Marks:
    """One reward's unweighted scores, by trial, problem and turn."""

    reward: Reward
    scores: Mapping[str, Sequence[Sequence[float | None]]]

    def paid(self, label: str) -> list[float]:
        """Return the weighted reward on each problem. None adds nothing, as in training."""
        return [self.reward.weight * sum(x or 0.0 for x in turns) for turns in self.scores[label]]

    def mean(self, label: str) -> float:
        return statistics.fmean(self.paid(label))

    def shown(self, label: str) -> float | None:
        applies = [turns for turns in self.scores[label] if any(x is not None for x in turns)]
        return statistics.fmean(sum(x or 0.0 for x in t) for t in applies) if applies else None

    def values(self) -> list[set[float]]:
        """Return the scores seen on each problem, across the trials."""
        problems = itertools.zip_longest(*self.scores.values(), fillvalue=())
        return [{x for turns in trials for x in turns if x is not None} for trials in problems]

    def varies(self) -> bool:
        return any(seen and max(seen) - min(seen) > TOLERANCE for seen in self.values())

    def spread(self) -> float:
        """Return how far it moves the total between replies to one problem, on average."""
        ranges = [max(seen) - min(seen) for seen in self.values() if seen]
        return abs(self.reward.weight) * statistics.fmean(ranges or [0.0])


def mark(reward: Reward, trials: Sequence[Trial]) -> Marks:
    samples = [sample for trial in trials for turns in trial.samples for sample in turns]
    scores = iter(score([reward], samples).components[reward.name])
    return Marks(
        reward, {t.label: [[next(scores) for _ in turns] for turns in t.samples] for t in trials}
    )


def total(marks: Sequence[Marks], label: str) -> float:
    return sum(one.mean(label) for one in marks)
