"""Run untrusted queries on a SQLite database that they can't change, within limits."""

from __future__ import annotations

import functools
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from kit.rewards.made_up_rows import FILLINGS, fill

MOST_ROWS = 100_000
_MOST_BYTES = {sqlite3.SQLITE_LIMIT_LENGTH: 100_000, sqlite3.SQLITE_LIMIT_SQL_LENGTH: 20_000}
_MOST_PAGES = 4096  # 16 MiB, for a database that is built from text
_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_TABLE_FUNCTIONS = ("json_each", "json_tree")


@dataclass(frozen=True)
class Result:
    rows: list[tuple[object, ...]]
    reads_a_table: bool


def databases(source: Path | str, reference: str, seconds: float) -> Sequence[Path | bytes]:
    """Return a file, or what SQL text builds: one database, or several if it inserts no rows."""
    return [source] if isinstance(source, Path) else _built(source, reference, seconds)


@contextmanager
def opened(source: Path | bytes) -> Iterator[sqlite3.Connection]:
    address = f"{source.resolve().as_uri()}?mode=ro" if isinstance(source, Path) else ":memory:"
    with closing(sqlite3.connect(address, uri=True, cached_statements=0)) as database:
        if isinstance(source, bytes):
            database.deserialize(source)
        database.text_factory = bytes  # real databases hold text that isn't UTF-8
        database.execute("SELECT 1 FROM sqlite_master")  # reads the schema before the limits apply
        for name in _TABLE_FUNCTIONS:  # the first use of one looks like a write
            database.execute(f"SELECT 1 FROM {name}('[]')")
        for limit, size in _MOST_BYTES.items():
            database.setlimit(limit, size)
        yield database


def run(database: sqlite3.Connection, query: str, seconds: float, most_rows: int) -> Result:
    """Return a query's first rows. Raise sqlite3.Error unless it is one statement that reads."""
    tables: set[str | None] = set()

    def authorize(action: int, table: str | None, *details: str | None) -> int:
        if action == sqlite3.SQLITE_READ and table not in _TABLE_FUNCTIONS:
            tables.add(table)
        return sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY

    database.set_authorizer(authorize)
    _stop_after(database, seconds)
    cursor = database.execute(query)
    if cursor.description is None:
        raise sqlite3.ProgrammingError("it is not a query")
    return Result(cursor.fetchmany(most_rows), bool(tables))


def _stop_after(database: sqlite3.Connection, seconds: float) -> None:
    # Processor time, so that a busy machine gives the same scores as an idle one.
    deadline = time.thread_time() + seconds
    database.set_progress_handler(lambda: time.thread_time() > deadline, 200)


@functools.lru_cache(maxsize=16)
def _built(script: str, reference: str, seconds: float) -> list[bytes]:
    """Run CREATE and INSERT statements in memory. `reference` guides any made-up rows."""
    # ATTACH and VACUUM INTO could write files. A dump begins with a PRAGMA, so those are skipped.
    rules = {
        sqlite3.SQLITE_ATTACH: sqlite3.SQLITE_DENY,
        sqlite3.SQLITE_PRAGMA: sqlite3.SQLITE_IGNORE,
    }

    def authorize(action: int, *details: object) -> int:
        return rules.get(action, sqlite3.SQLITE_OK)

    with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.execute(f"PRAGMA max_page_count = {_MOST_PAGES}")
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MOST_BYTES[sqlite3.SQLITE_LIMIT_LENGTH])
        database.set_authorizer(authorize)
        _stop_after(database, seconds)
        database.executescript(script)
        names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        tables = ['"' + name.replace('"', '""') + '"' for (name,) in names]
        if not tables:
            raise sqlite3.OperationalError("its text creates no table")
        is_empty = not any(database.execute(f"SELECT 1 FROM {one}").fetchone() for one in tables)
        built = []
        for filling in range(FILLINGS if is_empty else 1):
            if is_empty:
                database.execute("SAVEPOINT empty")
                fill(database, tables, reference, filling)
            database.set_authorizer(None)
            built.append(database.serialize())
            database.set_authorizer(authorize)
            if is_empty:
                database.execute("ROLLBACK TO empty")
        return built
