"""A run is a folder."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from kit.config import FREE_TO_CHANGE, Config, configure
from kit.runs import changes, checkpoints, record, stages
from kit.runs.drive import on_drive
from kit.runs.files import read_json, read_rows, saving
from kit.runs.record import Change, RunRecord
from kit.runs.stopping import reason_to_stop
from kit.types import KitError

# What training and evaluation write.
_WRITTEN = (
    *("checkpoints", "adapter", "episodes", "metrics.jsonl", "samples.jsonl"),
    *("eval.json", "eval-*.json", "trained.json"),
)
# What a restart sets aside. run.json comes last, so that a restart that is cut short is redone.
_OWN_FILES = (*_WRITTEN, "space", "model", "merged", "gguf", "Blog.md", record.FILE)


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
    if not stages.result_is_current(run.path):
        return ""
    if stages.is_finished(run.path, run.config.steps):
        return f"GRPO has taken its {steps} steps. Raise `steps` to go on"
    if reason := reason_to_stop(run.config, run.record.plan, run.metrics()):
        fix = "Raise `minutes`" if "budget" in reason else "Give `steps`"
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


def register(run: Run, **parts: Any) -> None:
    """Record the parts that a stage is about to use, unless that mixes two experiments unasked."""
    if not run.started and (theirs := [path for x in _WRITTEN for path in run.path.glob(x)]):
        raise KitError(
            f"{run.path} holds no run, but it has {theirs[0].name}, which a run would replace. "
            f"Give the run a folder of its own, such as {run.path / 'run'}."
        )
    saved, parts = run.record, parts | {"config": run.config}
    parts["plan"] = saved.plan if saved.config.schedule == run.config.schedule else None
    new, done = saved.model_copy(update=parts), stages.steps_taken(run.path)
    warmed = stages.warm_start_begun(run.path)
    changed = changes.between(saved, new, warmed=warmed, trained=done > 0) if run.started else []
    if changed and run.on_change == "ask":
        raise KitError(
            f"{run.path} was started differently:\n"
            + "".join(f"  - {change}\n" for change in changed)
            + 'Set on_change to "restart" to start anew, which sets the old run aside, or to '
            '"continue" to take further steps with these changes. It is an argument of kit.Run, '
            "the flag --on-change, and in a notebook the field ON_CHANGE; then choose Run all."
        )
    if changed and run.on_change == "restart":
        print(f"Starting anew. The earlier run is now in {_set_aside(run)}.")
        new = RunRecord(**parts, replaces=[*saved.replaces, saved.id])
    elif other_model := changes.of_model(saved.model, new.model):
        raise KitError(
            f"{run.path} can't continue on another model: {'; '.join(other_model)}. "
            'Choose another folder, or pass on_change="restart".'
        )
    elif changed and (0 < run.config.steps <= done or (done and why_finished(run))):
        print(
            f"The run has taken its {done} steps, so it stays as it was trained, without these "
            f'changes: {"; ".join(changed)}. Raise `steps`, or set on_change to "restart".'
        )
        free = {name: getattr(run.config, name) for name in FREE_TO_CHANGE}
        run.config = configure(saved.config, **free)
        return
    elif changed:
        print(f"Continuing with changes: {'; '.join(changed)}.")
        new = new.model_copy(update={"changes": [*new.changes, Change(step=done, changes=changed)]})
    if new != saved or not saved.id:
        record.write(run.path, new.model_copy(update={"id": new.id or uuid.uuid4().hex}))


def _set_aside(run: Run) -> Path:
    here = run.path.resolve()
    names = (here.with_name(f"{here.name}-old{number}") for number in count(1))
    aside = next(name for name in names if not name.exists())
    with saving(aside):
        aside.mkdir()
        for path in [path for pattern in _OWN_FILES for path in here.glob(pattern)]:
            path.rename(aside / path.name)
    return aside
