"""What a run's scores mean, in words that claim no more than the intervals allow."""

from __future__ import annotations

from statistics import fmean

from kit.evaluation.intervals import paired_interval, verdict
from kit.evaluation.scale import Scale, Scores
from kit.runs.stages import STAGES


def conclusion(scale: Scale, scores: Scores) -> str:
    """Say whether training helped. With fewer than two stages to compare, return ""."""
    stages = [scores[name] for name in STAGES if name in scores]
    if len(stages) < 2:
        return ""
    first, last = stages[0], stages[-1]
    gain = paired_interval(last, first)
    rose = gain["mean"] > 0
    proven = {"better": "Training helped", "worse": "Training made the model worse"}
    unproven = "It isn't clear that training helped" if rose else "Training showed no gain"
    opening = proven.get(verdict(gain), unproven)

    before, after = scale.show(fmean(first)), scale.show(fmean(last))
    change = f"stayed at {after}"
    if before != after:
        change = f"{'rose' if rose else 'fell'} from {before} to {after}"
    if scale.baseline:
        change += " of what the best scripted rule gets"
    if before != after and opening == unproven:
        change += ", a change that could be chance"
    problems = f"{len(last)} problem{'s' * (len(last) > 1)}"
    return f"{opening}: on {problems} that it never trained on, the model's {scale.name} {change}."


def grpo_part(scores: Scores) -> str:
    """Say what GRPO added to the warm start. Unless both were evaluated, return ""."""
    if "sft" not in scores or "grpo" not in scores:
        return ""
    gain = paired_interval(scores["grpo"], scores["sft"])
    if verdict(gain) == "better":
        return "GRPO's gain over the warm start is larger than chance explains."
    if verdict(gain) == "worse":
        return "GRPO did worse than the warm start."
    if gain["mean"] == 0:
        return "GRPO added nothing to the warm start's score."
    return "GRPO's difference from the warm start could be chance."
