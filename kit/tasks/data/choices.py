"""The options of a multiple choice, as datasets hold them: a list, or lists of texts and labels."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

from kit.tasks.data.columns import named
from kit.tasks.data.values import Record, cell_text, python_value

_NAMES = ("choices", "options")


def choices_in(cell: Any) -> dict[str, str]:
    """Return each option's text by its label, or nothing if the cell holds something else."""
    cell = python_value(cell)
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        labels, cell = cell.get("label") or string.ascii_uppercase, cell["text"]
    elif isinstance(cell, dict) and all(len(label) == 1 for label in cell):
        labels, cell = list(cell), list(cell.values())
    else:
        labels = string.ascii_uppercase
    if not isinstance(cell, list) or len(cell) > len(labels):
        return {}
    if any(isinstance(option, list | dict) for option in cell):
        return {}
    return {str(k): cell_text(x) for k, x in zip(labels, cell, strict=False) if x is not None}


def choices_column(rows: Sequence[Record], columns: Sequence[str]) -> str:
    return next((name for name in named(columns, _NAMES) if choices_in(rows[0].get(name))), "")


def listed(choices: dict[str, str]) -> str:
    """Give each option a line, and its label unless it begins with that already."""
    return "\n".join(
        text if text.lstrip("(").startswith((f"{label})", f"{label}. ")) else f"{label}) {text}"
        for label, text in choices.items()
    )


def counted_from(rows: Sequence[Record], choices: str, answer: str) -> int | None:
    """Return the number of the first option, if the answers are numbers of options."""
    pairs = [(cell_text(row.get(answer)), choices_in(row.get(choices))) for row in rows]
    pairs = [(said, options) for said, options in pairs if said]
    if not pairs or not all(said.isdecimal() for said, _ in pairs):
        return None
    if all(said in options or said in options.values() for said, options in pairs):
        return None
    fits = (n for n in (0, 1) if all(0 <= int(said) - n < len(options) for said, options in pairs))
    return next(fits, None)
