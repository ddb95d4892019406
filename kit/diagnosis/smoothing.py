"""Statistics for noisy series in which NaN marks a gap."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kit.diagnosis.history import Mask, Values


def mean(values: Values) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else float("nan")


def ends(values: Values) -> tuple[float, float]:
    """Return the means of the first and the last tenth."""
    known = values[~np.isnan(values)]
    tenth = max(1, len(known) // 10)
    return mean(known[:tenth]), mean(known[-tenth:])


def smooth(values: Values, window: int) -> Values:
    """Return the mean of the window around each row. The ends repeat the nearest whole window."""
    window = min(window, len(values))
    known, ones = ~np.isnan(values), np.ones(window)
    totals = np.convolve(np.where(known, values, 0), ones, "valid")
    counts = np.convolve(known.astype(float), ones, "valid")
    return _centred(totals / np.where(counts > 0, counts, np.nan), window)


def smooth_median(values: Values, window: int) -> Values:
    """Return the median of the window around each row, which a lone spike doesn't move."""
    window = min(window, len(values))
    ordered = np.sort(sliding_window_view(values, window), axis=1)  # NaN sorts last
    middle = np.maximum((~np.isnan(ordered)).sum(axis=1) - 1, 0) // 2
    return _centred(ordered[np.arange(len(ordered)), middle], window)


def _centred(values: Values, window: int) -> Values:
    return np.pad(values, (window // 2, (window - 1) // 2), mode="edge")


def window_error(values: Values, window: int) -> float:
    """Estimate how far the means of two windows differ by chance alone."""
    known = values[~np.isnan(values)]
    if len(known) < 3:
        return float("inf")
    # The largest jump may be the very change that is being tested.
    jumps = np.sort(np.diff(known) ** 2)[:-1]
    independent = float(np.sqrt(jumps.mean() / window))
    if len(known) < 4 * window:
        return independent
    means = smooth(known, window)
    moves = means[window:] - means[:-window]
    seen = 1.48 * float(np.median(np.abs(moves - np.median(moves))))
    return float(np.clip(seen, independent, 3 * independent))


def stretches(mask: Mask, gap: int = 0) -> list[slice]:
    """Return the runs of true rows, joining those at most `gap` rows apart."""
    rows = np.flatnonzero(mask)
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > gap + 1) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
