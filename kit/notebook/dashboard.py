"""The live view of a GRPO run."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets
import numpy as np
from tqdm import tqdm

from kit.diagnosis.findings import Finding
from kit.diagnosis.history import history
from kit.diagnosis.report import findings_html
from kit.display import publish
from kit.notebook.html import render, widget_bundle
from kit.plots import figure, png
from kit.runs.folder import Run

# Drawing the curves is slow, so the dashboard skips it while it has used more than this share
# of the time since training began.
BUDGET = 0.018
_FIRST_DRAWING = 5
_RECENT = 10


class Dashboard:
    """Three outputs, each replaced in place: progress and warnings, curves, and replies.

    A saved notebook loses its widgets, so the curves are a plain picture, and closing replaces the
    widgets with plain HTML. `spent` is the number of seconds that the dashboard has used.
    """

    def __init__(self, run: Run, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._began = clock, clock()
        self._total = run.config.steps
        self._rows = [row for row in run.metrics() if row.get("stage") == "grpo"]
        self._samples: Sequence[Mapping[str, Any]] = []
        self._findings: Sequence[Finding] = []
        self._drawn = 0
        self._drawing_cost = 0.0
        self._closed = False

        wide = ipywidgets.Layout(width="auto", max_width="1056px", height="14px")
        self._bar = ipywidgets.FloatProgress(max=max(self._total, 1), layout=wide)
        self._status, self._replies = ipywidgets.HTML(), ipywidgets.HTML()
        self._head = ipywidgets.VBox([self._bar, self._status])
        self._refresh_text()
        self._head_output = publish(
            widget_bundle(self._head, "Training with GRPO."), display_id=True
        )
        self._curves_output = publish({"text/plain": ""}, display_id=True)
        self._replies_output = publish(widget_bundle(self._replies, ""), display_id=True)
        self._draw_curves()
        self.spent = clock() - self._began

    def update(
        self, row: dict[str, Any], samples: list[dict[str, Any]], findings: Sequence[Finding]
    ) -> None:
        began = self._clock()
        # A resumed run repeats the steps since its last checkpoint.
        while self._rows and self._rows[-1]["step"] >= row["step"]:
            self._rows.pop()
            self._drawn = min(self._drawn, len(self._rows))
        self._rows.append(row)
        self._samples, self._findings = samples or self._samples, findings
        self._refresh_text()
        # The budget must cover this drawing and the final one. The first drawing always happens.
        affordable = self.spent + 2 * self._drawing_cost <= BUDGET * (began - self._began)
        if affordable if self._drawn else len(self._rows) >= _FIRST_DRAWING:
            self._draw_curves()
        self.spent += self._clock() - began

    def close(self) -> None:
        if self._closed:
            return
        began, self._closed = self._clock(), True
        self._refresh_text()
        self._draw_curves()
        text = "\n".join([self._progress(), *map(str, self._findings)])
        self._head_output.update({"text/html": self._status.value, "text/plain": text}, raw=True)
        self._replies_output.update({"text/html": self._replies.value, "text/plain": ""}, raw=True)
        for widget in (self._head, self._bar, self._status, self._replies):
            widget.close()
        self.spent += self._clock() - began

    def _refresh_text(self) -> None:
        self._bar.value = self._rows[-1]["step"] if self._rows else 0
        status = render("status", text=self._progress(), sparkline=_sparkline(self._rows))
        self._status.value = status + findings_html(self._findings)
        shown = {sample["kind"]: sample for sample in reversed(self._samples)}
        samples = [shown[kind] for kind in ("best", "worst") if kind in shown]
        self._replies.value = render("replies", samples=samples)

    def _draw_curves(self) -> None:
        if not self._rows:
            return
        began = self._clock()
        log = history(self._rows)
        if "reward" in log.series:
            drawn = figure({"": log}, until=0 if self._closed else self._total)
            curves = {"image/png": png(drawn), "text/plain": "Training curves"}
            self._curves_output.update(curves, raw=True)
        self._drawn, self._drawing_cost = len(self._rows), self._clock() - began

    def _progress(self) -> str:
        step = self._rows[-1]["step"] if self._rows else 0
        parts = [f"Step {step} of {self._total}"]
        if (reward := self._recent("reward")) is not None:
            parts.append(f"recent reward {reward:.3f}")
        if seconds := self._recent("step_time"):
            parts.append(f"{seconds:.1f} s a step")
        if speed := self._recent("tokens_per_second"):
            parts.append(f"{speed:,.0f} tokens/s")
        if step >= self._total or self._closed:
            parts.append("finished" if step >= self._total else "stopped")
        elif seconds:
            parts.append(f"{tqdm.format_interval(seconds * (self._total - step))} left")
        return " · ".join(parts)

    def _recent(self, key: str) -> float | None:
        values = [row.get(key) for row in self._rows[-_RECENT:]]
        numbers = [value for value in values if isinstance(value, int | float)]
        return sum(numbers) / len(numbers) if numbers else None


def _sparkline(rows: Sequence[Mapping[str, Any]]) -> str | None:
    """Draw the reward as SVG. Unlike the curves, this is cheap enough to do at every step."""
    rewards = np.array([row.get("reward") for row in rows], dtype=float)
    rewards = rewards[np.isfinite(rewards)]
    if len(rewards) < 2:
        return None
    means = np.array([part.mean() for part in np.array_split(rewards, min(len(rewards), 100))])
    heights = 38 - 36 * (means - means.min()) / (np.ptp(means) or 1)
    points = zip(np.linspace(2, 298, len(means)), heights, strict=True)
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 300 40"><polyline fill="none" '
        f'stroke="#1f77b4" points="{line}"/></svg>'
    )
