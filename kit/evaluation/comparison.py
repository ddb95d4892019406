"""How policies compare on the same problems."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kit.evaluation import tables
from kit.evaluation.changes import Changes, changes_between
from kit.evaluation.conclusion import conclusion, grpo_part
from kit.evaluation.intervals import Interval, paired_interval, verdict
from kit.evaluation.results import Evaluation
from kit.evaluation.scale import scale_of, yardstick
from kit.evaluation.text import aligned, printable, with_interval
from kit.runs.stages import STAGES
from kit.templating import render, shortened
from kit.types import KitError


@dataclass(frozen=True)
class Comparison:
    policies: Mapping[str, Evaluation]

    @property
    def _models(self) -> list[str]:
        """The stages of a run in order or, if there are none, the results as they were named."""
        return [name for name in STAGES if name in self.policies] or list(self.policies)

    @property
    def _baselines(self) -> list[str]:
        return [name for name in self.policies if name not in self._models]

    @property
    def differences(self) -> dict[str, Interval]:
        """Return paired differences, in which each problem is compared with itself."""
        names = list(self.policies)
        last = "grpo" if "grpo" in names else "sft"
        wanted = [("sft", "base"), ("grpo", "base"), ("grpo", "sft")]
        wanted += [(last, name) for name in self._baselines]
        pairs = [pair for pair in wanted if set(pair) <= set(names)]
        if not pairs and "base" not in names:
            pairs = [(name, names[0]) for name in names[1:]]
        return {
            f"{a} - {b}": paired_interval(self.policies[a].scores, self.policies[b].scores)
            for a, b in pairs
        }

    @property
    def shares(self) -> tuple[str, dict[str, float]] | None:
        """The best baseline, and the share of its score that the last stage and each other reach.

        A share says how far there is to go, so there is none once that baseline is beaten.
        """
        best = yardstick(self.policies) if self._baselines else ""
        gap = self.differences.get(f"{self._models[-1]} - {best}")
        if not gap or verdict(gap) == "better":
            return None
        means = {name: result.mean for name, result in self.policies.items()}
        others = [name for name in sorted(self._baselines, key=means.__getitem__) if name != best]
        return best, {name: means[name] / means[best] for name in (self._models[-1], *others[::-1])}

    @property
    def pass_at_k(self) -> dict[str, dict[int, float]]:
        return {name: r.pass_at_k for name, r in self.policies.items() if r.pass_at_k}

    @property
    def conclusion(self) -> str:
        """Whether training helped, and what GRPO added to the warm start."""
        results = self.policies
        return f"{conclusion(scale_of(results), results)} {grpo_part(results)}".strip()

    def changes(
        self, before: str | None = None, after: str | None = None, limit: int | None = 10
    ) -> Changes:
        """Show the problems that `after` fixed and broke, by default from first stage to last."""
        before, after = before or self._models[0], after or self._models[-1]
        if before == after or not {before, after} <= self.policies.keys():
            raise KitError(
                f"Changes need two different results, and these are: {', '.join(self.policies)}. "
                "Name two of them, or evaluate another stage."
            )
        if limit is not None and limit < 0:
            raise KitError(f"limit is {limit}, but it must be at least 0, or None for no limit.")
        return changes_between(self.policies, before, after, limit)

    def _notes(self) -> list[str]:
        count = len(next(iter(self.policies.values())).scores)
        differences = self.differences.items()
        notes = [f"Paired over the same {count} problems:"] if differences else []
        notes += [f"{name}: {with_interval(gain)}, {verdict(gain)}" for name, gain in differences]
        if shares := self.shares:
            (model, share), *others = shares[1].items()
            notes.append(
                f"{model} reaches {share:.0%} of the score of {shares[0]}, the best baseline."
            )
            if others:
                listed = ", ".join(f"{name} {share:z.0%}" for name, share in others)
                notes.append(f"The other baselines reach: {listed}.")
        for name in self._baselines:
            if (only := self.policies[name].only_reply) is not None:
                notes.append(f"The baseline {name} always replies {shortened(only, 80)!r}.")
        if unscored := len(next(iter(self.policies.values())).unscored):
            notes.append(f"{unscored} more are left out, as no reward scored a reply to them.")
        if len(self._models) > 1:
            notes.append(self.changes().summary)
        return notes

    def _aids(self) -> list[str]:
        shown = [name for name in self.policies if name != "sft" or "grpo" not in self.policies]
        return [
            f"How {name} was {'trained' if name in self._models else 'helped'}: {' '.join(aids)}"
            for name in shown
            if (aids := self.policies[name].aids)
        ]

    def _blocks(self) -> list[Any]:
        """Return what is shown, in order. Each block is a table, or lines of text."""
        last = self._models[-1]
        blocks = [
            [sentence] if (sentence := self.conclusion) else [],
            *tables.figures(self.policies),
            self._notes(),
            self._aids(),
            *tables.passes(self.pass_at_k),
            *tables.confused(last, self.policies[last]),
        ]
        return [block for block in blocks if block]

    def __repr__(self) -> str:
        blocks = (b if isinstance(b[0], str) else aligned(b) for b in self._blocks())
        return printable("\n\n".join("\n".join(lines) for lines in blocks))

    def _repr_html_(self) -> str:
        return printable(render("evaluation/templates/comparison.html", blocks=self._blocks()))
