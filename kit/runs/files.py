"""Writes that survive a kill, a full disk and a drive whose renames aren't atomic."""

from __future__ import annotations

import errno
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kit.runs import drive
from kit.types import KitError

_UNWRITABLE = {
    errno.EACCES,
    errno.EEXIST,
    errno.EISDIR,
    errno.ENAMETOOLONG,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
}


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """Explain a full disk, or a place that can't be written."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise KitError(
                f"The disk is full, so {path} wasn't saved. What was saved before is safe. "
                "Free some space and run again to resume."
                + " Emptying Drive's bin may help."
                * drive.holds(path)
            ) from error
        if error.errno in _UNWRITABLE:
            raise KitError(f"Can't write {path}: {error.strerror}. Use another folder.") from error
        raise


def write_bytes(path: Path, data: bytes, mode: str = "wb") -> None:
    with saving(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


def delete(path: Path) -> None:
    """Delete a file. Drive moves it to a bin that counts against the quota, so empty it first."""
    with saving(path), suppress(FileNotFoundError):
        if drive.holds(path):
            os.truncate(path, 0)
        path.unlink()


def spare_of(path: Path) -> Path:
    """Return the hidden place where a successor waits while `path` itself is rewritten."""
    return path.with_name(f".{path.name}.new")


def write_json(path: Path, value: Any) -> None:
    """Write a spare copy first, so that one whole copy exists at every moment without a rename."""
    data = json.dumps(_plain(value), indent=1, default=str).encode()
    if _parsed(path) is None and _parsed(spare_of(path)) is not None:
        write_bytes(path, spare_of(path).read_bytes())
    write_bytes(spare_of(path), data)
    write_bytes(path, data)
    delete(spare_of(path))


def _parsed(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, RecursionError, ValueError):
        return None


def read_json(path: Path) -> Any:
    """Return a file's value, or None if it was never written."""
    # The file is read twice because a writer may finish, and drop its spare, in between.
    for copy in (path, spare_of(path), path):
        if (value := _parsed(copy)) is not None:
            return value
    if path.exists():
        raise KitError(f"{path} is damaged: it isn't JSON. Restore it, or use another run folder.")
    return None


def append_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    lines = (json.dumps(_plain(row), default=str) + "\n" for row in rows)
    write_bytes(path, "".join(lines).encode(), mode="ab")


def _rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each row with its length. A last line that a kill cut off is no row."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            yield json.loads(line), len(line) + 1
        except ValueError as error:
            raise KitError(f"Line {number} of {path} isn't JSON. Delete that line.") from error


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [row for row, _ in _rows(path)]


def rewind_rows(path: Path, stage: str, step: int) -> None:
    """Cut a log back to a step of a stage, since later steps are about to be taken again."""
    size = 0
    for row, length in _rows(path):
        if row.get("stage", "grpo") == stage and row["step"] > step:
            break
        size += length
    if path.exists() and size < path.stat().st_size:
        with saving(path):
            os.truncate(path, size)


def extend_last_row(path: Path, more: Mapping[str, Any]) -> None:
    """Add keys to a log's last row. It is written over in place, so a kill can't lose it."""
    *earlier, (row, _) = _rows(path)
    with saving(path), path.open("r+b") as file:
        file.seek(sum(length for _, length in earlier))
        file.write(json.dumps(_plain(row | dict(more)), default=str).encode() + b"\n")


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are saved as text."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
