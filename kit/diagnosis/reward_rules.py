"""Rules about the reward: whether it teaches, and whether it teaches the right thing."""

from __future__ import annotations

import numpy as np

from kit.diagnosis import names
from kit.diagnosis.findings import Finding, finding, rows_of
from kit.diagnosis.history import History, Mask, Values
from kit.diagnosis.progress import accuracy_name, outgrown, success
from kit.diagnosis.smoothing import ends, mean, smooth, stretches, window_error
from kit.diagnosis.trend import MIN_ROWS, trend

PATIENCE = 25
_FEWEST_LOST = 8  # rows
_WHEN_TIED = {
    "solved": "Those problems are learnt, so they are too easy now. If it lasts, stop or move to "
    "harder ones (in the kit, raise `levels` unless all are in use).",
    "dead": "The model finds nothing better there. Start with easier problems or a longer warm "
    "start, give partial credit, or raise the group size or the temperature.",
    "mixed": "Some problems may be too easy and others too hard. Drop those, or use a curriculum; "
    "a larger group and a finer reward also break ties.",
}


def reward_collapse(log: History) -> Finding | None:
    window = log.window
    if "reward" not in log.series or len(log) < 2 * window:
        return None
    reward = log.series["reward"]
    error = window_error(reward, window)
    level, peak, start = (np.full(len(log), np.nan) for _ in range(3))
    for part in _comparable(log):
        if part.stop - part.start >= window:
            level[part] = smooth(reward[part], window)
            peak[part], start[part] = np.fmax.accumulate(level[part]), level[part.start]
    drop, gain = peak - level, peak - start
    # Rewards have no natural zero, so losing what was gained counts as much as losing half.
    large = drop >= 0.5 * np.fmax(np.abs(peak), gain)
    large |= (drop >= 0.75 * gain) & (gain > 5 * error)
    # It takes a clear fall to begin a collapse, but noise must not end one.
    spans = stretches(large & (drop > 3 * error), gap=window)
    spans = [span for span in spans if np.nanmax(drop[span]) > max(6 * error, 1e-9)]
    spans = spans or _lost_for_good(reward, _comparable(log)[-1], large)
    if not spans:
        return None
    worst = rows_of(spans)[int(np.nanargmax(drop[rows_of(spans)]))]
    last = spans[-1]
    best = int(log.steps[np.flatnonzero(level[: worst + 1] == peak[worst])[-1]])
    return finding(
        log,
        "reward_collapse",
        spans,
        f"The reward fell from {peak[worst]:.3g} (around {log.unit} {best}) to {level[worst]:.3g}, "
        "far more than its noise.",
        "Go back to a checkpoint from before the fall and halve the learning rate. If the data or "
        "a reward function changed there, look at that first.",
        fatal=last.stop == len(log) and last.stop - last.start >= PATIENCE,
        peak=float(peak[worst]),
        lowest=float(level[worst]),
        peak_step=best,
    )


def _lost_for_good(reward: Values, part: slice, large: Mask) -> list[slice]:
    """Find a last stretch that lies below nearly all earlier rows. Wild swings can hide it."""
    values = reward[part]
    for rows in range(len(values) // 2, _FEWEST_LOST - 1, -max(len(values) // 100, 1)):
        earlier, last = values[:-rows], values[-rows:]
        below = np.mean(earlier > np.fmax.reduce(last)) >= 0.9
        if below and large[-1] and len(earlier) >= 2 * _FEWEST_LOST:
            return [slice(len(reward) - rows, len(reward))]
    return []


def _comparable(log: History) -> list[slice]:
    """Split the rows at a harder level or another reward, either of which may well pay less."""
    reached = np.maximum.accumulate(np.round(np.nan_to_num(log.series.get("level", [0]))))
    edges = sorted({0, *(np.flatnonzero(np.diff(reached)) + 1).tolist(), *log.changes, len(log)})
    return list(map(slice, edges[:-1], edges[1:]))


def tied_groups(log: History) -> Finding | None:
    tied = _tied(log)
    if tied is None or len(log) < 5:
        return None
    window = max(log.window, 10)
    dead, solved = log.series.get("dead"), log.series.get("solved")
    if "teacher" in log.series:  # a tied group still learns from a teacher
        alone = np.isnan(log.series["teacher"])
        tied, dead = tied * alone, None if dead is None else dead * alone
    # Solved groups come with success, so it takes more of them to matter than of dead ones.
    wasted = smooth(tied, window) >= 0.6
    if dead is not None:
        wasted |= smooth(dead, window) >= 0.4
    spans = [span for span in stretches(wasted, gap=window) if not outgrown(log, span)]
    if dead is not None and len(log) >= MIN_ROWS and mean(dead[len(log) // 2 :]) >= 0.2:
        spans = spans or [slice(0 if mean(dead) >= 0.2 else len(log) // 2, len(log))]
    if not spans:
        return None
    stalled = len(log) >= PATIENCE and bool((tied[-PATIENCE:] >= 0.999).all())
    if stalled:
        spans = stretches(tied >= 0.999)[-1:]
    rows = rows_of(spans)
    figures = {"share": mean(tied[rows])}
    evidence = (
        f"In {figures['share']:.0%} of groups all replies scored alike, which teaches nothing."
    )
    if dead is not None and solved is not None:
        figures |= {"solved": mean(solved[rows]), "dead": mean(dead[rows])}
        right = figures["solved"] / max(figures["share"], 1e-9)
        evidence += " Of all groups, {solved:.0%} were solved and {dead:.0%} dead.".format(
            **figures
        )
    else:
        right = 0.5 if "unrated" in log.series else success(log, rows)
    kind = "solved" if right >= 0.7 else "dead" if right <= 0.3 else "mixed"
    if "dead" not in figures and kind != "mixed":
        evidence += f" Judging by the scores, most of them are {kind}."
    return finding(
        log, "tied_groups", spans, evidence, _WHEN_TIED[kind], stalled, kind=kind, **figures
    )


def _tied(log: History) -> Values | None:
    """Old TRL logs only the groups' mean deviation, which is 0 when all of them are tied."""
    if "tied" in log.series:
        return log.series["tied"]
    return (log.series["reward_std"] == 0).astype(float) if "reward_std" in log.series else None


def dead_reward(log: History) -> Finding | None:
    # A penalty that stays at zero is good news.
    dead = [
        name
        for name, values in log.components.items()
        if not names.PENALTY.search(name.lower())
        and (known := np.isfinite(values).sum()) >= MIN_ROWS
        and np.count_nonzero(np.nan_to_num(values)) <= known // 100
    ]
    if not dead:
        return None
    always = not any(np.nan_to_num(log.components[name]).any() for name in dead)
    return finding(
        log,
        "dead_reward",
        [slice(0, len(log))],
        f"{', '.join(f'`{name}`' for name in dead)} paid nothing in "
        f"{'any' if always else '99% or more'} of the {len(log)} rows.",
        "A reward that is never earned can't teach. Try it on a reply that should score (a pattern "
        "that misses newlines is a common cause), give partial credit, or show it in a warm start.",
        components=dead,
    )


def one_component_gain(log: History) -> Finding | None:
    if len(log.components) < 2 or "reward" not in log.series:
        return None
    name = accuracy_name(log)
    measure = log.components[name] if name else log.series.get("accuracy")
    gains = {key: np.diff(ends(values))[0] for key, values in log.components.items()}
    top = max(gains, key=gains.__getitem__)
    if top == name or gains[top] <= 0.7 * sum(gain for gain in gains.values() if gain > 0):
        return None
    if measure is not None:
        first, last = ends(measure)
        if trend(measure) == "rising":
            return None
    elif len(log.validation[1]) >= 4:
        name, scores = "validation", log.validation[1]
        first, last = scores[0], mean(scores[len(scores) // 2 :])
        if last > first:
            return None
    else:
        return None
    if trend(log.series["reward"]) != "rising" or trend(log.components[top]) != "rising":
        return None
    before, after = ends(log.components[top])
    name = name or "accuracy"
    return finding(
        log,
        "one_component_gain",
        [slice(0, len(log))],
        f"The reward rose because `{top}` went from {before:.2f} to {after:.2f}, while `{name}` "
        f"showed no clear gain ({first:.2f} to {last:.2f}).",
        f"Read some replies to see whether `{top}` is being gamed. Lower its weight, or pay it "
        "only for correct replies, and judge the run by held-out accuracy.",
        component=top,
        gain=float(gains[top]),
        accuracy=name,
        accuracy_gain=float(last - first),
    )
