"""The live view of a GRPO run."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kit import plots
from kit.diagnosis.findings import Finding
from kit.diagnosis.history import history
from kit.diagnosis.report import findings_html
from kit.display import publish
from kit.notebook.html import render
from kit.runs.folder import Run

# Drawing the curves is slow, so the dashboard skips it while it has used more than this share
# of the time since training began.
BUDGET = 0.018
_FIRST_DRAWING = 5
_RECENT = 10
_PARTS = ("summary", "replies", "curves")


class Dashboard:
    """Three outputs, each replaced in place: a summary with any warnings, replies, and curves.

    They are plain HTML, so a notebook that is saved at any moment keeps them. `spent` is the number
    of seconds that the dashboard has used.
    """

    def __init__(self, run: Run, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._began = clock, clock()
        self._total = run.config.steps
        self._rows = [row for row in run.metrics() if row.get("stage") == "grpo"]
        self._outputs: dict[str, Any] = {}  # made at the first step, so the bar stays above them
        self._drawn = 0
        self._drawing_cost = self.spent = 0.0

    def update(
        self, row: dict[str, Any], samples: list[dict[str, Any]], findings: Sequence[Finding]
    ) -> None:
        began = self._clock()
        # A resumed run repeats the steps since its last checkpoint.
        self._rows = [*(old for old in self._rows if old["step"] < row["step"]), row]
        status = render("status", text=self._summary(), sparkline=_sparkline(self._rows))
        text = "\n".join([self._summary(), *map(str, findings)])
        self._show("summary", status + findings_html(findings), text)
        # The budget must cover this drawing and the final one. The first drawing always happens.
        affordable = self.spent + 2 * self._drawing_cost <= BUDGET * (began - self._began)
        if affordable if self._drawn else len(self._rows) >= _FIRST_DRAWING:
            self._draw_curves(until=self._total)
        if samples:
            first = {sample["kind"]: sample for sample in reversed(samples)}
            shown = [first[kind] for kind in ("best", "worst") if kind in first]
            self._show("replies", render("replies", samples=shown), "The best and worst replies")
        self.spent += self._clock() - began

    def close(self) -> None:
        began = self._clock()
        self._draw_curves(until=0)
        self.spent += self._clock() - began

    def _show(self, name: str, html: str, text: str) -> None:
        if not self._outputs:
            self._outputs = {part: publish({"text/plain": ""}, display_id=True) for part in _PARTS}
        self._outputs[name].update({"text/html": html, "text/plain": text}, raw=True)

    def _draw_curves(self, until: int) -> None:
        began = self._clock()
        if self._rows and "reward" in (log := history(self._rows)).series:
            self._show("curves", plots.html({"": log}, until), "Training curves")
        self._drawn, self._drawing_cost = len(self._rows), self._clock() - began

    def _summary(self) -> str:
        parts = [f"Step {self._rows[-1]['step']}"]
        if (reward := self._recent("reward")) is not None:
            parts.append(f"recent reward {reward:.3f}")
        if seconds := self._recent("step_time"):
            parts.append(f"{seconds:.1f} s a step")
        if speed := self._recent("tokens_per_second"):
            parts.append(f"{speed:,.0f} tokens/s")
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
