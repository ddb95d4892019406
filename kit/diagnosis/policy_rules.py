"""Rules about the policy: its numbers, its drift and the replies it writes."""

from __future__ import annotations

from typing import Any

import numpy as np

from kit.diagnosis.findings import Finding, finding, rows_of
from kit.diagnosis.history import History, Values
from kit.diagnosis.progress import improved, learning, outgrown, setbacks, success
from kit.diagnosis.smoothing import mean, smooth, smooth_median, stretches
from kit.diagnosis.trend import MIN_ROWS

KL_PATIENCE = 15
_ROLL_BACK = "Go back to a checkpoint from before it"


def non_finite(log: History) -> Finding | None:
    if not log.non_finite:
        return None
    counts = {name: int(mask.sum()) for name, mask in log.non_finite.items()}
    listed = ", ".join(f"{name} in {count}" for name, count in counts.items())
    if "reward" in counts:
        advice = "Make every reward function return a finite number, for an empty reply too."
    elif set(counts) == {"grad_norm"}:
        advice = (
            "In fp16 the gradient scaler skips such steps, and a few early ones are normal. If "
            "they go on, lower the learning rate, or use bf16 or fp32."
        )
    else:
        advice = (
            "Usual causes are fp16 overflow and a batch whose replies are all masked. Lower the "
            "learning rate, keep adapters in fp32, use bf16 if the GPU has it, and go on from a "
            "checkpoint whose loss was finite."
        )
    spans = stretches(np.any(list(log.non_finite.values()), axis=0))
    evidence = f"Some values are NaN or infinite: {listed} of {len(log)} rows."
    return finding(log, "non_finite", spans, evidence, advice, rows=counts)


def kl_blowup(log: History) -> Finding | None:
    if "kl" not in log.series:
        return None
    kl = log.series["kl"]
    level = smooth_median(kl, 5)
    start = float(kl[~np.isnan(kl)][:3].min())
    # KL starts near 0 and grows in every healthy run, so slow growth says nothing until it is far.
    sudden = (level >= 0.5) & (level >= 8 * np.fmax(level[np.arange(len(kl)) // 2], 0))
    sudden |= (level >= 1) & (level >= 50 * start) & (np.arange(len(kl)) < MIN_ROWS)
    high = (level >= 2) & (level >= 50 * start)
    far = (level >= 5) & (level >= 3 * start)
    alarm = sudden | high | far | ((kl >= 10) & (kl >= 100 * level))
    # A jump hasn't passed for as long as KL stays up there.
    for span in stretches(level >= 0.5):
        alarm[span] |= np.logical_or.accumulate(sudden[span])
    if not (spans := stretches(alarm, gap=5)):
        return None
    peak = float(np.nanmax(kl[rows_of(spans)], initial=0))
    before = float(level[spans[0].start // 2])
    before = before if before < 0.125 * peak else start
    return finding(
        log,
        "kl_blowup",
        spans,
        f"KL from the reference model rose from about {before:.2g} to {peak:.3g}.",
        f"Halve the learning rate, or raise beta. {_ROLL_BACK} if the replies got worse.",
        fatal=len(kl) > KL_PATIENCE and bool(far[-KL_PATIENCE:].all()),
        before=before,
        peak=peak,
    )


def _level_and_extreme(log: History, name: str, falling: bool) -> tuple[Values, Values]:
    """Return a series' moving mean, and the highest or lowest that it had been until each row."""
    level = smooth(log.series.get(name, np.full(len(log), np.nan)), log.window)
    return level, (np.fmax if falling else np.fmin).accumulate(level)


def _swing(
    log: History,
    code: str,
    spans: list[slice],
    level: Values,
    before: Values,
    evidence: str,
    advice: str,
) -> Finding | None:
    """Report a fall or a rise over `spans`. `evidence` has a field for each of its two ends."""
    if not spans:
        return None
    start, values = float(before[spans[0].start]), level[rows_of(spans)]
    name, end = ("lowest", np.nanmin(values)) if values[0] < start else ("peak", np.nanmax(values))
    figures: dict[str, Any] = {"before": start, name: float(end)}
    return finding(log, code, spans, evidence.format(start, end), advice, **figures)


def entropy_collapse(log: History) -> Finding | None:
    level, before = _level_and_extreme(log, "entropy", falling=True)
    spans = stretches((level < 0.15 * before) & (level < 0.15), gap=log.window)
    # A model that has mastered its task has reason to be sure.
    spans = [s for s in spans if not (success(log, s) >= 0.85 and learning(log, s))]
    evidence = "Entropy fell from {:.2g} to {:.2g}: the model has all but stopped exploring."
    advice = (
        "If the reward has stalled too, raise the temperature, lower the learning rate, or add a "
        "small KL term (beta)."
    )
    return _swing(log, "entropy_collapse", spans, level, before, evidence, advice)


def entropy_blowup(log: History) -> Finding | None:
    level, before = _level_and_extreme(log, "entropy", falling=False)
    spans = stretches(level > before + np.clip(2 * before, 0.6, 1.5), gap=log.window)
    evidence = "Entropy rose from {:.2g} to {:.2g}: replies are drifting towards noise."
    advice = f"{_ROLL_BACK}, and lower the learning rate, the temperature or any entropy bonus."
    return _swing(log, "entropy_blowup", spans, level, before, evidence, advice)


def truncated(log: History) -> Finding | None:
    window = log.window
    if "truncated" in log.series:
        share = log.series["truncated"]
        evidence = "{:.0%} of replies hit the length limit and were cut off."
    elif "length" in log.series:
        # A mean length that keeps landing on the same highest whole number is the limit.
        length = log.series["length"]
        limit = float(np.nanmax(length))
        share = (length == limit).astype(float)
        if limit < 32 or limit % 1 or share.sum() < 5 or (share.all() and limit % 256):
            return None
        evidence = f"In {{:.0%}} of rows every reply is {limit:.0f} tokens long: the length limit."
    else:
        return None
    spans = stretches(smooth(share, window) >= 0.25, gap=window)
    spans = [span for span in spans if not outgrown(log, span)]
    if not spans or len(log) < 3:
        return None
    cut = mean(share[rows_of(spans)])
    return finding(
        log,
        "truncated",
        spans,
        evidence.format(cut),
        "A cut-off reply is scored without its ending. Raise the limit (max_new_tokens; TRL's "
        "max_completion_length), ask for shorter replies, or check that the model ends its turn.",
        share=cut,
    )


def length_collapse(log: History) -> Finding | None:
    if len(log) < 10:
        return None
    level, before = _level_and_extreme(log, "length", falling=True)
    short = (level < 0.35 * before) & (before - level >= 4)
    # Replies may have shortened for good reasons first, so look for where quality fell with them.
    fallen, best = setbacks(log)
    spans = stretches(short & fallen & (level < 0.6 * level[best]), gap=log.window) or [
        span
        for span in stretches(short, gap=log.window)
        if not learning(log, span) and not learning(log, slice(max(span.stop - 5, 0), span.stop))
    ]
    evidence = "Replies shrank from {:.0f} to {:.0f} tokens without getting better."
    advice = (
        "Read a few. If giving up scores as well as trying, weaken the length penalty, or pay for "
        "format only when there is an answer."
    )
    return _swing(log, "length_collapse", spans, level, before, evidence, advice)


def length_growth(log: History) -> Finding | None:
    level, before = _level_and_extreme(log, "length", falling=False)
    short = np.flatnonzero(level <= 1.2 * before)
    spans = stretches((level > 2 * before) & (level - before >= 16), gap=log.window)
    # Longer replies are welcome if they have become better since they were last short.
    spans = [s for s in spans if not improved(log, s, short[short < s.start].max(initial=0))]
    evidence = "Replies grew from {:.0f} to {:.0f} tokens without getting better."
    advice = (
        "Look for padding, and for a reward that pays by the word. Add a small length penalty, "
        'and use loss_type "dapo" or "dr_grpo", which don\'t favour long wrong replies.'
    )
    return _swing(log, "length_growth", spans, level, before, evidence, advice)


def action_collapse(log: History) -> Finding | None:
    if not log.verbs or len(log) < 5:
        return None
    shares = np.array([smooth(share, 5) for share in log.verbs.values()])
    spans = stretches(shares.max(axis=0) >= 0.9, gap=5)
    if not spans:
        return None
    longest = max(spans, key=lambda span: span.stop - span.start)
    verb = max(log.verbs, key=lambda name: log.verbs[name][longest].mean())
    share = mean(log.verbs[verb][longest])
    return finding(
        log,
        "action_collapse",
        spans,
        f"One verb, `{verb}`, made up {share:.0%} of the replies.",
        "A short spell often passes by itself. If it lasts, check with kit.audit that this verb "
        "doesn't pay everywhere, then lower the learning rate or raise the temperature.",
        verb=verb,
        share=share,
    )
