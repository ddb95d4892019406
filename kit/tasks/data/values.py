"""The values that a record may hold, and the limits on how much data is read."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from kit.types import KitError

MAX_BYTES = 512 * 2**20
MAX_ROWS = 2_000_000
MAX_DEPTH = 100

Record = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")


class SpelledFloat(float):
    """A JSON number that remembers its spelling, so that the answer 1.10 stays 1.10."""

    text: str

    @classmethod
    def of(cls, text: str) -> SpelledFloat:
        number = cls(text)
        number.text = text
        return number


class Embedded(str):
    """A cell that holds a picture or another file itself, as its `source`, which isn't read yet."""

    source: Any

    @classmethod
    def of(cls, source: Any) -> Embedded:
        cell = cls("(a file)")
        # An image that has only been opened would stay in memory once it had been decoded.
        is_unread = getattr(source, "filename", "") and getattr(source, "tile", None)
        cell.source = Path(source.filename) if is_unread and not source.tell() else source
        return cell


def from_arrow(table: Any) -> list[Record]:
    """Return an Arrow table's rows. The files in it stay where they are, as on a disk."""

    def cell(scalar: Any) -> Any:
        if not scalar.is_valid or "bytes: " not in str(scalar.type):
            return scalar.as_py()
        if not hasattr(scalar, "items"):
            return [*map(cell, scalar)]
        if set(scalar) != {"bytes", "path"}:
            return {name: cell(value) for name, value in scalar.items()}
        file = scalar["bytes"]
        return Embedded.of(file.as_buffer()) if file.is_valid else scalar["path"].as_py()

    with_files = [field.name for field in table.schema if "bytes: " in str(field.type)]
    columns = {
        name: [*map(cell, table[name])] if name in with_files else table[name].to_pylist()
        for name in table.column_names
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def check_rows(count: int, name: str) -> None:
    if count > MAX_ROWS:
        raise KitError(f"{name} has more rows than the limit of {MAX_ROWS:,}. Load a part of it.")


def check_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise KitError(
            f"{name} is {size >> 20:,} MiB; the limit is {MAX_BYTES >> 20} MiB. Load a part of it."
        )


def json_value(value: Any, where: str, depth: int = 0) -> Any:
    """Return a value as plain JSON data, or refuse one that no tokenizer or log could take."""
    if type(value) is str and not value.isascii() and (half := _SURROGATE.search(value)):
        raise KitError(
            f"{where} holds {half[0]!a}, which is half of a character (a lone surrogate). "
            "This happens when text is cut in the middle of an emoji. Delete it."
        )
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or type(value) in (str, int, bool, float, SpelledFloat, Embedded):
        return value
    if isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes):
        value = value["bytes"]
    if isinstance(value, Image.Image | bytes):
        return Embedded.of(value)
    if depth > MAX_DEPTH:
        raise KitError(f"{where} nests too deeply. Keep to {MAX_DEPTH} levels of lists or objects.")
    if isinstance(value, Mapping):
        return {
            json_value(str(key), where): json_value(item, where, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [json_value(item, where, depth + 1) for item in value]
    return json_value(value.tolist() if hasattr(value, "tolist") else str(value), where, depth + 1)


def cell_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return value.text if isinstance(value, SpelledFloat) else json.dumps(value, ensure_ascii=False)


def python_value(cell: Any) -> Any:
    """Read a list or a dict that pandas saved as text. Any other cell is returned as it is."""
    if not (isinstance(cell, str) and cell.startswith(("[", "{"))):
        return cell
    # NumPy puts a line break, and no comma, between the items of an array.
    text = re.sub(r"(?<=[}'\"])\n (?=[{'\"])", ", ", cell)
    if re.match(r"""\[(?:'[^']*'|"[^"]*") ['"]""", text):  # or a space, which Python would skip
        text = re.sub(r"""('[^']*'|"[^"]*") """, r"\1, ", text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return json_value(ast.literal_eval(text), "A cell")
    return cell


def unpadded(value: Any) -> Any:
    """Drop the nulls with which Parquet and `datasets` give every row the fields of all rows."""
    if isinstance(value, dict):
        return {key: unpadded(item) for key, item in value.items() if item is not None}
    return list(map(unpadded, value)) if isinstance(value, list) else value
