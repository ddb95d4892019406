"""An audit's result, for a terminal, a notebook or JSON."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kit.auditing.findings import Finding
from kit.auditing.measure import Measured
from kit.templating import render


@dataclass(frozen=True)
class Line:
    """One kind of reply: an example, each reward's mean score, and their weighted total."""

    reply: str
    example: str
    scores: Mapping[str, float | None]
    total: float


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:z.3f}" if abs(value) < 1000 else f"{value:.3g}"


@dataclass(frozen=True, repr=False)
class Audit:
    """`ok` is false when any finding is a problem. Notes don't count."""

    findings: Sequence[Finding]
    table: Sequence[Line]
    weights: Mapping[str, float]
    problems: int
    measured: Measured | None = None

    @property
    def ok(self) -> bool:
        return all(finding.severity == "note" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def _verdict(self) -> str:
        count = sum(finding.severity == "problem" for finding in self.findings)
        if count:
            return f"{count} problem{'s' * (count > 1)} to fix."
        return "No problems found" + (", but read the notes." if self.findings else ".")

    def _caption(self) -> str:
        return f"Mean scores on {self.problems} training problems; the total is weighted."

    def _cells(self) -> list[list[str]]:
        names = [name if w == 1 else f"{name} ×{w:g}" for name, w in self.weights.items()]
        rows = [[x.reply, *map(_figure, [*x.scores.values(), x.total])] for x in self.table]
        return [["reply", *names, "total"], *rows]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in cells
        ]
        paragraphs = [str(self.measured)] if self.measured else []
        paragraphs += [f"{f.severity} ({f.code}): {f.message}" for f in self.findings]
        wrapped = [
            textwrap.fill(line, 100, subsequent_indent="  ", break_long_words=False)
            for paragraph in paragraphs
            for line in paragraph.splitlines()
        ]
        return "\n".join([self._caption(), *table, "", *wrapped, self._verdict()])

    def _repr_html_(self) -> str:
        head, *rows = self._cells()
        return render(
            "auditing/templates/audit.html",
            audit=self,
            verdict=self._verdict(),
            caption=self._caption(),
            head=head,
            rows=zip(rows, self.table, strict=True),
        )
