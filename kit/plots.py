"""Training curves, for a kit run or any log that the doctor reads."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kit.diagnosis.history import History, Values, history, warm_start_history
from kit.diagnosis.read import Source, read
from kit.display import in_notebook, publish
from kit.runs.folder import labels_of
from kit.templating import render
from kit.types import KitError

_TAB20 = [colormaps["tab20"](index) for index in range(20)]
_COLOURS = _TAB20[::2] + _TAB20[1::2]
_GROUP_COLOURS = {"used": "#1f77b4", "solved": "#2ca02c", "dead": "#d62728", "tied": "#7f7f7f"}
_DASHES = ("-", "--", ":", "-.")
_COLUMNS = 3
_MOST_LINES = 12


@dataclass(frozen=True)
class _Panel:
    title: str
    lines: Callable[[History], Mapping[str, Values]]
    share: bool = False
    legend: bool = False
    supervised: bool = False

    def stage_of(self, log: History) -> History:
        return log.warm_start or log if self.supervised else log

    def has_data(self, log: History) -> bool:
        return bool(self.lines(self.stage_of(log)))


def _series(*names: str) -> Callable[[History], Mapping[str, Values]]:
    return lambda log: {name: log.series[name] for name in names if name in log.series}


def _unless_zero(name: str) -> Callable[[History], Mapping[str, Values]]:
    return lambda log: {k: v for k, v in _series(name)(log).items() if np.nansum(np.abs(v))}


def _component(name: str) -> _Panel:
    """Give a component a panel, and so a scale, of its own: on a shared one, the largest wins."""
    return _Panel(
        f"Reward: {name}",
        lambda log: {name: log.components[name]} if name in log.components else {},
    )


def _groups(log: History) -> Mapping[str, Values]:
    return _series("used", "solved", "dead")(log) or _series("tied")(log)


def _validation(log: History) -> Mapping[str, Values]:
    return {"validation": log.validation[1]} if len(log.validation[1]) else {}


def _supervised_loss(log: History) -> Mapping[str, Values]:
    return {} if log.is_rl else _series("loss")(log)


_REWARD = _Panel("Reward", _series("reward"))
_VALIDATION = _Panel("Validation score", _validation)
_LEVEL = _Panel("Curriculum level", _unless_zero("level"))
_DETAILS = (
    _Panel("Share of groups", _groups, share=True, legend=True),
    _Panel("Reply length (tokens)", _series("length")),
    _Panel("Share of replies truncated", _series("truncated"), share=True),
    _Panel("KL", _unless_zero("kl")),
    _Panel("Teachers' term, per token", _series("teacher")),
    _Panel("Entropy", _series("entropy")),
    _Panel("Share of each verb", lambda log: log.verbs, share=True, legend=True),
    _LEVEL,
    _Panel("Supervised loss", _supervised_loss, supervised=True),
)


def _panels(logs: Mapping[str, History]) -> list[_Panel]:
    """Return the panels that have data."""
    names = dict.fromkeys(name for log in logs.values() for name in log.components)
    every = [_REWARD, _VALIDATION, *map(_component, list(names)[:_MOST_LINES]), *_DETAILS]
    return [panel for panel in every if any(map(panel.has_data, logs.values()))]


def plot(*runs: Source, save: str | os.PathLike[str] | None = None) -> Figure | None:
    """Draw runs or logs over each other, and write a .png or .svg file if `save` names one.

    A notebook shows the picture at once. Anywhere else the matplotlib figure is returned.
    """
    if not runs:
        raise KitError("There is nothing to plot. Pass a run: kit.plot(run).")
    return plot_named(dict(zip(labels_of(runs), runs, strict=True)), save)


def logs_of(runs: Mapping[str, Source]) -> dict[str, History]:
    """Runs that are compared may differ most in their warm starts, so those are shown too."""

    def log_of(run: Source) -> History:
        rows = read(run)[0]
        taught = warm_start_history(rows) if len(runs) > 1 else None
        return replace(history(rows), warm_start=taught)

    return {name: log_of(run) for name, run in runs.items()}


def plot_named(runs: Mapping[str, Source], save: str | os.PathLike[str] | None) -> Figure | None:
    if save is not None and Path(save).suffix.lower() not in {".png", ".svg"}:
        raise KitError(f"Plots are saved as PNG or SVG. End {save} with .png or .svg.")
    drawn = figure(logs := logs_of(runs))
    if save is not None:
        try:
            Path(save).parent.mkdir(parents=True, exist_ok=True)
            drawn.savefig(save, dpi=120)
        except OSError as error:
            raise KitError(f"{save} can't be written: {error.strerror}.") from None
    if not in_notebook():
        return drawn
    # The picture is for viewers that draw no HTML.
    publish({"text/html": html(logs), "image/png": png(drawn), "text/plain": "Training curves"})
    return None


def png(drawn: Figure, dpi: int = 90) -> bytes:
    buffer = io.BytesIO()
    drawn.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def html(logs: Mapping[str, History], until: int = 0) -> str:
    """Draw each panel as a picture of its own, so that they wrap to the window's width."""
    pictures = [(p.title, png(figure(logs, until, [p]), dpi=120)) for p in _panels(logs)]
    return render("notebook/templates/curves.html", pictures=pictures)


def panel_pictures(log: History, dpi: int = 150) -> dict[str, bytes]:
    """Return a PNG picture of each panel that has data, by its title."""
    return {p.title: png(figure({"": log}, panels=[p]), dpi) for p in _panels({"": log})}


def figure(logs: Mapping[str, History], until: int = 0, panels: Sequence[_Panel] = ()) -> Figure:
    """Draw some panels, or all that have data, with room up to step `until`.

    The figure is not pyplot's, so a notebook never shows it a second time.
    """
    panels = panels or _panels(logs)
    if not panels:
        raise KitError("No step has a finite reward or loss yet, so there is nothing to plot.")
    columns = min(_COLUMNS if len(panels) != 4 else 2, len(panels))
    rows = -(-len(panels) // columns)
    legend_height = 0.22 * -(-len(logs) // columns) if len(logs) > 1 else 0
    width, height = 3.5 * columns, 2.1 * rows + 0.2 + legend_height
    drawn = Figure(figsize=(width, height), facecolor="white")
    # Fixed margins: a layout engine would draw everything twice.
    grid = drawn.add_gridspec(
        rows,
        columns,
        left=0.72 / width,
        right=1 - 0.15 / width,
        bottom=0.45 / height,
        top=1 - (0.3 + legend_height) / height,
        wspace=0.28,
        hspace=0.42,
    )
    units = " or ".join(sorted({log.unit for log in logs.values()}))
    for index, panel in enumerate(panels):
        axes = drawn.add_subplot(grid[index])
        _draw(axes, panel, [panel.stage_of(log) for log in logs.values()])
        shown = map(panel.stage_of, filter(panel.has_data, logs.values()))
        axes.set_xlim(0, 1.02 * max(until, 1, *(log.steps.max(initial=1) for log in shown)))
        if index >= len(panels) - columns:
            axes.set_xlabel(units, fontsize=9)
    if len(logs) > 1:
        keys = [drawn.axes[0].plot([], [], **_run_style(i))[0] for i in range(len(logs))]
        labels = [_label(name, 40) for name in logs]
        drawn.legend(
            keys, labels, loc="upper left", ncols=columns, frameon=False, fontsize=9, borderpad=0
        )
    return drawn


def _draw(axes: Axes, panel: _Panel, logs: Sequence[History]) -> None:
    names = list(dict.fromkeys(name for log in logs for name in panel.lines(log)))[:_MOST_LINES]
    keys: dict[str, Any] = {}
    for index, log in enumerate(logs):
        window = int(min(len(log) // 8, 50) | 1)
        for name, values in panel.lines(log).items():
            if name not in names:
                continue
            style = _run_style(index)
            if panel.legend:
                style["color"] = _COLOURS[names.index(name)]
                if panel.lines is _groups:
                    style["color"] = _GROUP_COLOURS[name]
            if panel is _VALIDATION:
                axes.plot(*log.validation, marker="o", markersize=4, **style)
                continue
            if panel is _LEVEL:
                axes.plot(log.steps, values, drawstyle="steps-post", **style)
                continue
            known = ~np.isnan(values)
            steps, line = log.steps[known], _smooth(values[known], window)
            if window > 1 and not panel.legend:
                axes.plot(steps, values[known], color=style["color"], alpha=0.25, linewidth=0.7)
            marker = "." if len(steps) < 12 else None
            keys.setdefault(name, axes.plot(steps, line, marker=marker, **style)[0])
            if panel is _REWARD and "reward_std" in log.series:
                band = _smooth(np.nan_to_num(log.series["reward_std"][known]), window)
                axes.fill_between(
                    steps, line - band, line + band, color=style["color"], alpha=0.12, linewidth=0
                )
    banded = panel is _REWARD and any("reward_std" in log.series for log in logs)
    axes.set_title(_label(panel.title, 36) + " ± std" * banded, fontsize=10, loc="left", y=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9, length=0)
    axes.grid(alpha=0.25)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=panel is _LEVEL, min_n_ticks=1))
    low, high = (-0.03, 1.03) if panel.share else axes.get_ylim()
    if panel.legend:
        columns = 3 if max(map(len, names)) <= 11 else 2
        # Room above the lines, so that the legend hides none of them.
        high += (high - low) * 0.17 * -(-len(names) // columns)
        axes.legend(
            list(keys.values()),
            list(map(_label, keys)),
            loc="upper left",
            ncols=columns,
            fontsize=8,
            frameon=False,
            handlelength=1.2,
            columnspacing=1,
            borderaxespad=0,
        )
    if panel.share:
        axes.set_yticks([0, 0.5, 1], ["0%", "50%", "100%"])
    axes.set_ylim(low, high)


def _smooth(values: Values, window: int) -> Values:
    """A centred moving average whose window shrinks at the ends, so the latest steps show."""
    middle = slice(window // 2, window // 2 + len(values))
    kernel = np.bartlett(window + 2)[1:-1]
    return np.asarray(
        np.convolve(values, kernel)[middle] / np.convolve(np.ones(len(values)), kernel)[middle]
    )


def _run_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % 20], "linestyle": _DASHES[index % 4], "linewidth": 1.5}


def _label(text: str, limit: int = 20) -> str:
    """Fit a name into a plot, and keep matplotlib from reading it as a formula."""
    text = text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"
    return text.encode(errors="replace").decode().replace("$", r"\$")
