"""95% intervals for a mean score, which hold for small, pass-or-fail and paired samples.

Student's interval fails where scores are mostly alike: twelve failures give it no width, although
the next problem might succeed. So each end here allows for one more problem that wasn't seen, and
that scores as badly, or as well, as a problem can (Gaffke's bound). For pass-or-fail scores this
is the Clopper-Pearson interval, and a paired gain is shown when the exact sign test shows it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import TypedDict

import numpy as np

_TAIL = 0.025
_DRAWS = 20_000
_MOST_WEIGHTS = 4_000_000  # bounds the time and memory that a large evaluation takes


class Interval(TypedDict):
    """A mean and its 95% interval. The ends are None where the scores can't give them."""

    mean: float
    low: float | None
    high: float | None


def interval(scores: Sequence[float], possible: Iterable[float] = ()) -> Interval:
    """Return the mean of a policy's scores, with its interval.

    Scores that are all alike show no range, so they take that of others known to be `possible`.
    """
    from scipy.special import betaincinv

    seen = {*scores} if len({*scores}) > 1 else {*scores, *possible}
    if seen <= {0, 1}:
        passed, failed = sum(scores), len(scores) - sum(scores)
        low = float(betaincinv(passed, failed + 1, _TAIL)) if passed else 0.0
        high = float(betaincinv(passed + 1, failed, 1 - _TAIL)) if failed else 1.0
        return {"mean": fmean(scores), "low": low, "high": high}
    worst, best = min(seen), max(seen)
    if worst == best:
        worst, best = min(worst, 0), max(best, 1)
    return _between(scores, worst, best, known_range=False)


def paired_interval(after: Sequence[float], before: Sequence[float]) -> Interval:
    """Return the mean gain from `before` to `after` on the same problems, with its interval."""
    gains = [a - b for a, b in zip(after, before, strict=True)]
    # An unseen problem may lose as much as any problem gained, so five gains never prove one.
    reach = max(map(abs, gains)) or max(after) - min(after) or 1
    return _between(gains, -reach, reach, known_range={*after, *before} <= {0, 1})


def verdict(gain: Interval) -> str:
    """Say what a paired interval shows."""
    if gain["low"] is None or gain["high"] is None:
        return "too few problems to tell"
    return "better" if gain["low"] > 0 else "worse" if gain["high"] < 0 else "no difference shown"


def lopsided(up: int, down: int) -> bool:
    """Say whether more problems moved one way than chance explains, by the exact sign test."""
    from scipy.special import bdtr

    return bool(up + down and bdtr(min(up, down), up + down, 0.5) < _TAIL)


def _between(values: Sequence[float], worst: float, best: float, known_range: bool) -> Interval:
    from scipy.special import stdtrit

    mean, n = fmean(values), len(values)
    if not np.isfinite(mean) or (n < 2 and not known_range):
        return {"mean": mean, "low": None, "high": None}

    # Each draw shares out the problems' weights at random, and the last weight is the unseen one's.
    distinct, counts = np.unique(values, return_counts=True)
    draws = int(np.clip(_MOST_WEIGHTS // len(distinct), 500, _DRAWS))
    weights = np.random.default_rng(0).dirichlet([*counts, 1], draws)
    low = float(np.quantile(weights @ [*distinct, worst], _TAIL))
    high = float(np.quantile(weights @ [*distinct, best], 1 - _TAIL))
    if not known_range:
        # A few scores understate the range, and there Student's interval is the wider one.
        half = float(stdtrit(n - 1, 1 - _TAIL) * np.std(values, ddof=1) / np.sqrt(n))
        low, high = min(low, mean - half), max(high, mean + half)
    return {"mean": mean, "low": min(low, mean), "high": max(high, mean)}
