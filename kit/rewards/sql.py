"""Execution accuracy for text-to-SQL: 1 if a query gives the same result as the reference."""

from __future__ import annotations

import hashlib
import os
import re
import sqlite3
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kit.rewards.answers import checks_answer, references
from kit.rewards.calling import column_of
from kit.rewards.database import MOST_ROWS, Result, databases, opened, run
from kit.rewards.extract import code_blocks
from kit.rewards.formats import made_by
from kit.rewards.sql_ties import Row, bare, differs_only_in_ties, is_ordered
from kit.types import KitError

_FAILURES = (sqlite3.Error, ValueError)  # a ValueError is for text that can't be encoded


def sql_result(
    file: str | os.PathLike[str] | None = None, *, column: str = "schema", seconds: float = 2.0
) -> Callable[..., float | None]:
    """Pay 1 for a query whose result is that of the row's `answer`, on a read-only database.

    The database is the SQLite `file`. Without one, each row's `column` holds the CREATE TABLE
    and INSERT statements of its own. A query may take `seconds` of processor time.
    """
    if not isinstance(seconds, int | float) or not 0 < seconds <= 3600:
        raise KitError(f"sql_result needs `seconds` above 0 and up to 3600, not {seconds!r}.")
    path = None if file is None else Path(file).expanduser().absolute()

    @checks_answer
    def sql_result(completion: str, answer: object, **row: Any) -> float | None:
        source = path or str(column_of(row, column, "sql_result", "a database file") or "")
        query = _query_in(completion)
        marks = [_mark(source, query, _query_in(one), seconds) for one in references(answer)]
        return max((mark for mark in marks if mark is not None), default=None)

    if path is None:
        return made_by(sql_result, column=column, seconds=seconds)
    vars(sql_result)["digests"] = {"the database": _hash_of(path)}
    return made_by(sql_result, path.name, seconds=seconds)  # its folders are private


def _hash_of(path: Path) -> str:
    """Check that a file is a database, and hash it so that a resumed run notices an edit."""
    try:
        with path.open("rb") as file, opened(path):
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, sqlite3.Error) as error:
        raise KitError(
            f"sql_result can't open {path} as a SQLite database: {error}. If each row holds its "
            'own CREATE TABLE statements, pass column="NAME" instead.'
        ) from None


def _query_in(reply: str) -> str:
    """Return the last block that is a query, since others may show a table or the output."""
    blocks = code_blocks(reply)
    queries = [b for b in blocks if re.match(r"(?i)\s*(select|with)\b", bare(b))]
    return (queries or blocks)[-1]


def _mark(source: Path | str, query: str, reference: str, seconds: float) -> float | None:
    try:
        return float(_is_right(databases(source, reference, seconds), query, reference, seconds))
    except _FAILURES as error:
        reason = "it ran out of time" if str(error) == "interrupted" else error
        warnings.warn(
            f"sql_result gives None where the reference query or its database fails: {reason}.",
            RuntimeWarning,
            stacklevel=1,
        )
        return None


def _is_right(sources: Sequence[Path | bytes], query: str, reference: str, seconds: float) -> bool:
    """Compare the queries on each database where the reference finds something."""
    tested = False
    for source in sources:
        with opened(source) as database:
            expected = run(database, reference, seconds, MOST_ROWS + 1)
            if len(expected.rows) > MOST_ROWS:
                raise sqlite3.DataError(f"it gives over {MOST_ROWS:,} rows")
            if any(value for row in expected.rows for value in row):
                if not _matches(database, query, reference, expected, seconds):
                    return False
                tested = True
    return tested or _same_program(sources[0], query, reference, seconds)


def _same_program(source: Path | bytes, query: str, reference: str, seconds: float) -> bool:
    """Any query that finds nothing matches a reference that does, so only the same one is paid."""
    with suppress(*_FAILURES), opened(source) as database:
        one, other = (run(database, f"EXPLAIN {q}", seconds, MOST_ROWS) for q in (query, reference))
        return one == other
    return False


def _matches(
    database: sqlite3.Connection, query: str, reference: str, expected: Result, seconds: float
) -> bool:
    def rows_of(other: str) -> list[Row]:
        return _rounded(run(database, other, seconds, MOST_ROWS))

    with suppress(*_FAILURES):
        result = run(database, query, seconds, len(expected.rows) + 1)
        given, wanted = _rounded(result), _rounded(expected)
        is_guess = expected.reads_a_table and not result.reads_a_table  # as `SELECT 3` is
        if is_guess or len(given) != len(wanted):
            return False
        if not is_ordered(reference):
            return Counter(given) == Counter(wanted)
        return given == wanted or differs_only_in_ties(given, reference, rows_of)
    return False


def _rounded(result: Result) -> list[Row]:
    """Round fractions, whose last digits depend on the order in which they were added."""
    return [
        tuple(float(f"{x:.12g}") if isinstance(x, float) else x for x in row) for row in result.rows
    ]
