"""Put a run's scores on a scale that a stranger can read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kit.evaluation.results import Evaluation
from kit.publishing.formatting import number, percent
from kit.runs.stages import STAGES

_PROPORTIONS = ("accuracy", "similarity")
_LARGEST_SHARE = 1.5  # a baseline that the model has left far behind is no yardstick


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


def scale_of(name: str, policies: Mapping[str, Evaluation]) -> Scale:
    """Use percentages for a proportion, and otherwise shares of the best baseline's score."""
    pass_or_fail = all(set(result.scores) <= {0, 1} for result in policies.values())
    if pass_or_fail or name in _PROPORTIONS:
        return Scale(name, 1.0, pass_or_fail=pass_or_fail)
    means = {policy: result.mean for policy, result in policies.items()}
    best = max(
        (policy for policy in means if policy not in STAGES), key=means.__getitem__, default=""
    )
    if best and 0 < max(means.values()) <= _LARGEST_SHARE * means[best]:
        return Scale(name, means[best], best)
    return Scale(name)
