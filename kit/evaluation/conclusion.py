"""What a run's scores mean, in words that claim no more than the intervals allow."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import fmean

from kit.evaluation.intervals import lopsided, paired_interval, verdict
from kit.evaluation.results import Evaluation
from kit.evaluation.scale import Scale, number, percent
from kit.runs.stages import STAGES

_OFTEN_CUT_OFF = 0.1


def conclusion(scale: Scale, results: Mapping[str, Evaluation]) -> str:
    """Say whether training helped, plain figures first. With fewer than two stages, return ""."""
    stages = [results[name] for name in STAGES if name in results]
    if len(stages) < 2:
        return ""
    first, last = stages[0], stages[-1]
    gain = paired_interval(last.scores, first.scores)
    rose, shown = gain["mean"] > 0, verdict(gain)
    proven = {"better": "Training helped", "worse": "Training made the model worse"}
    unproven = "It isn't clear that training helped" if rose else "Training showed no gain"
    opening = proven.get(shown, unproven)
    usually, exception = _against_the_mean(first, last, shown)
    if usually:
        mean = "not clearly" if shown not in proven else "the reverse"
        opening = f"Training {usually} on most problems, but {mean} on average"

    before, after = scale.plain(first.mean), scale.plain(last.mean)
    change = f"stayed at {after}"
    if before != after:
        change = f"{'rose' if rose else 'fell'} from {before} to {after}"
        change += ", a change that could be chance" * (shown not in proven)
    problems = f"{len(last.scores)} problem{'s' * (len(last.scores) > 1)}"
    sentences = [
        f"{opening}: on {problems} that it never trained on, the model's {scale.name} {change}.",
        exception,
        _successes(first, last),
    ]
    if last.truncated and last.truncated >= _OFTEN_CUT_OFF:
        sentences.append(f"{percent(last.truncated)} of its replies were cut off.")
    if scale.baseline:
        share = scale.show(last.mean)
        sentences.append(f"Its {scale.name} is {share} of what the best scripted rule gets.")
    return " ".join(filter(None, sentences))


def _against_the_mean(first: Evaluation, last: Evaluation, shown: str) -> tuple[str, str]:
    """If most problems moved one way and the mean doesn't show it, say which way, and why not."""
    gains = [round(b - a, 9) for a, b in zip(first.scores, last.scores, strict=True)]
    up, down = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    way = 1 if up > down else -1
    agrees = shown == ("better" if way > 0 else "worse")
    if agrees or not lopsided(up, down) or 2 * max(up, down) <= len(gains):
        return "", ""
    place = max(range(len(gains)), key=lambda i: abs(gains[i]))
    others = fmean(gains[:place] + gains[place + 1 :])
    return "helped" if way > 0 else "did harm", (
        f"It improved on {up} of the {len(gains)} and worsened on {down}. The largest change was "
        f"on problem {place + 1}, from {number(first.scores[place])} to "
        f"{number(last.scores[place])}, and the others changed by {number(others, '+')} on average."
    )


def _successes(first: Evaluation, last: Evaluation) -> str:
    """Count the successes, where they are known and the score doesn't already say."""
    if not last.successes or last.successes == last.scores:
        return ""
    before = f", against {sum(first.successes)} before" if first.successes else ""
    return f"It succeeded on {sum(last.successes)} of {len(last.successes)}{before}."


def grpo_part(results: Mapping[str, Evaluation]) -> str:
    """Say what GRPO added to the warm start. Unless both were evaluated, return ""."""
    if "sft" not in results or "grpo" not in results:
        return ""
    gain = paired_interval(results["grpo"].scores, results["sft"].scores)
    if verdict(gain) == "better":
        return "GRPO's gain over the warm start is larger than chance explains."
    if verdict(gain) == "worse":
        return "GRPO did worse than the warm start."
    if gain["mean"] == 0:
        return "GRPO added nothing to the warm start's score."
    return "GRPO's difference from the warm start could be chance."
