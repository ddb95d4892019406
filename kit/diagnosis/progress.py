"""Whether the model is getting better at its task, which decides what else is worrying."""

from __future__ import annotations

import numpy as np

from kit.diagnosis import names
from kit.diagnosis.history import History, Indices, Mask, Values
from kit.diagnosis.smoothing import mean, smooth, window_error


def accuracy_name(log: History) -> str | None:
    """Return the reward component that, by its name, measures being right."""
    right = (name for name in log.components if names.ACCURACY.search(name.lower()))
    return next((name for name in right if not names.FORM.search(name.lower())), None)


def quality(log: History) -> Values:
    """Return accuracy where the log has it, since the total can rise for other reasons."""
    if name := accuracy_name(log):
        return log.components[name]
    return log.series.get("accuracy", log.series.get("reward", np.full(len(log), np.nan)))


def success(log: History, rows: slice | list[int]) -> float:
    """Return quality as a share of full marks, taken as 1 or the best row if that is more."""
    values = quality(log)
    return mean(values[rows]) / float(np.fmax.reduce(values, initial=1))


def improved(log: History, span: slice, since: int = 0) -> bool:
    """Say whether quality in a span is clearly above what it was at row `since`."""
    values, window = quality(log), log.window
    gain = mean(values[span]) - smooth(values, window)[since]
    return bool(gain > 2 * window_error(values, window))


def learning(log: History, span: slice) -> bool:
    """Say whether quality in a span has risen or is near full marks, and hasn't just fallen."""
    values, window = quality(log), log.window
    means = smooth(values, window)
    best = np.fmax.reduce(means[: span.start + 1])
    slack = max(4 * window_error(values, window), 0.2 * (best - means[0]))
    if best - mean(values[span]) > slack:
        return False
    return improved(log, span) or (accuracy_name(log) is not None and success(log, span) >= 0.9)


def setbacks(log: History) -> tuple[Mask, Indices]:
    """Return the rows at which quality is clearly below its best so far, and that best's row."""
    values, window = quality(log), log.window
    means = smooth(values, window)
    best = np.fmax.accumulate(means)
    fallen = best - means > np.fmax(5 * window_error(values, window), 0.3 * (best - means[0]))
    return fallen, np.maximum.accumulate(np.where(means == best, np.arange(len(log)), 0))


def outgrown(log: History, span: slice) -> bool:
    """Say whether a span is only how the run began, and training left it behind."""
    after = slice(span.stop, None)
    return span.start < log.window and span.stop <= len(log) // 2 and improved(log, after)
