"""A run is a folder."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from kit.config import FREE_TO_CHANGE, Config, configure
from kit.runs import checkpoints, record
from kit.runs.drive import on_drive
from kit.runs.files import read_json, read_rows, write_json
from kit.runs.record import FORMAT, RunRecord
from kit.types import KitError


class Run:
    """A run folder and its settings. Making one writes nothing.

    With no settings, an existing run keeps its own. When settings, rewards, task or model differ
    from those a run began with, `on_change` says what to do: "ask" stops and names them,
    "continue" goes on with the new ones, and "restart" sets the old folder aside.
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
        saved = record.read(self.path)
        self.config: Config = configure(saved.config if saved else None, **settings)
        self._lock = FileLock(self.path / ".lock", timeout=0)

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

    def evaluations(self) -> dict[str, Any]:
        return dict(read_json(self.path / "eval.json") or {})

    def episodes(self, name: str) -> list[dict[str, Any]]:
        """The first held-out episodes of a policy, turn by turn."""
        return list(read_json(self.path / "episodes" / f"{name}.json") or [])


def existing(run: Run | str | os.PathLike[str]) -> Run:
    """Open a run that has started."""
    run = run if isinstance(run, Run) else Run(run)
    if not run.started:
        raise KitError(f"{run.path} holds no run: it has no run.json. Check the path, or train.")
    return run


@contextmanager
def locked(run: Run) -> Iterator[None]:
    """Be the run's only writer. The system frees the lock when its process dies."""
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        run._lock.acquire()
    except Timeout:
        raise KitError(
            f"Another process is writing {run.path}. Stop it, or use another folder."
        ) from None
    except OSError as error:
        raise KitError(f"Can't write {run.path}: {error.strerror}. Use another folder.") from error
    try:
        yield
    finally:
        run._lock.release()


def update(run: Run, **entries: Any) -> None:
    write_json(run.path / "run.json", {**run.info, **entries})


def register(run: Run, **entries: Any) -> None:
    """Record what a stage is about to use, unless that would mix two experiments unasked."""
    saved = run.info
    entries = {"format": FORMAT, "config": asdict(run.config), **entries}
    changed = _changes(run, saved, entries)
    if changed and run.on_change == "ask":
        raise KitError(
            f"{run.path} was started differently:\n"
            + "".join(f"  - {change}\n" for change in changed)
            + 'Set on_change to "restart" to start anew, which sets the old run aside, or to '
            '"continue" to take further steps with these changes. It is an argument of kit.Run, '
            "the flag --on-change, and in a notebook the field ON_CHANGE; then choose Run all."
        )
    done = max(map(checkpoints.step_of, checkpoints.completed(run.path)), default=0)
    if changed and run.on_change == "continue" and 0 < run.config.steps <= done:
        print(
            f"The run has taken its {done} steps, so it stays as it was trained, without these "
            f'changes: {"; ".join(changed)}. Raise `steps`, or set on_change to "restart".'
        )
        return
    if changed and run.on_change == "restart":
        print(f"Starting anew. The earlier run is now in {_set_aside(run)}.")
        entries["replaces"] = [*saved.get("replaces", []), saved.get("id")]
        saved = {}
    elif changed:
        print(f"Continuing with changes: {'; '.join(changed)}.")
        note = {"step": done, "changes": changed}
        entries["changes"] = [*saved.get("changes", []), note]
    entries["id"] = saved.get("id") or uuid.uuid4().hex
    if {**saved, **entries} != saved:
        write_json(run.path / "run.json", {**saved, **entries})


def _changes(run: Run, saved: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Name the differences that bear on work already done."""
    if not saved:
        return []
    changes = []
    for part in ("model", "task"):
        old = saved.get(part, new.get(part, {}))
        changes += [
            "the task's data or code was edited"
            if key == "fingerprint"
            else f"{part} {key} was {old.get(key)!r} and is now {value!r}"
            for key, value in new.get(part, {}).items()
            if key != "source" and old.get(key) != value
        ]
    if any(change.startswith("model") for change in changes) and run.on_change == "continue":
        raise KitError(
            f"{run.path} can't continue on another model: {'; '.join(changes)}. "
            'Choose another folder, or pass on_change="restart".'
        )
    warmed = any(run.path.glob(f"checkpoints/sft*/{checkpoints.MARKER}"))
    trained = bool(checkpoints.completed(run.path))
    for key, value in new["config"].items():
        of_warm_start = key.startswith("warm_start") or key in ("demonstrations", "seed", "levels")
        old_value = saved["config"].get(key, value)
        used = trained or (warmed and of_warm_start)
        if used and key not in FREE_TO_CHANGE and old_value != value:
            changes.append(f"{key} was {old_value!r} and is now {value!r}")
    if trained and "rewards" in saved and "rewards" in new:
        changes += _reward_changes(saved["rewards"], new["rewards"])
    if trained and "teachers" in new:
        changes += _teacher_changes(saved.get("teachers", []), new["teachers"])
    return changes


def _reward_changes(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> list[str]:
    old, new = ({reward["name"]: reward for reward in side} for side in (before, after))
    changes = [f"reward `{name}` was removed" for name in old if name not in new]
    for name, reward in new.items():
        if name not in old:
            changes.append(f"reward `{name}` was added")
        elif (weight := old[name]["weight"]) != reward["weight"]:
            changes.append(f"reward `{name}` had weight {weight} and now has {reward['weight']}")
        elif old[name]["fingerprint"] != reward["fingerprint"]:
            changes.append(f"reward `{name}` was edited")
    return changes


def _teacher_changes(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> list[str]:
    changes = []
    for old, new in zip_longest(before, after):
        if not old or not new:
            changes.append(f"teacher {(old or new)['source']} was {'removed' if old else 'added'}")
            continue
        if old["fingerprint"] != new["fingerprint"]:
            changes.append(f"teacher {new['source']} has other weights than before")
        changes += [
            f"teacher {new['source']} had {key} {old[key]!r} and now has {new[key]!r}"
            for key in ("mode", "weight", "fade", "floor", "task")
            if old[key] != new[key]
        ]
    return changes


def _set_aside(run: Run) -> Path:
    here = run.path.resolve()
    names = (here.with_name(f"{here.name}-old{number}") for number in range(1, 10_000))
    aside = next(name for name in names if not name.exists())
    aside.mkdir()
    own = (
        "checkpoints",
        "adapter",
        "episodes",
        "space",
        "model",
        "merged",
        "metrics.jsonl",
        "samples.jsonl",
    )
    for name in (*own, *(path.name for path in here.glob("eval*.json")), "Blog.md", "run.json"):
        if (here / name).exists():
            (here / name).rename(aside / name)
    return aside
