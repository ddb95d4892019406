"""A table of rows and their replies, which is written as they come and can be resumed.

A hidden note beside it holds its hash. So the kit replaces only a file that it wrote, and that
nobody has edited since.
"""

from __future__ import annotations

import csv
import hashlib
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from kit.runs.files import read_json, spare_of, write_bytes, write_json
from kit.tasks.data.columns import named
from kit.tasks.data.new_rows import columns_of
from kit.tasks.data.values import Record, cell_text
from kit.types import KitError

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?%?")


class RepliesFile:
    """Making one refuses, before any work is done, a file that can't or mustn't be written."""

    def __init__(self, out: Path, inputs: Sequence[Path]) -> None:
        if out.suffix.lower() not in _SEPARATORS:
            raise KitError(f"Can't write {out.name}. Give --out a name that ends in .csv or .tsv.")
        if not out.parent.is_dir():
            raise KitError(f"There is no folder {out.parent}. Make it, or give another --out.")
        if out.is_dir():
            raise KitError(f"{out} is a folder. Give --out the name of a file.")
        if out.exists() and any(path.is_file() and out.samefile(path) for path in inputs):
            raise KitError(f"{out} holds your own rows, and is never written. Give another --out.")
        self.out, self._note = out, out.with_name(f".{out.name}.written")
        self._hash = hashlib.sha256(content := out.read_bytes() if out.exists() else b"")
        # The job that wrote each of the file's last two states, and how many rows it had answered.
        self._states: dict[str, Any] = read_json(self._note) or {}
        if content and self._hash.hexdigest() not in self._states:
            raise KitError(
                f"{out} exists, and isn't a file of replies as the kit left it. Give another "
                "--out, or delete it."
            )
        write_bytes(spare_of(out), b"")
        spare_of(out).unlink()

    def begin(self, rows: Sequence[Record], job: str) -> int:
        """Return how many rows an unfinished run of the same `job` has answered already."""
        self._rows, self._columns, self._job = rows, columns_of(rows), job
        names = ("reply", *(f"reply_{number}" for number in range(2, len(self._columns) + 2)))
        self.column = next(name for name in names if not named(self._columns, [name]))
        earlier, done = self._states.get(self._hash.hexdigest(), ("", 0))
        self._done = int(done) if earlier == job and done < len(rows) else 0
        return self._done

    def add(self, replies: Sequence[str]) -> None:
        """Write the next rows, with their replies in a new last column."""
        rows, before = self._rows[self._done :], self._hash.hexdigest()
        lines = [[*map(r.get, self._columns), x] for r, x in zip(rows, replies, strict=False)]
        is_first = not self._done
        data = self._encoded([[*self._columns, self.column], *lines] if is_first else lines)
        self._hash = hashlib.sha256() if is_first else self._hash
        self._hash.update(data)
        self._done += len(replies)
        self._states = {key: state for key, state in self._states.items() if key == before}
        self._states[self._hash.hexdigest()] = (self._job, self._done)
        write_json(self._note, self._states)
        write_bytes(self.out, data, "wb" if is_first else "ab")

    def _encoded(self, lines: Iterable[Sequence[Any]]) -> bytes:
        text = io.StringIO()
        writer = csv.writer(text, delimiter=_SEPARATORS[self.out.suffix.lower()])
        writer.writerows(map(_as_text, line) for line in lines)
        return text.getvalue().encode(errors="replace")


def _as_text(value: Any) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = cell_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
