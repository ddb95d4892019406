"""Read JSON and JSON Lines files, keeping numbers as they were typed."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from kit.tasks.data import values
from kit.tasks.data.values import SpelledFloat, check_rows
from kit.types import KitError

_FENCE = re.compile(r"^[ \t]*(?:```|~~~).*", re.MULTILINE)
_ROW = re.compile(r'^[ \t]*(\{|\[\s*[{"])', re.MULTILINE)
_VISIBLE = re.compile(r"\S")
_COMMA = re.compile(r"\s*,\s*")
_DECODER = json.JSONDecoder(parse_float=SpelledFloat.of)


def read_json_file(path: Path) -> Any:
    """Return a file's one JSON value, or a list of its values if it has several."""
    with path.open("rb") as file:
        rows = 0
        for line in file:
            rows += line.startswith(b"{")
            check_rows(rows, path.name)
    text = unfenced(path.read_text(encoding="utf-8-sig"))
    found, at = [], 0
    try:
        _check_array(text, path.name)
        while start := _VISIBLE.search(text, at):
            value, at = _DECODER.raw_decode(text, start.start())
            found.append(value)
            check_rows(len(found), path.name)
    except json.JSONDecodeError as error:
        raise KitError(
            f"{path.name}, line {error.lineno}, column {error.colno}, is not JSON: {error.msg}. "
            "JSON needs double quotes, and allows no comments and no comma after a last item."
        ) from None
    except RecursionError:
        raise KitError(f"{path.name} nests too deeply. Give each row a flat object.") from None
    except ValueError:
        raise KitError(f"{path.name} holds a number too long to read. Put it in quotes.") from None
    return found[0] if len(found) == 1 else found


def unfenced(text: str) -> str:
    """Keep what is inside Markdown fences, as copied from a chat. Line numbers stay the same."""
    pieces = _FENCE.split(text)
    if len(pieces) > 1:
        for outside in range(0, len(pieces), 2):
            if not _ROW.search(pieces[outside]):  # Prose is dropped, but never a row.
                pieces[outside] = "\n" * pieces[outside].count("\n")
    return "".join(pieces)


def _check_array(text: str, name: str) -> None:
    """Count the items of the first array one at a time, so that too many are never in memory."""
    if text.count(",") < values.MAX_ROWS:
        return
    before, count = re.search(r"\[\s*", text), 0
    with suppress(json.JSONDecodeError):  # The reader reports this, with its line.
        while before:
            count += 1
            check_rows(count, name)
            before = _COMMA.match(text, _DECODER.raw_decode(text, before.end())[1])
