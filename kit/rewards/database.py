"""Run untrusted queries on a SQLite database that they can't change, within limits."""

from __future__ import annotations

import functools
import random
import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

MOST_ROWS = 100_000
_MOST_BYTES = {sqlite3.SQLITE_LIMIT_LENGTH: 100_000, sqlite3.SQLITE_LIMIT_SQL_LENGTH: 20_000}
_MOST_PAGES = 4096  # 16 MiB, for a database that is built from text
_MADE_UP_ROWS = 100
_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_TOKEN = re.compile(r"""'((?:[^']|'')*)'|["`]([^"`]*)["`]|(-?\d+(?:\.\d+)?)\b|(\w+)""")


@dataclass(frozen=True)
class Result:
    rows: list[tuple[object, ...]]
    reads_a_table: bool


@contextmanager
def opened(source: Path | str, reference: str, seconds: float) -> Iterator[sqlite3.Connection]:
    """Open a file, or the database that SQL text builds. `reference` guides any made-up rows."""
    address = f"{source.resolve().as_uri()}?mode=ro" if isinstance(source, Path) else ":memory:"
    with closing(sqlite3.connect(address, uri=True, cached_statements=0)) as database:
        if isinstance(source, str):
            database.deserialize(_built(source, reference, seconds))
        database.text_factory = bytes  # real databases hold text that isn't UTF-8
        database.execute("SELECT 1 FROM sqlite_master")  # reads the schema before the limits apply
        for limit, size in _MOST_BYTES.items():
            database.setlimit(limit, size)
        yield database


def run(database: sqlite3.Connection, query: str, seconds: float, most_rows: int) -> Result:
    """Return a query's first rows. Raise sqlite3.Error unless it is one statement that reads."""
    actions: set[int] = set()

    def authorize(action: int, *details: str | None) -> int:
        actions.add(action)
        return sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY

    database.set_authorizer(authorize)
    _stop_after(database, seconds)
    cursor = database.execute(query)
    if cursor.description is None:
        raise sqlite3.ProgrammingError("it is not a query")
    return Result(cursor.fetchmany(most_rows), sqlite3.SQLITE_READ in actions)


def _stop_after(database: sqlite3.Connection, seconds: float) -> None:
    # Processor time, so that a busy machine gives the same scores as an idle one.
    deadline = time.thread_time() + seconds
    database.set_progress_handler(lambda: time.thread_time() > deadline, 200)


@functools.lru_cache(maxsize=16)
def _built(script: str, reference: str, seconds: float) -> bytes:
    """Run CREATE and INSERT statements in memory, and return the database's bytes."""
    # ATTACH and VACUUM INTO could write files. A dump begins with a PRAGMA, so those are skipped.
    rules = {
        sqlite3.SQLITE_ATTACH: sqlite3.SQLITE_DENY,
        sqlite3.SQLITE_PRAGMA: sqlite3.SQLITE_IGNORE,
    }
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.execute(f"PRAGMA max_page_count = {_MOST_PAGES}")
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MOST_BYTES[sqlite3.SQLITE_LIMIT_LENGTH])
        database.set_authorizer(lambda action, *details: rules.get(action, sqlite3.SQLITE_OK))
        _stop_after(database, seconds)
        database.executescript(script)
        names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        tables = ['"' + name.replace('"', '""') + '"' for (name,) in names]
        if not tables:
            raise sqlite3.OperationalError("its text creates no table")
        if not any(database.execute(f"SELECT 1 FROM {table}").fetchone() for table in tables):
            _make_up_rows(database, tables, reference)
        database.set_authorizer(None)
        return database.serialize()


def _make_up_rows(database: sqlite3.Connection, tables: list[str], reference: str) -> None:
    """Fill empty tables, on which all queries would agree, with rows that tell queries apart."""
    columns = {
        table: [c[0].casefold() for c in database.execute(f"SELECT * FROM {table}").description]
        for table in tables
    }
    named = _values_by_column(reference, {name for names in columns.values() for name in names})
    rng = random.Random(0)

    def value(column: str) -> object:
        # Small whole numbers repeat, so that joins find partners and groups have members.
        aimed = named[column] and rng.random() < 0.6
        return rng.choice(named[column]) if aimed else rng.randint(1, 30)

    for table, names in columns.items():
        insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})"
        for _ in range(_MADE_UP_ROWS + rng.randrange(20)):
            with suppress(sqlite3.IntegrityError):  # a repeated key, or a failed CHECK
                database.execute(insert, [*map(value, names)])


def _values_by_column(query: str, columns: set[str]) -> dict[str, list[object]]:
    """Return the constants that follow each column's name in a query, and a number's neighbours."""
    values: dict[str, list[object]] = defaultdict(list)
    column = ""
    for text, quoted, number, word in _TOKEN.findall(query):
        if (name := (word or quoted).casefold()) in columns:
            column = name
        elif number:
            middle = int(number) if re.fullmatch(r"-?\d{1,18}", number) else float(number)
            values[column] += [middle - 1, middle, middle + 1]
        elif not word:  # SQLite reads "text" as a string where it names no column
            values[column].append(text.replace("''", "'") or quoted)
    return values
