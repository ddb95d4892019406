"""Read CSV, TSV and xlsx files as people save them, with every cell kept as text."""

from __future__ import annotations

import csv
import datetime
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

from kit.tasks.data.columns import USUAL, named
from kit.tasks.data.values import Record, check_bytes, check_rows
from kit.types import KitError

Line = tuple[int, list[str]]
"""A row's number in its file, and its cells."""

MAX_CELLS = 20_000_000  # of a sheet, counting the empty ones to the left of a row's last
_LOOK_AT = 60  # how many lines are searched for the header


def _lines(path: Path, separator: str, quoted: bool = True, strict: bool = True) -> Iterator[Line]:
    """Yield a file's rows that aren't blank, reading no further than the caller asks."""
    with path.open(encoding="utf-8-sig") as file:
        reader = csv.reader(
            file,
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )
        number = 1
        try:
            for row in reader:
                is_hint = number == 1 and separator.join(row) == f"sep={separator}"
                if any(cells := [cell.strip() for cell in row]) and not is_hint:
                    yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise csv.Error(f"line {number}: {error}") from None


def _within_limit(lines: Iterable[Line], name: str) -> list[Line]:
    """Collect a header and its rows, and stop at the first row past the limit."""
    kept: list[Line] = []
    for line in lines:
        check_rows(len(kept), name)
        kept.append(line)
    return kept


def _usual_width(lines: Iterable[Line]) -> tuple[int, int]:
    """Return the commonest number of filled cells, and how many rows have it."""
    widths = Counter(sum(map(bool, cells)) for _, cells in lines)
    return max(widths.items(), key=lambda pair: (pair[1], pair[0]), default=(0, 0))


def _named_header(lines: list[Line], wanted: Collection[str]) -> tuple[int, int]:
    """Return how many known names the likeliest header holds, and its position."""
    width, _ = _usual_width(lines[:_LOOK_AT])
    best, position, full = (0, 0), 0, 0
    for index, (_, cells) in enumerate(lines[:_LOOK_AT]):
        filled = sum(map(bool, cells))
        short = [cell for cell in cells if len(cell) < 40 and not re.search("[,;\t|]", cell)]
        hits = len(named(short, USUAL)) + len(named(cells, wanted))
        # Below a full row, one usual word is likelier to be data, such as the answer "A".
        if hits and (hits, filled) > best and (hits > 1 or not full) and 2 * filled > width:
            best, position = (hits, filled), index
        full += filled >= width > 1
        if full > 4:
            break
    return best[0], position


def read_delimited(path: Path, wanted: Collection[str]) -> list[Line]:
    """Split a file at the separator that gives a known header, or else the most even rows."""
    csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    with path.open(encoding="utf-8-sig") as file:
        if hint := re.match(r"sep=(.)\n", file.readline(6)):  # Excel's way to name the separator
            separators = hint[1]

    def merit(separator: str) -> tuple[int, bool, bool, int]:
        head = list(itertools.islice(_lines(path, separator, strict=False), _LOOK_AT))
        width, count = _usual_width(head)
        split = width > 1 and 2 * count >= len(head)
        # Prose holds commas and semicolons, but hardly ever tabs.
        return _named_header(head, wanted)[0], split, split and separator == "\t", split * count

    separator = max(separators, key=merit)
    try:
        return _within_limit(_lines(path, separator), path.name)
    except csv.Error as error:
        if separator == "\t":  # Many programs write tabs with no quoting at all.
            return _within_limit(_lines(path, separator, quoted=False), path.name)
        raise KitError(
            f"{path.name}, {error}. A quotation mark is unmatched: put the cell in quotes, "
            'and write each " inside it as "".'
        ) from None


def _shown(cell: Any) -> str:
    """Return a cell as the spreadsheet shows it, where that is what was typed: 007, 1/2, 50%."""
    value, shape = cell.value, cell.number_format or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value).strip()
    if re.fullmatch("0{2,}", shape) and value == int(value):
        return f"{int(value):0{len(shape)}d}"
    if "?/" in shape:
        return str(Fraction(value).limit_denominator(1000))
    if shape.endswith("%"):
        return f"{value * 100:.13g}%"
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _sheet_lines(sheet: Any, name: str) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs declare a wrong size.
    count = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        check_rows(number - 1, name)
        if (count := count + len(row)) > MAX_CELLS:
            raise KitError(
                f"{name} has a sheet of more than {MAX_CELLS:,} cells. Copy the rows and columns "
                "that you need to a new workbook."
            )
        if any(cells := ["" if cell.value is None else _shown(cell) for cell in row]):
            yield number, cells


def _choose_sheet(book: Any, name: str, sheet: str | None, wanted: Collection[str]) -> Any:
    """Return the sheet that the user named, or else the only one that looks like data."""
    titles = [page.title for page in book.worksheets]
    heads = {t: list(itertools.islice(_sheet_lines(book[t], name), _LOOK_AT)) for t in titles}
    filled = [title for title in titles if heads[title]] or titles[:1]
    likely = [title for title in filled if _named_header(heads[title], wanted)[0]] or filled
    chosen = [title for title in titles if title.lower() == sheet.lower()] if sheet else likely
    if len(chosen) != 1:
        raise KitError(
            f"{name} has the sheets {', '.join(titles)}. Which holds the data? "
            f'Pass sheet="{likely[0]}" (or --sheet).'
        )
    return book[chosen[0]]


def read_workbook(path: Path, sheet: str | None, wanted: Collection[str]) -> list[Line]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        check_bytes(unpacked, f"Unpacked, {path.name}")
        with (
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            return list(_sheet_lines(_choose_sheet(book, path.name, sheet, wanted), path.name))
    except (KitError, PermissionError):
        raise
    except Exception as error:  # Damage surfaces as almost any error of zip, zlib, XML or openpyxl.
        raise KitError(
            f"{path.name} is not an xlsx file, or is damaged ({str(error)[:80]}). "
            "Open it in a spreadsheet program and save it again."
        ) from None


def _is_data(cell: str) -> bool:
    return len(cell) > 40 or bool(re.search(r"^[-+$]?\d[\d.,/%]*$|[?？。=]$", cell))


def _is_a_row(top: list[str], below: list[Line]) -> bool:
    """Say whether a first line is data: it looks it, or has a label that recurs in its column."""
    rows = [cells for _, cells in below if cells != top]
    recur = (sum(row[i : i + 1] == [cell] for row in rows) for i, cell in enumerate(top) if cell)
    return any(map(_is_data, top)) or any(count > 1 for count in recur)


def to_rows(
    lines: list[Line], source: str, wanted: Collection[str], header: bool | None
) -> tuple[list[Record], list[str]]:
    """Name the cells by the header, or column1, column2... without one. Also return notes."""
    if not lines:
        return [], []
    hits, start = (0, 0) if header is False else _named_header(lines, wanted)
    if not hits:
        width, _ = _usual_width(lines[:_LOOK_AT])
        start = next(
            index
            for index, (_, cells) in enumerate(lines)
            if sum(map(bool, cells)) >= width
            or (len(cells) >= width and cells[0][-1:] in ("?", "？"))
        )
    if header is None:
        header = bool(hits) or not _is_a_row(lines[start][1], lines[start + 1 :])
    top, body = lines[start][1], lines[start + header :]
    extras = lines[:start]
    if body and re.fullmatch(r"(?i)(grand )?totals?:?|```", next(filter(None, body[-1][1]))):
        extras.append(body.pop())
    notes = [f"Skipped line {n}: {' '.join(cells).strip()[:60]!r}." for n, cells in extras]
    for number, cells in body:
        if any(cells[len(top) :]):
            raise KitError(
                f"{source}, line {number}, has {len(cells)} cells, but line {lines[start][0]} has "
                f"{len(top)}. If a cell holds the separator, put it in quotes."
            )
    names: dict[int, str] = {}
    for index, cell in enumerate(top):
        if header and cell:
            names[index] = cell
        elif any(any(cells[index : index + 1]) for _, cells in body):
            names[index] = f"column{len(names) + 1}"
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise KitError(f"{source} has two columns named `{twice[0]}`. Rename one.")
    if not header:
        notes.append(f"There is no header, so the columns are {', '.join(names.values())}.")
    rows = [
        {name: cells[index] if index < len(cells) else "" for index, name in names.items()}
        for _, cells in body
        if not (header and cells == top)
    ]
    return rows, notes
