"""Checkpoint folders. One counts only once its marker, written last, matches its files."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kit.runs.files import delete, spare_of, write_bytes
from kit.types import KitError

MARKER = "complete.json"
WEIGHTS = "adapter_model.safetensors"
OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"
_CONFIG = "adapter_config.json"
_PREFIXES = {"grpo": "step-", "sft": "sft-step-"}


def folder_of(run: Path, step: int, stage: str = "grpo") -> Path:
    return run / "checkpoints" / f"{_PREFIXES[stage]}{step:06d}"


def step_of(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write a folder, so that it or its spare holds a whole copy at every moment.

    Nothing is renamed, because a rename on Drive isn't atomic.
    """
    if listing(folder) is not None:
        _write_in_place(spare_of(folder), files)
    _write_in_place(folder, files)
    _delete(spare_of(folder), [MARKER, *files])


def _write_in_place(folder: Path, files: Mapping[str, bytes]) -> None:
    # The marker goes first. Files that it doesn't list are the user's, and stay.
    ours = [MARKER, *(listing(folder) or ()), *files]
    _delete(folder, ours)
    sizes = {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in files.items()
    }
    try:
        for name, data in {**files, MARKER: json.dumps({"files": sizes}).encode()}.items():
            write_bytes(folder / name, data)
    except KitError:
        _delete(folder, ours)  # give the space back
        raise


def _delete(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        delete(folder / name)
    with suppress(OSError):
        folder.rmdir()


def read(folder: Path) -> dict[str, bytes]:
    names = listing(folder) or {}
    return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def recover(run: Path) -> None:
    """Finish any replacement that a kill or a full disk cut short."""
    for spare in [*run.glob(".adapter.new"), *run.glob("checkpoints/.*.new")]:
        if damage(spare) is None:
            _write_in_place(spare.with_name(spare.stem.removeprefix(".")), read(spare))
        _delete(spare, [MARKER, *os.listdir(spare)])  # it is hidden, so all of it is the kit's


def remove(folder: Path) -> None:
    """Delete what the kit wrote in a folder, and the folder unless the user keeps a file in it."""
    _delete(folder, [MARKER, *(listing(folder) or ()), WEIGHTS, OPTIMIZER, STATE, _CONFIG])


def listing(folder: Path) -> dict[str, Any] | None:
    """Return the sizes and hashes in a folder's marker, or None if it was never completed."""
    try:
        files = dict(json.loads((folder / MARKER).read_bytes())["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    # A marker from someone else could name any path.
    return files if all(Path(name).name == name not in ("", "..") for name in files) else None


def damage(folder: Path) -> str | None:
    """Say what is wrong with a checkpoint. Older ones have no optimizer, which is no damage."""
    files = listing(folder)
    if files is None:
        return "it was never completed"
    for name, expected in files.items():
        path = folder / name
        data = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(data).hexdigest() != expected["sha256"] and (data or name != OPTIMIZER):
            return f"{name} is {'damaged' if path.exists() else 'missing'}"
    return None


def completed(run: Path, stage: str = "grpo") -> list[Path]:
    """Return a stage's checkpoints that have a marker, oldest first."""
    folders = sorted((run / "checkpoints").glob(_PREFIXES[stage] + "[0-9]" * 6))
    return [folder for folder in folders if listing(folder) is not None]


def state_of(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / STATE).read_bytes()))


def prune(run: Path, keep: int, best_step: int | None, stage: str = "grpo") -> None:
    """Keep the best and the last few, and the newest one's optimizer alone."""
    folders = completed(run, stage)
    for folder in (run / "checkpoints").glob(_PREFIXES[stage] + "[0-9]" * 6):
        if folder not in folders:
            remove(folder)  # left half-written by a kill
    for folder in folders[:-1]:
        if folder in folders[-keep:] or step_of(folder) == best_step:
            delete(folder / OPTIMIZER)
        else:
            remove(folder)
