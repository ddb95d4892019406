"""What an evaluation found, and how policies compare."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from kit.evaluation.intervals import Interval, interval, paired_interval, verdict
from kit.runs.folder import Run, existing
from kit.runs.stages import STAGES
from kit.templating import render
from kit.types import KitError


def _shown(figures: Interval) -> str:
    ends = "" if figures["low"] is None else f" [{figures['low']:+.3f}, {figures['high']:+.3f}]"
    return f"{figures['mean']:+.3f}{ends}"


@dataclass(frozen=True)
class Evaluation:
    """One policy's score on each problem. `problems` names the set, to check pairs by."""

    scores: Sequence[float]
    problems: str = ""
    score_name: str = "score"
    valid_rate: float | None = None
    verbs: Mapping[str, float] = field(default_factory=dict)
    truncated: float = 0.0
    n: int = 1
    best_of: Evaluation | None = None

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    def to_json(self) -> dict[str, Any]:
        kept = {key: value for key, value in vars(self).items() if key != "best_of"}
        return {**interval(self.scores), **kept, "scores": list(self.scores)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], best_of: Evaluation | None = None) -> Evaluation:
        known = {key: saved[key] for key in cls.__dataclass_fields__ if key in saved}
        return cls(**known, best_of=best_of)

    def __repr__(self) -> str:
        text = f"{self.score_name} {_shown(interval(self.scores))} on {len(self.scores)} problems"
        if self.valid_rate is not None:
            text += f"; {self.valid_rate:.0%} of replies valid"
        if self.best_of:
            text += f"; best of {self.best_of.n}: {_shown(interval(self.best_of.scores))}"
        return text


@dataclass(frozen=True)
class Comparison:
    policies: Mapping[str, Evaluation]

    @property
    def _baselines(self) -> list[str]:
        return [name for name in self.policies if name not in STAGES]

    @property
    def differences(self) -> dict[str, Interval]:
        """Return paired differences, in which each problem is compared with itself."""
        names = list(self.policies)
        wanted = [("sft", "base"), *(("grpo", name) for name in ("base", "sft", *self._baselines))]
        pairs = [pair for pair in wanted if set(pair) <= set(names)]
        if not pairs and "base" not in names:
            pairs = [(name, names[0]) for name in names[1:]]
        return {
            f"{a} - {b}": paired_interval(self.policies[a].scores, self.policies[b].scores)
            for a, b in pairs
        }

    def _table(self) -> list[list[str]]:
        first = next(iter(self.policies.values()))
        rows = [["policy", f"{first.score_name} [95% interval]", "valid", "verbs"]]
        for name, single in self.policies.items():
            for result in filter(None, (single, single.best_of)):
                verbs = sorted(result.verbs.items(), key=lambda item: -item[1])
                rows.append(
                    [
                        name if result.n == 1 else f"{name}, best of {result.n}",
                        _shown(interval(result.scores)),
                        "" if result.valid_rate is None else f"{result.valid_rate:.0%}",
                        ", ".join(f"{verb} {share:.0%}" for verb, share in verbs),
                    ]
                )
        used = [i for i in range(4) if any(row[i] for row in rows[1:])]
        # A verb comes from a model, and may hold half an emoji, which can't be printed.
        return [[row[i].encode(errors="replace").decode() for i in used] for row in rows]

    def _notes(self) -> list[str]:
        count = len(next(iter(self.policies.values())).scores)
        differences = self.differences
        notes = [f"Paired over the same {count} problems:"] if differences else []
        notes += [f"{name}: {_shown(gain)}, {verdict(gain)}" for name, gain in differences.items()]
        means = {name: result.mean for name, result in self.policies.items()}
        best = max(self._baselines, key=means.__getitem__, default=None)
        gap = differences.get(f"grpo - {best}")
        # A share says how far there is to go, so it means little once the baseline is beaten.
        if best and means[best] > 0 and gap and verdict(gap) != "better":
            share = means["grpo"] / means[best]
            notes.append(f"grpo reaches {share:.0%} of the score of {best}, the best baseline.")
        return notes

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, "", *self._notes()]).rstrip()

    def _repr_html_(self) -> str:
        template = "evaluation/templates/comparison.html"
        return render(template, table=self._table(), notes=self._notes())


def read_policies(saved: Mapping[str, Any]) -> dict[str, Evaluation]:
    best = {name: Evaluation.from_json(entry) for name, entry in saved.get("best_of", {}).items()}
    policies = saved.get("policies", {})
    return {name: Evaluation.from_json(entry, best.get(name)) for name, entry in policies.items()}


def compare(
    run: Run | str | os.PathLike[str] | None = None, /, **results: Evaluation
) -> Comparison:
    """Compare a run's evaluations, or evaluations given by name, or both."""
    policies = {**(read_policies(existing(run).evaluations()) if run else {}), **results}
    if not policies:
        raise KitError("There is nothing to compare yet. Call kit.evaluate first.")
    if len({result.problems for result in policies.values()}) > 1:
        raise KitError(
            f"{', '.join(policies)} weren't all evaluated on the same problems, so they can't be "
            "paired. Evaluate each with the same task and settings."
        )
    return Comparison(policies)
