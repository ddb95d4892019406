"""Put a run's scores on a scale that a stranger can read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from kit.evaluation.results import Evaluation
from kit.runs.stages import STAGES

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

    def plain(self, mean: float) -> str:
        """Show a mean as it is, and never as a share of a baseline's."""
        return number(mean) if self.baseline else self.show(mean)

    def mark(self, score: float) -> str:
        """Describe the score of one problem."""
        if not self.pass_or_fail:
            return f"{self.name} {number(score)}"
        if self.name == "accuracy":
            return "✓ right" if score else "✗ wrong"
        return "✓ scored 1" if score else "✗ scored 0"


def scale_of(results: Mapping[str, Evaluation]) -> Scale:
    """Use percentages for a proportion, and otherwise shares of a yardstick, if there is one."""
    name = next((result.score_name for result in results.values()), "score")
    if is_pass_or_fail(*results.values()):
        return Scale(name, 1.0, pass_or_fail=True)
    if name in _PROPORTIONS:
        return Scale(name, 1.0)
    highest = max(result.mean for result in results.values())
    if (best := yardstick(results)) and highest <= _LARGEST_SHARE * results[best].mean:
        return Scale(name, results[best].mean, best)
    return Scale(name)


def is_pass_or_fail(*results: Evaluation) -> bool:
    """Say whether scores of 1 and 0 mean success and failure. A reward's needn't."""
    return all(
        {*result.scores} <= {0, 1}
        and (not result.score_name.startswith("reward") or result.successes == result.scores)
        for result in results
    )


def yardstick(results: Mapping[str, Evaluation]) -> str:
    """Name the best baseline, if a share of its score would mean something, or else return "".

    It wouldn't for a rule that always gives one reply, or for a user's reward, whose 0 is anywhere.
    """
    baselines = [name for name in results if name not in STAGES]
    if not baselines:
        return ""
    name = max(reversed(baselines), key=lambda name: results[name].mean)  # the last of any that tie
    best = results[name]
    is_users = best.score_name.startswith("reward (")
    return name if best.mean > 0 and best.only_reply is None and not is_users else ""
