"""Showing results, which hold a model's words, in a terminal."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from kit.evaluation.intervals import Interval

Table = Sequence[Sequence[str]]  # a header, and then rows

# A terminal would obey control characters, and half an emoji (a lone surrogate) can't be printed.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("?", text.replace("\r\n", "\n"))


def with_interval(figures: Interval) -> str:
    ends = "" if figures["low"] is None else f" [{figures['low']:+.3f}, {figures['high']:+.3f}]"
    return f"{figures['mean']:+.3f}{ends}"


def paid(scores: Mapping[str, float | None] | None) -> str:
    """Say what each reward gave a reply, before its weight."""
    each = (
        f"{name} {'none' if x is None else f'{float(x):z.3g}'}"
        for name, x in (scores or {}).items()
    )
    return f"Rewards: {', '.join(each)}" if scores else ""


def aligned(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
