"""What an evaluation found, and how policies compare."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import comb
from statistics import fmean
from typing import Any

from kit.evaluation.aids import aids_of
from kit.evaluation.changes import Changes, changes_between
from kit.evaluation.conclusion import conclusion, grpo_part
from kit.evaluation.intervals import Interval, interval, paired_interval, verdict
from kit.evaluation.scale import scale_of
from kit.evaluation.text import Table, aligned, printable, with_interval
from kit.runs.checkpoints import state_of
from kit.runs.folder import Run, existing
from kit.runs.stages import STAGES, reached, result_is_current
from kit.templating import render, shortened
from kit.types import KitError

_CONFUSIONS = 5  # how many are shown


@dataclass(frozen=True)
class Evaluation:
    """One policy's score on each problem. `problems` names the set, to check pairs by.

    Results of one `series` differ only in how many problems they have, or in their reply limit.
    """

    scores: Sequence[float]
    problems: str = ""
    score_name: str = "score"
    valid_rate: float | None = None
    verbs: Mapping[str, float] = field(default_factory=dict)
    truncated: float = 0.0
    n: int = 1
    marks: Sequence[float] = ()  # the scores less their lighter rewards, where that differs
    passes: Sequence[int] = ()  # how many of each problem's `n` samples earned a full mark
    task_score: Mapping[str, float] = field(default_factory=dict)  # if rewards took its place
    confusions: Sequence[Mapping[str, Any]] = ()
    series: str = ""
    # These are saved apart from the rest, or not at all.
    best_of: Evaluation | None = None
    episodes: Sequence[Mapping[str, Any]] = field(default=(), compare=False)
    aids: Sequence[str] = field(default=(), compare=False)
    possible: Collection[float] = field(default=(), compare=False)  # the scores of other policies

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    @property
    def interval(self) -> Interval:
        return interval(self.scores, self.possible)

    @property
    def pass_at_k(self) -> dict[int, float]:
        """The chance that at least one of k sampled replies passes, for each k that is known.

        This is the unbiased estimator: the share of the subsets of k samples that hold a pass.
        """
        if self.best_of:
            return self.best_of.pass_at_k
        return {
            k: fmean(1 - comb(self.n - passed, k) / comb(self.n, k) for passed in self.passes)
            for k in range(1, self.n + 1)
            if self.passes
        }

    def first(self, count: int) -> Evaluation:
        """Keep the first problems, and drop the summaries that are of them all."""
        if count == len(self.scores):
            return self
        return Evaluation(
            self.scores[:count],
            score_name=self.score_name,
            marks=self.marks[:count],
            episodes=self.episodes[:count],
            aids=self.aids,
        )

    def to_json(self) -> dict[str, Any]:
        apart = ("best_of", "episodes", "aids", "possible")
        kept = {key: value for key, value in vars(self).items() if key not in apart and value != ()}
        if self.passes:
            kept["pass_at_k"] = {str(k): chance for k, chance in self.pass_at_k.items()}
        return {**self.interval, **kept, "scores": list(self.scores)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], best_of: Evaluation | None = None) -> Evaluation:
        known = {key: saved[key] for key in cls.__dataclass_fields__ if key in saved}
        return cls(**known, best_of=best_of)

    def __repr__(self) -> str:
        text = f"{self.score_name} {with_interval(self.interval)} on {len(self.scores)} problems"
        if self.valid_rate is not None:
            text += f"; {self.valid_rate:.0%} of replies valid"
        if best := self.best_of:
            text += f"; best of {best.n}: {with_interval(best.interval)}"
        return text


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
        means = {name: result.mean for name, result in self.policies.items()}
        ranked = sorted(self._baselines, key=means.__getitem__)[::-1]  # the last of any that tie
        if not ranked or means[best := ranked[0]] <= 0:
            return None
        gap = self.differences.get(f"{self._models[-1]} - {best}")
        if not gap or verdict(gap) == "better":
            return None
        return best, {name: means[name] / means[best] for name in (self._models[-1], *ranked[1:])}

    @property
    def pass_at_k(self) -> dict[str, dict[int, float]]:
        return {name: r.pass_at_k for name, r in self.policies.items() if r.pass_at_k}

    @property
    def conclusion(self) -> str:
        """Whether training helped, and what GRPO added to the warm start."""
        scores = {name: result.scores for name, result in self.policies.items()}
        scale = scale_of(next(iter(self.policies.values())).score_name, scores)
        return f"{conclusion(scale, scores)} {grpo_part(scores)}".strip()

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

    def _table(self) -> Table:
        first = next(iter(self.policies.values()))
        own = f"task's own {''.join(first.task_score)}"
        rows = [["policy", f"{first.score_name} [95% interval]", own, "valid", "verbs"]]
        for name, single in self.policies.items():
            for result in filter(None, (single, single.best_of)):
                verbs = sorted(result.verbs.items(), key=lambda item: -item[1])
                rows.append(
                    [
                        name if result.n == 1 else f"{name}, best of {result.n}",
                        with_interval(result.interval),
                        "".join(f"{mean:+.3f}" for mean in result.task_score.values()),
                        "" if result.valid_rate is None else f"{result.valid_rate:.0%}",
                        ", ".join(f"{verb} {share:.0%}" for verb, share in verbs),
                    ]
                )
        used = [i for i in range(len(rows[0])) if any(row[i] for row in rows[1:])]
        return [[row[i] for i in used] for row in rows]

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
            replies = {turn["reply"] for e in self.policies[name].episodes for turn in e["turns"]}
            if len(replies) == 1:
                only = shortened(replies.pop(), 80)
                notes.append(f"The baseline {name} always replies {only!r}.")
        if len(self._models) > 1:
            notes.append(self.changes().summary)
        return notes

    def _aids(self) -> list[str]:
        shown = [name for name in self.policies if name != "sft" or "grpo" not in self.policies]
        return [
            f"How {name} was trained: {' '.join(aids)}"
            for name in shown
            if (aids := self.policies[name].aids)
        ]

    def _passes(self) -> list[Sequence[Any]]:
        if not (chances := self.pass_at_k):
            return []
        most = min(map(len, chances.values()))
        ks = sorted({most, *(2**power for power in range(most.bit_length()))})
        rows = [[name, *(f"{each[k]:.1%}" for k in ks)] for name, each in chances.items()]
        note = "pass@k is the chance that at least one of k sampled replies earns a full mark."
        return [[note], [["policy", *(f"pass@{k}" for k in ks)], *rows]]

    def _confusions(self) -> list[Sequence[Any]]:
        name = self._models[-1]
        if not (found := self.policies[name].confusions):
            return []
        rows = [[c["expected"], c["given"], str(c["count"])] for c in found[:_CONFUSIONS]]
        note = f"The labels that {name} confuses most ({len(rows)} of {len(found)} pairs):"
        return [[note], [["expected", "replied", "problems"], *rows]]

    def _blocks(self) -> list[Sequence[Any]]:
        """Return what is shown, in order. Each block is a table, or lines of text."""
        blocks = [self._table(), self._notes(), self._aids(), *self._passes(), *self._confusions()]
        opening = [sentence] if (sentence := self.conclusion) else []
        return [block for block in (opening, *blocks) if block]

    def __repr__(self) -> str:
        blocks = (b if isinstance(b[0], str) else aligned(b) for b in self._blocks())
        return printable("\n\n".join("\n".join(lines) for lines in blocks))

    def _repr_html_(self) -> str:
        return printable(render("evaluation/templates/comparison.html", blocks=self._blocks()))


def side_by_side(results: Mapping[str, Evaluation]) -> dict[str, Evaluation]:
    """Tell results on the same problems which scores are possible there."""
    possible = {score for result in results.values() for score in result.scores}
    return {
        name: replace(
            result,
            possible=possible,
            best_of=result.best_of and replace(result.best_of, possible=possible),
        )
        for name, result in results.items()
    }


def read_policies(saved: Mapping[str, Any]) -> dict[str, Evaluation]:
    best = {name: Evaluation.from_json(entry) for name, entry in saved.get("best_of", {}).items()}
    policies = saved.get("policies", {})
    return side_by_side({k: Evaluation.from_json(v, best.get(k)) for k, v in policies.items()})


def _kept(run: Run) -> list[str]:
    """Say so if the result holds the weights of an earlier step than the last."""
    state = state_of(run.path / "adapter") if result_is_current(run.path) else {}
    if (step := state.get("step", 0)) >= state.get("last_step", 0):
        return []
    weights = f"of step {step}" if step else "from before GRPO"
    return [f"After {state['last_step']} steps, it kept the weights {weights} as its best."]


def saved_results(run: Run, split: str = "test") -> dict[str, Evaluation]:
    """Read a run's results, with their episodes and the aids that each stage had."""
    record, warm = run.record, reached(run.path, "sft")
    aids = {"sft": aids_of(record, warm, grpo=False), "grpo": aids_of(record, warm) + _kept(run)}
    return {
        name: replace(
            result,
            episodes=run.episodes(name) if split == "test" else (),
            aids=aids.get(name, ()),
        )
        for name, result in read_policies(run.evaluations(split)).items()
    }


def compare(
    run: Run | str | os.PathLike[str] | None = None, /, **results: Evaluation
) -> Comparison:
    """Compare a run's evaluations, or evaluations given by name, or both."""
    policies = {**(saved_results(existing(run)) if run else {}), **results}
    if not policies:
        raise KitError("There is nothing to compare yet. Call kit.evaluate first.")
    if len({result.score_name for result in policies.values()}) > 1:
        told = ", ".join(f"{name} by {result.score_name}" for name, result in policies.items())
        raise KitError(
            f"These weren't scored in the same way: {told}. Evaluate each on the same problems, "
            "with the same rewards."
        )
    series = {result.series for result in policies.values()}
    if len(series) == 1 and "" not in series:  # each run plans how many problems it plays
        count = min(len(result.scores) for result in policies.values())
        policies = {name: result.first(count) for name, result in policies.items()}
    elif len({result.problems for result in policies.values()}) > 1:
        raise KitError(
            f"{', '.join(policies)} weren't all evaluated on the same problems, so they can't be "
            "paired. Evaluate each with the same task, rewards and settings."
        )
    return Comparison(side_by_side(policies))
