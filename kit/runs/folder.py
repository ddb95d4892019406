"""A run is a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from kit.config import Config, configure
from kit.display import setting_here
from kit.runs import checkpoints, record, stages
from kit.runs.drive import on_drive
from kit.runs.files import read_json, read_rows, saving
from kit.runs.record import RunRecord
from kit.runs.stopping import reason_to_stop
from kit.types import KitError, Reward


class Run:
    """A run folder and its settings. Making one writes nothing.

    An existing run keeps every setting that you don't give again. When settings, rewards, task or
    model differ from those that it began with, `on_change` says what to do: "ask" stops and names
    them, "continue" goes on with the new ones, and "restart" sets the old folder aside.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        drive: bool = False,
        on_change: Literal["ask", "continue", "restart"] = "ask",
        **settings: Any,
    ) -> None:
        if on_change not in ("ask", "continue", "restart"):
            raise KitError(f"on_change is {on_change!r}, but it must be ask, continue or restart.")
        self.path = on_drive(Path(path)) if drive else Path(path)
        self.on_change = on_change
        self.given = settings
        self.rewards: Sequence[Reward] = ()  # those last given for it, which can't be saved
        self._lock = FileLock(self.path / ".lock", timeout=0)
        self.read_settings()

    def read_settings(self) -> None:
        saved = self.record
        self._plan = saved.plan
        self.config: Config = configure(saved.config if self.started else None, **self.given)
        if saved.all_levels and not self.config.levels:
            self.config = configure(self.config, levels=saved.all_levels)

    def follow_plan(self) -> None:
        """Take up a plan that has been saved since the settings were read."""
        if self.record.plan != self._plan:
            self.read_settings()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def started(self) -> bool:
        return record.read(self.path) is not None

    @property
    def record(self) -> RunRecord:
        """What the run has used so far. Before it starts, every part has its defaults."""
        return record.read(self.path) or RunRecord()

    @property
    def info(self) -> dict[str, Any]:
        """The contents of run.json as a dict; empty before the run starts."""
        return dict(read_json(self.path / record.FILE)) if self.started else {}

    def metrics(self) -> list[dict[str, Any]]:
        return read_rows(self.path / "metrics.jsonl")

    def samples(self) -> list[dict[str, Any]]:
        return read_rows(self.path / "samples.jsonl")

    def evaluations(self, split: str = "test") -> dict[str, Any]:
        """The saved evaluations, less those of weights that have since been trained further."""
        saved = dict(read_json(evaluation_file(self, split)) or {})
        for name, weights in saved.get("weights", {}).items():
            if name in stages.STAGES and stages.identity(self.path, name) not in (weights, None):
                for part in saved.keys() & {"policies", "best_of", "differences"}:
                    saved[part] = {
                        k: v for k, v in saved[part].items() if name not in k.split(" - ")
                    }
        return saved

    def episodes(self, name: str) -> list[dict[str, Any]]:
        """The held-out episodes of a policy that is in `evaluations`, turn by turn."""
        if name not in self.evaluations().get("policies", [name]):
            return []
        return list(read_json(self.path / "episodes" / f"{name}.json") or [])


def evaluation_file(run: Run, split: str) -> Path:
    return run.path / ("eval.json" if split == "test" else f"eval-{split}.json")


def existing(run: Run | str | os.PathLike[str]) -> Run:
    """Open a run that has started."""
    run = run if isinstance(run, Run) else Run(run)
    if not run.started:
        raise KitError(f"{run.path} holds no run: it has no run.json. Check the path, or train.")
    return run


def why_finished(run: Run) -> str:
    """Say why GRPO has no more to do and what would change that, or return "" if it has."""
    steps = stages.steps_taken(run.path)
    if not (steps and stages.result_is_current(run.path)):
        return ""
    if stages.is_finished(run.path, run.config.steps):
        return f"GRPO has taken its {steps} steps. Raise {setting_here('steps')} to go on"
    if reason := reason_to_stop(run.config, run.record.plan, run.metrics()):
        verb, name = ("Raise", "minutes") if "budget" in reason else ("Give", "steps")
        fix = f"{verb} {setting_here(name)}"
        return f"GRPO stopped after step {steps}, as {reason}. {fix} to go on"
    return ""


@contextmanager
def locked(run: Run) -> Iterator[None]:
    """Be the run's only writer. The system frees the lock when its process dies."""
    try:
        with saving(run.path):
            run.path.mkdir(parents=True, exist_ok=True)
            run._lock.acquire()
    except Timeout:
        raise KitError(
            f"Another process is writing {run.path}. Stop it, or use another folder."
        ) from None
    except OSError as error:
        raise KitError(f"Can't write {run.path}: {error.strerror}. Use another folder.") from error
    try:
        checkpoints.recover(run.path)
        yield
    finally:
        run._lock.release()


def labels_of(runs: Sequence[object]) -> list[str]:
    """Name each run by as little of its path as tells it from the others."""
    paths = [
        Path(run).resolve().parts if isinstance(run, str | os.PathLike) else ("run",)
        for run in runs
    ]
    for depth in (1, 2, 3):
        labels = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(labels)) == len(labels):
            return labels
    return [f"{parts[-1]} {number}" for number, parts in enumerate(paths, 1)]
