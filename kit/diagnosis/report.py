"""The doctor: a log's trend and findings, in plain words."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from kit.diagnosis.findings import Finding
from kit.diagnosis.guards import examine
from kit.diagnosis.history import History, history
from kit.diagnosis.read import FORMATS, Source, read, record_of
from kit.diagnosis.smoothing import ends
from kit.diagnosis.trend import MIN_ROWS, Trend, trend
from kit.templating import render
from kit.types import KitError

_VERDICTS = {
    "rising": "The reward is rising.",
    "falling": "The reward is falling.",
    "flat": "The reward is flat: it shows no lasting change that stands out from its noise.",
    "too_short": f"It is too early to tell: a trend needs {MIN_ROWS} rows with a reward.",
    "not_rl": "This log has a loss but no reward, so it isn't from reinforcement learning.",
}
_LOSS = (
    "A loss near zero is normal in GRPO. Each group's advantages sum to zero, so the loss nearly "
    "cancels while its gradient doesn't. Judge the run by its reward."
)
_CHECKED_BY = {"length": "reply length", "kl": "KL", "entropy": "entropy"}


@dataclass(frozen=True)
class Diagnosis:
    """`reward_first` and `reward_last` are the means of the first and last tenth of the rows."""

    rows: int
    first_step: int | None
    last_step: int | None
    reward_first: float | None
    reward_last: float | None
    trend: Trend
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]

    @property
    def verdict(self) -> str:
        return _VERDICTS[self.trend]

    @property
    def summary(self) -> str:
        text = f"{self.rows} row{'s' * (self.rows != 1)}"
        if self.first_step is not None:
            text += f", steps {self.first_step} to {self.last_step}"
        if self.reward_first is not None:
            text += (
                f". Mean reward {self.reward_first:.4g} in the first tenth and "
                f"{self.reward_last:.4g} in the last"
            )
        return text + "."

    def as_json(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        return plain | {"findings": [finding.as_json() for finding in self.findings]}

    def __str__(self) -> str:
        def wrapped(text: str, indent: str = "") -> str:
            printable = "".join(c if c.isprintable() else " " for c in text)
            return textwrap.fill(printable, 88, initial_indent=indent, subsequent_indent=indent)

        findings = [
            f"{f.code} ({f.where})\n{wrapped(f.evidence, '  ')}\n{wrapped(f.advice, '  ')}"
            for f in self.findings
        ]
        head = f"{wrapped(self.verdict)}\n{wrapped(self.summary)}"
        return "\n\n".join([head, *(findings or ["No findings."]), *map(wrapped, self.notes)])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return render("diagnosis/templates/diagnosis.html", diagnosis=self, findings=self.findings)


def findings_html(findings: Sequence[Finding]) -> str:
    return render("diagnosis/templates/findings.html", findings=findings)


def doctor(source: Source) -> Diagnosis:
    """Diagnose a run, a log file, a trainer's output folder or a list of rows."""
    rows, notes = read(source)
    log = history(rows, record_of(source))
    if not len(log):
        raise KitError(f"No row has a reward or a loss, so there is nothing to judge. {FORMATS}")
    reward = log.series.get("reward")
    first, last = (None, None) if reward is None else ends(reward)
    findings = examine(log)
    return Diagnosis(
        rows=len(log),
        first_step=int(log.steps[0]) if log.has_steps else None,
        last_step=int(log.steps[-1]) if log.has_steps else None,
        reward_first=first,
        reward_last=last,
        trend=_trend(log, findings),
        findings=tuple(findings),
        notes=(*notes, *_notes(log)),
    )


def _trend(log: History, findings: Sequence[Finding]) -> Trend:
    if "reward" not in log.series:
        return "too_short" if log.is_rl else "not_rl"
    found = trend(log.series["reward"][max(log.changes, default=0) :])
    # A rise and then a collapse fits no ramp, yet a run that ends in one is anything but flat.
    collapses = [finding for finding in findings if finding.code == "reward_collapse"]
    collapsed = any(finding.steps[-1][1] == log.steps[-1] for finding in collapses)
    return "falling" if collapsed and found != "too_short" else found


def _notes(log: History) -> list[str]:
    notes = []
    if log.repeated:
        notes.append(
            f"{log.repeated} rows were left out because a later row has the same step, as after "
            "resuming. If the file holds several runs, split it."
        )
    if not log.has_steps:
        notes.append("Not every row has a whole step number, so rows are counted from 1.")
    if log.skipped:
        notes.append(
            f"The trainer skipped {log.skipped} of the steps, whose gradients weren't finite. "
            "Those left the weights as they were."
        )
    if not log.is_rl:
        return notes
    if log.changes:
        notes.append(
            f"The rewards or the task changed at {log.unit} {log.steps[log.changes[-1]]:.0f}. "
            "Earlier rewards can't be compared with later ones, so the trend starts there."
        )
    if "level" in log.series and np.nanmax(log.series["level"]) > np.nanmin(log.series["level"]):
        notes.append(
            "The curriculum changed level. Harder problems can pay less, so trust the validation "
            "score over the reward's trend."
        )
    if missing := [label for name, label in _CHECKED_BY.items() if name not in log.series]:
        notes.append(f"Not in the log, so not checked: {', '.join(missing)}.")
    if "loss" in log.series and np.nanmedian(np.abs(log.series["loss"])) < 0.2:
        notes.append(_LOSS)
    return notes
