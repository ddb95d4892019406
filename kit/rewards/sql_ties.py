"""Which orders of a query's rows are right, when some rows tie in its ORDER BY."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

Row = tuple[object, ...]

_QUOTED_OR_COMMENT = re.compile(r"""(?s)'[^']*'|"[^"]*"|`[^`]*`|\[[^]]*]|--[^\n]*|/\*.*?\*/""")
_ENDING = re.compile(r"(?i)(?:\blimit\s+(?:(\d+)\s*,\s*\d+|\d+(?:\s+offset\s+(\d+))?))?[\s;]*$")


def bare(query: str) -> str:
    """Blank out a query's comments, and mask its quoted text. Each character keeps its place."""
    return _QUOTED_OR_COMMENT.sub(lambda m: (" " if m[0][0] in "-/" else "?") * len(m[0]), query)


def _outermost(query: str) -> str:
    text, found = bare(query), 1
    while found:
        text, found = re.subn(r"\([^()]*\)", lambda match: "?" * len(match[0]), text)
    return text


def is_ordered(query: str) -> bool:
    """Say whether a query orders its result. An ORDER BY in a subquery or a window doesn't."""
    return bool(re.search(r"(?i)\border\s+by\b", _outermost(query)))


def differs_only_in_ties(
    given: Sequence[Row], reference: str, rows_of: Callable[[str], Sequence[Row]]
) -> bool:
    """Say whether an ordered `reference` could have given these rows, had its ties fallen so.

    They must be as many as its own. A LIMIT may cut through a tie, so any of those rows will do.
    """
    ending = _ENDING.search(_outermost(reference))
    assert ending
    offset, columns = int(ending[1] or ending[2] or 0), range(1, len(given[0]) + 1)
    up, down = (
        rows_of(f"{reference[: ending.start()]}\n, {', '.join(f'{n} {way}' for n in columns)}")
        for way in ("ASC", "DESC")
    )
    for start, stop in _ties(up, down):
        part = given[max(start - offset, 0) : max(stop - offset, 0)]
        if Counter(part) - Counter(up[start:stop]):
            return False
        if stop - offset >= len(given):
            return True
    return False


def _ties(up: Sequence[Row], down: Sequence[Row]) -> Iterator[tuple[int, int]]:
    """Find where each tie starts and stops, from the rows with their ties sorted both ways."""
    start, apart = 0, Counter[Row]()
    for stop, (one, other) in enumerate(zip(up, down, strict=False), 1):
        for row, step in ((one, 1), (other, -1)):
            apart[row] += step
            if not apart[row]:
                del apart[row]
        if not apart:
            yield start, stop
            start = stop
