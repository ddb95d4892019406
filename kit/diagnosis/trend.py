"""Is a noisy, autocorrelated series going anywhere?"""

from __future__ import annotations

from typing import Literal

import numpy as np
from scipy.special import stdtr

from kit.diagnosis.history import Values
from kit.diagnosis.smoothing import ends, smooth_median

Trend = Literal["rising", "flat", "falling", "too_short", "not_rl"]

MIN_ROWS = 20
_BLOCKS = 60
_KNOTS = (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
_RATES = (2, 4, 8, 16)
# Far below 5%: the best of many ramps is tested, and few rows say little about their own noise.
_LEVEL = 0.001


def trend(values: Values) -> Trend:
    """Fit a ramp or a jump, and test its height against the noise around it.

    Learning is seldom a straight line, and a line would count its bend as noise. Neighbouring
    residuals that resemble each other count as fewer observations.
    """
    known = values[~np.isnan(values)]
    if len(known) < MIN_ROWS:
        return "too_short"
    known = _without_outliers(known)
    if np.ptp(known) <= 1e-6 * np.abs(known).max():
        return "flat"
    n = min(len(known), _BLOCKS)
    edges = np.linspace(0, len(known), n + 1).astype(int)
    blocks = np.add.reduceat(known, edges[:-1]) / np.diff(edges)
    blocks -= blocks.mean()

    time = np.linspace(0, 1, n)
    straight = [np.clip(time, a, b) for a in _KNOTS for b in _KNOTS if a < b]
    # A sudden change seldom falls on a knot, and a ramp beside it would count its corners as noise.
    jumps = [time > time[i] for i in range(2, n - 3)]
    ramps = np.array([*straight, *jumps, *(-np.exp(-rate * time) for rate in _RATES)])
    ramps -= ramps.mean(axis=1, keepdims=True)
    ramps /= np.linalg.norm(ramps, axis=1, keepdims=True)
    heights = ramps @ blocks
    best = int(np.abs(heights).argmax())
    residuals = blocks - heights[best] * ramps[best]

    squares = max(float(residuals @ residuals), 1e-300)
    autocorrelation = float(residuals[1:] @ residuals[:-1]) / squares
    # Fitting soaks up some autocorrelation, more so in a short series.
    autocorrelation += (2 + 5 * max(autocorrelation, 0)) / n
    autocorrelation = float(np.clip(autocorrelation, 0, 0.9))
    independent_share = (1 - autocorrelation) / (1 + autocorrelation)
    t = abs(heights[best]) / np.sqrt(squares / (n - 4) / independent_share)
    if stdtr(max(n * independent_share - 2, 3), -t) > _LEVEL * (n / _BLOCKS) ** 2:
        return "flat"
    first, last = ends(known)
    # A rise that was lost again isn't a rise.
    if (last - first) / (heights[best] * np.ptp(ramps[best])) < 0.25:
        return "flat"
    return "rising" if heights[best] > 0 else "falling"


def _without_outliers(values: Values) -> Values:
    """Clip the most extreme 1% of rows, and replace far outliers with their neighbours' median."""
    few = max(1, len(values) // 100)
    clipped = np.clip(values, *np.sort(values)[[few, -few - 1]])
    outlying = np.abs(values - clipped) > 3 * clipped.std()
    return np.where(outlying, smooth_median(clipped, 5), clipped)
