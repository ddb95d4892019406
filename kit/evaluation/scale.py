"""Put a run's scores on a scale that a stranger can read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from kit.runs.stages import STAGES

Scores = Mapping[str, Sequence[float]]  # each policy's score on each problem

_PROPORTIONS = ("accuracy", "similarity")
_LARGEST_SHARE = 1.5  # a baseline that the model has left far behind is no yardstick


def number(value: float | str | None, sign: str = "") -> str:
    value = math.nan if value is None else float(value)
    return f"{value:{sign}.3f}".replace("-", "−") if math.isfinite(value) else "n/a"


def percent(share: float) -> str:
    """Keep a decimal place where rounding would turn "nearly" into none or all."""
    if not math.isfinite(share):
        return "n/a"
    places = 1 if round(100 * share) in (0, 100) and round(share, 3) not in (0, 1) else 0
    return f"{share:z.{places}%}".replace("-", "−")


@dataclass(frozen=True)
class Scale:
    """`full` is the score that reads as 100%, and `baseline` names the policy that set it, if any.

    Without a `full`, scores are shown as they are.
    """

    name: str
    full: float | None = None
    baseline: str = ""
    pass_or_fail: bool = False

    def show(self, mean: float) -> str:
        return percent(mean / self.full) if self.full else number(mean)

    def mark(self, score: float) -> str:
        """Describe the score of one problem."""
        if not self.pass_or_fail:
            return f"{self.name} {number(score)}"
        if self.name == "accuracy":
            return "✓ right" if score else "✗ wrong"
        return "✓ scored 1" if score else "✗ scored 0"


def scale_of(name: str, scores: Scores) -> Scale:
    """Use percentages for a proportion, and otherwise shares of the best baseline's score."""
    pass_or_fail = all(set(each) <= {0, 1} for each in scores.values())
    if pass_or_fail or name in _PROPORTIONS:
        return Scale(name, 1.0, pass_or_fail=pass_or_fail)
    means = {policy: fmean(each) for policy, each in scores.items()}
    baselines = [policy for policy in means if policy not in STAGES]
    best = max(reversed(baselines), key=means.__getitem__, default="")  # the last of any that tie
    if best and 0 < max(means.values()) <= _LARGEST_SHARE * means[best]:
        return Scale(name, means[best], best)
    return Scale(name)
