"""What a run's scores mean, in one sentence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean

from kit.evaluation.intervals import paired_interval, verdict
from kit.runs.stages import STAGES

_WHEN = {"base": "before training", "sft": "after the warm start", "grpo": "after GRPO"}
_OVERALL = {
    "better": "a gain that is too large to be chance",
    "worse": "a loss that is too large to be chance",
    "no difference shown": "which doesn't show that the model got better or worse",
    "too few problems to tell": "which is too little evidence to judge by",
}
_AFTER_WARM_START = {"better": "improved on", "worse": "fell below"}


def conclusion(score_name: str, scores: Mapping[str, Sequence[float]]) -> str:
    """Say whether training helped, and whether GRPO did. With fewer than two stages, say ""."""
    stages = {name: scores[name] for name in STAGES if name in scores}
    if len(stages) < 2:
        return ""
    first, *middle, last = stages
    pass_or_fail = all(set(each) <= {0, 1} for each in scores.values())
    means = {
        name: format(fmean(s), ".0%" if pass_or_fail else "z.3f") for name, s in stages.items()
    }
    overall = verdict(paired_interval(stages[last], stages[first]))
    sentence = (
        f"On {len(stages[last])} held-out problems, the model's {score_name} went from "
        f"{means[first]} {_WHEN[first]} to {means[last]} {_WHEN[last]}, {_OVERALL[overall]}"
    )
    if middle:
        own = verdict(paired_interval(stages["grpo"], stages["sft"]))
        did = _AFTER_WARM_START.get(own, "isn't shown to have changed")
        sentence += f"; GRPO itself {did} the warm start's {means['sft']}"
    return sentence + "."
