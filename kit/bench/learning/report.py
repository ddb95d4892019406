"""What the saved curves show, as JSON, as text and as a picture."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kit.bench.learning.curves import ARMS, START, Curve, Point
from kit.evaluation.intervals import Interval, interval, paired_interval, verdict

Curves = Mapping[str, Curve]
_TARGET_SHARE = 0.2
_COLOURS = {"kit": "#1f77b4", "off": "#ff7f0e", "trl": "#555555"}


def _shown(found: Interval, sign: str = "") -> str:
    ends = "" if found["low"] is None else f" [{found['low']:.3f}, {found['high']:.3f}]"
    return f"{found['mean']:{sign}.3f}{ends}"


def _gain(point: Point, task: Curves) -> Interval:
    return paired_interval(point.scores, task[START].points[0].scores)


def _exploration(task: Curves) -> dict[str, Any]:
    """Compare on with off, at the latest time at which both were scored."""
    on, off = ({p.minutes: p for p in task[a].points} if a in task else {} for a in ("kit", "off"))
    if not (minutes := max(on.keys() & off.keys(), default=0)):
        return {"met": None, "says": "not measured, as it needs both arms after the same minutes"}
    gain = paired_interval(on[minutes].scores, off[minutes].scores)
    says = f"{_shown(gain, '+')} after {minutes:g} min, {verdict(gain)}"
    met = None if gain["high"] is None else gain["high"] >= 0
    if met and not any(verdict(_gain(arm[minutes], task)) == "better" for arm in (on, off)):
        met, says = None, f"{says}; not counted, as neither is shown to have learned"
    elif on[minutes].machine != off[minutes].machine:
        met, says = None, f"{says}; not counted, as the machines differ"
    return {"met": met, "gain": gain, "minutes": minutes, "says": says}


def _against_stock(task: Curves) -> dict[str, Any]:
    """Find the kit's first point that scores as well as stock TRL's last. None is interpolated."""
    if not {"kit", "trl"} <= task.keys():
        return {"met": None, "says": "not measured, as it needs the arms kit and trl"}
    own, stock = task["kit"], task["trl"]
    goal, budget = stock.points[-1], 60 * stock.minutes
    gain = _gain(goal, task)
    if verdict(gain) != "better":
        says = f"not counted, as stock TRL isn't shown to have learned: {_shown(gain, '+')}"
        return {"met": None, "stock_learned": False, "says": says}
    reached = next((point for point in own.points if point.mean >= goal.mean), None)
    share = reached.seconds / budget if reached else None
    met: bool | None = share is not None and share <= _TARGET_SHARE
    if reached:
        says = f"reached within {reached.seconds / 60:.1f} min, {share:.0%} of stock TRL's time"
    else:
        says = f"not reached in {own.minutes:g} min, {own.minutes / stock.minutes:.0%} of its time"
    # A miss is certain only if the kit still fell short when a fifth of the time had passed.
    late = (point for point in own.points if point.minutes >= _TARGET_SHARE * stock.minutes)
    if not met and next(late, reached) is reached:
        met, says = None, f"{says}; not counted, as the kit wasn't scored at a fifth of it"
    if own.machines != stock.machines:
        met, says = None, f"{says}; not counted, as the machines differ"
    return {"met": met, "stock_learned": True, "share": share, "says": says}


def _arm(curve: Curve, task: Curves) -> dict[str, Any]:
    return {
        "minutes": curve.minutes,
        "machine": curve.machines,
        "settings": curve.settings,
        "gain": _gain(curve.points[-1], task),
        "points": [
            {"seconds": p.seconds, "steps": p.steps, "replies": p.replies, **interval(p.scores)}
            for p in curve.points
        ],
    }


def summary(results: Mapping[str, Curves]) -> dict[str, Any]:
    """Describe each task. A target's `met` is None where the results can't decide it."""
    return {
        name: {
            "score_name": task[START].score_name,
            "setup": task[START].settings,
            "episodes": len(task[START].points[0].scores),
            "start": interval(task[START].points[0].scores),
            "baselines": task[START].baselines,
            "arms": {arm: _arm(task[arm], task) for arm in ARMS if arm in task},
            "exploration": _exploration(task),
            "against_stock": _against_stock(task),
        }
        for name, task in results.items()
    }


def table(tasks: Mapping[str, Any]) -> str:
    lines = []
    for name, task in tasks.items():
        setup = task["setup"]
        warmed = setup["settings"]["warm_start_steps"]
        start = "a warm start on random replies of the right form" if warmed else "the base model"
        lines += [
            f"{name}: {task['score_name']} of {setup['model']}, on {task['episodes']} "
            f"{setup['split']} problems",
            f"  start, from {start}: {_shown(task['start'])}",
            *(f"  baseline {other}: {mean:.3f}" for other, mean in task["baselines"].items()),
        ]
        for arm, found in task["arms"].items():
            settings = ", ".join(f"{key}={value}" for key, value in found["settings"].items())
            lines.append(
                f"  {ARMS[arm]}: {found['minutes']:g} min on {found['machine']} ({settings})"
            )
            lines += [
                f"    {p['seconds'] / 60:5.1f} min {p['steps']:5} steps {p['replies']:7} replies  "
                + _shown(p)
                for p in found["points"]
            ]
            lines.append(f"    gain over the start: {_shown(found['gain'], '+')}")
        lines.append(f"  Exploration on, less off: {task['exploration']['says']}.")
        lines += [f"  Stock TRL's final score: {task['against_stock']['says']}.", ""]
    for key, target in (
        ("exploration", "Exploration isn't shown to be worse than off"),
        ("against_stock", "The kit reaches stock TRL's score in a fifth of its time"),
    ):
        met = [task[key]["met"] for task in tasks.values()]
        counts = f"met on {met.count(True)}, missed on {met.count(False)}"
        lines.append(f"{target}: {counts}, and undecided on {met.count(None)}.")
    return "\n".join(lines)


def draw(results: Mapping[str, Curves], path: Path) -> None:
    """Draw a column for each task: its score against minutes, and below that against replies."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(8, 2.7 * len(results)), 5.6), layout="constrained")
    grid = figure.subplots(2, len(results), sharey="col", squeeze=False)
    legend = {}
    for (name, task), (by_time, by_replies) in zip(results.items(), grid.T, strict=True):
        for arm in (arm for arm in ARMS if arm in task):
            points = [*task[START].points, *task[arm].points]
            means = [point.mean for point in points]
            style = {"color": _COLOURS[arm], "marker": "o", "markersize": 3, "clip_on": False}
            style |= {"linestyle": "--" if arm == "off" else "-"}  # it often lies on the kit's line
            (legend[ARMS[arm]],) = by_time.plot([p.seconds / 60 for p in points], means, **style)
            by_replies.plot([p.replies / 1000 for p in points], means, **style)
        by_time.set(title=name, xlabel="minutes of training")
        by_replies.set(xlabel="thousands of replies sampled")
        for axes in (by_time, by_replies):
            axes.axhline(0, color="#bbbbbb", linewidth=0.5)  # so that noise isn't magnified
            axes.set(ylabel=task[START].score_name, xlim=(0, None))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.25)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False)
    starts = [task[START].settings for task in results.values()]
    notes = [f"{setup['model']} on {setup['split']} problems." for setup in starts]
    for arm, label in ARMS.items():
        given = [task[arm] for task in results.values() if arm in task]
        had = dict.fromkeys(f"{curve.minutes:g} min on {curve.machines}" for curve in given)
        notes += [f"{label}: {'; or '.join(had)}."] if had else []
    figure.supxlabel("\n".join(dict.fromkeys(notes)), fontsize=8, color="#555555")
    figure.savefig(path, dpi=110)
