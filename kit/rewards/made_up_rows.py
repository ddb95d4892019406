"""Rows for tables that come empty, on which all queries would otherwise agree."""

from __future__ import annotations

import random
import re
import sqlite3
from collections import Counter, defaultdict
from contextlib import suppress

FILLINGS = 4  # how many different sets of rows a query is tried on

_TOKEN = re.compile(r"""'((?:[^']|'')*)'|["`]([^"`]*)["`]|(-?\d+(?:\.\d+)?)\b|(\w+)""")
_JOINED = re.compile(
    r"""(?i)(\w+)["`]?\s*(?:=|\bin\s*\(\s*select\b)\s*(?:\w+\.)?["`]?([a-z_]\w*)"""
)


def fill(database: sqlite3.Connection, tables: list[str], reference: str, filling: int) -> None:
    """Insert rows that tell other queries from the `reference`.

    In filling 0, all values are small and repeat, so that groups have members and conditions are
    met. Every column then has the same extremes, so the others spread out all but the keys.
    """
    columns = {
        table: [c[0].casefold() for c in database.execute(f"SELECT * FROM {table}").description]
        for table in tables
    }
    counts = Counter(name for names in columns.values() for name in names)
    named = _values_by_column(reference, set(counts))
    pairs = ({a.casefold(), b.casefold()} for a, b in _JOINED.findall(reference))
    keys = {name for pair in pairs if pair <= counts.keys() for name in pair}
    keys |= {name for name, count in counts.items() if count > 1 and name.endswith("id")}
    rng = random.Random(filling)

    def value(column: str) -> object:
        if named[column] and rng.random() < (0.3 if filling else 0.6):
            return rng.choice(named[column])
        return rng.randint(1, 10_000 if filling and column not in keys else 30)

    for table, names in columns.items():
        insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})"
        for _ in range((30 if filling else 100) + rng.randrange(20)):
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
