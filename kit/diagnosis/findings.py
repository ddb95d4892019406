"""What a rule reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from kit.diagnosis.history import History


@dataclass(frozen=True)
class Finding:
    """One kind of trouble. `steps` are inclusive ranges; in a log without steps, of rows.

    `fatal` means that it has lasted to the last row, and that training on would be a waste.
    """

    code: str
    evidence: str
    advice: str
    steps: tuple[tuple[int, int], ...]
    figures: Mapping[str, Any]
    unit: str = "step"
    fatal: bool = False

    @property
    def where(self) -> str:
        spans = [str(a) if a == b else f"{a}-{b}" for a, b in self.steps]
        if len(spans) > 4:
            spans = [*spans[:3], "...", spans[-1]]
        several = self.steps[0][0] != self.steps[-1][1]
        return f"{self.unit}{'s' * several} {', '.join(spans)}"

    @property
    def message(self) -> str:
        return f"{self.where.capitalize()}: {self.evidence} {self.advice}"

    def __str__(self) -> str:
        return f"{self.code}. {self.message}"

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"message": self.message}


def finding(
    log: History,
    code: str,
    spans: Sequence[slice],
    evidence: str,
    advice: str,
    fatal: bool = False,
    **figures: Any,
) -> Finding:
    steps = tuple((int(log.steps[span][0]), int(log.steps[span][-1])) for span in spans)
    if spans[-1].stop < len(log) - log.window and code != "non_finite":
        evidence += " It has passed since."
    for name, value in figures.items():
        if isinstance(value, float):
            figures[name] = float(f"{value:.4g}") if np.isfinite(value) else None
    return Finding(code, evidence, advice, steps, figures, log.unit, bool(fatal))


def rows_of(spans: Sequence[slice]) -> list[int]:
    return [row for span in spans for row in range(span.start, span.stop)]
