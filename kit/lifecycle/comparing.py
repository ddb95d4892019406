"""`kit.compare`: a run's stages, or several runs, side by side."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from kit.evaluation.comparison import Comparison
from kit.evaluation.intervals import Interval, paired_interval
from kit.evaluation.pairing import on_same_problems, on_shared_problems
from kit.evaluation.results import Evaluation, saved_results
from kit.runs import changes
from kit.runs.folder import Run, existing, labels_of
from kit.runs.stages import STAGES
from kit.templating import shortened
from kit.types import KitError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RunOrPath = Run | str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class RunComparison(Comparison):
    """Each run is there as its last evaluated stage, and is compared with the first run."""

    runs: Mapping[str, Run] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()

    @property
    def _models(self) -> list[str]:
        return list(self.runs)

    @property
    def differences(self) -> dict[str, Interval]:
        first, *others = self.runs
        pairs = [(name, first) for name in others]
        pairs += [(name, baseline) for baseline in self._baselines for name in self.runs]
        return {
            f"{a} - {b}": paired_interval(self.policies[a].scores, self.policies[b].scores)
            for a, b in pairs
        }

    @property
    def shares(self) -> None:
        return None

    @property
    def conclusion(self) -> str:
        return ""

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """Each setting in which the runs differ, with its value in each."""
        each = {name: _settings(run) for name, run in self.runs.items()}
        rows = {key: {name: each[name][key] for name in each} for key in next(iter(each.values()))}
        return {key: row for key, row in rows.items() if len({*map(repr, row.values())}) > 1}

    @property
    def trained(self) -> dict[str, Run]:
        """The runs that have curves."""
        return {name: run for name, run in self.runs.items() if run.metrics()}

    def plot(self, save: str | os.PathLike[str] | None = None) -> Figure | None:
        """Draw the runs' curves over each other, as `kit.plot` does."""
        from kit.plots import plot_named

        return plot_named(self.trained, save)

    def _notes(self) -> list[str]:
        luck = "The intervals cover the choice of problems, and not the luck of one training run."
        return [*super()._notes(), *self.remarks, luck]

    def _blocks(self) -> list[Any]:
        rows = [
            [key, *(shortened(" ".join(str(value).split()), 60) for value in row.values())]
            for key, row in self.settings.items()
        ]
        settings = [["setting", *self.runs], *rows] if rows else ["No setting differs."]
        return [*super()._blocks(), settings]

    def _repr_html_(self) -> str:
        from kit import plots

        return super()._repr_html_() + (
            plots.html(plots.logs_of(self.trained)) if self.trained else ""
        )


def _settings(run: Run) -> dict[str, Any]:
    record = run.record
    model, task = record.model, record.task
    return {
        "model": model.name,
        **model.model_dump(exclude={"name", "fingerprint", "adapter_fingerprint"}),
        "precision": record.environment.precision,
        "task": task.name,
        "task's options": task.source.options if task.source else {},
        "system": task.system,
        "training rows": task.rows,
        "rewards": " + ".join(f"{reward.weight:g} × {reward.name}" for reward in record.rewards),
        "teachers": [teacher.model_dump(exclude={"fingerprint"}) for teacher in record.teachers],
        **asdict(record.config),
    }


def compare(
    run: RunOrPath | None = None, /, *more: RunOrPath, **results: RunOrPath | Evaluation
) -> Comparison:
    """Compare one run's stages, or several runs, on the held-out problems that they share.

    A result of `kit.evaluate` can be given by name, beside runs or other such results.
    """
    runs = more if run is None else (run, *more)
    scored = {name: one for name, one in results.items() if isinstance(one, Evaluation)}
    given = {name: one for name, one in results.items() if not isinstance(one, Evaluation)}
    for one in (*runs, *given.values()):
        if not isinstance(one, Run | str | os.PathLike):
            raise KitError("Give runs, or results of kit.evaluate by name, as in tuned=result.")
    if len(runs) < 2 and not given:
        if not (scored := {**(saved_results(existing(runs[0])) if runs else {}), **scored}):
            raise KitError("There is nothing to compare yet. Call kit.evaluate first.")
        return Comparison(on_same_problems(scored))
    labels = labels_of(runs)
    if clash := results.keys() & labels:
        raise KitError(f"Two of these would be called `{min(clash)}`. Give one another name.")
    opened = {
        name: existing(run) for name, run in (*zip(labels, runs, strict=True), *given.items())
    }
    saved = {name: saved_results(run) for name, run in opened.items()}
    stages = {name: _last_stage(own, opened[name]) for name, own in saved.items()}
    whole = {name: saved[name][stage] for name, stage in stages.items()} | scored
    shared = on_shared_problems(whole)
    count = len(next(iter(shared.values())).scores)
    remarks = [
        f"{name} is its `{stage}` stage." for name, stage in stages.items() if stage != "grpo"
    ]
    remarks += [
        f"{len(result.scores) - count} of {name}'s {len(result.scores)} problems are left out, as "
        "another wasn't tested on them."
        for name, result in whole.items()
        if len(result.scores) > count
    ]
    first, *others = opened
    if whole[first].score_name.startswith("reward"):
        remarks += [
            f"Warning: between {first} and {name}, {change}, so their scores may not be alike."
            for name in others
            for change in changes.of_rewards(opened[first].record, opened[name].record, False)
        ]
    return RunComparison(shared, opened, tuple(remarks))


def _last_stage(results: Mapping[str, Evaluation], run: Run) -> str:
    if not (stages := [stage for stage in STAGES if stage in results]):
        raise KitError(f"{run.path} hasn't been evaluated. Run `python -m kit eval {run.path}`.")
    return stages[-1]
