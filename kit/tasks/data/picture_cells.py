"""Finds the pictures in a table's cells or in folders, and reads each once."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from kit.pictures import Picture, source_in
from kit.progress import Bar
from kit.tasks.data.columns import ANSWERS, WEAK_ANSWERS, find, named
from kit.tasks.data.values import Embedded, Record, check_rows, python_value
from kit.types import KitError

_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic")
_USUAL = ("image", "img", "picture", "photo", "image_path", "image_file")
_TABLES = (".parquet", ".arrow")


def _files(folder: Path) -> Iterator[Path]:
    """Yield the files below a folder, less those that an operating system hides there."""
    for place, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        shown = (name for name in names if name[0] != "." and name != "Thumbs.db")
        yield from (Path(place, name) for name in sorted(shown))


def read_folder(folder: Path) -> tuple[list[Record], list[Record], list[str]] | None:
    """Return the rows, the test rows and notes, if pictures are in a folder for each label."""
    files = [path.relative_to(folder) for path in _files(folder)]
    pictures = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not pictures or any(p.stem == "metadata" or p.suffix in _TABLES for p in files):
        return None  # `datasets` reads those
    check_rows(len(pictures), folder.name)
    tops = {path.parts[0].lower() for path in pictures if path.parts[1:]}
    is_split = "train" in tops and tops <= {"train", "test", "val", "valid", "validation"}
    held_out = min(tops - {"train"}, default="") if is_split else ""
    rows, test = list[Record](), list[Record]()
    for path in pictures:
        if len(path.parts) > 1 + is_split:
            row = {"image": path.as_posix(), "label": path.parts[is_split]}
            (test if path.parts[0].lower() == held_out else rows).append(row)
    if len({row["label"] for row in rows}) < 2:
        if any(path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl") for path in files):
            return None
        raise KitError(
            f"{folder.name} needs a folder of pictures for each label, and at least two of them, "
            "as in cat/1.jpg and dog/2.jpg. Or give a table with a column `image` of paths."
        )
    used = {row["image"] for row in rows + test}
    others = [path.as_posix() for path in files if path.as_posix() not in used]
    note = f"Left out {len(others):,} file(s) that aren't pictures in a label's folder, such as "
    return rows, test, [f"{note}{other}." for other in others[:1]]


def _sources(cell: Any) -> list[Any]:
    cell = python_value(cell)
    cells = cell if isinstance(cell, list) else [cell]
    cells = [source_in(one) if isinstance(one, dict) else one for one in cells]
    return [one.strip() if type(one) is str else one for one in cells if one]


def _is_file(value: Any) -> bool:
    return type(value) is str and value.lower().endswith(_SUFFIXES) and "://" not in value


def _read(value: Any, folder: Path, where: str) -> Picture:
    if isinstance(value, Embedded):
        return Picture.of(value.source, f"The picture in {where}")
    if not isinstance(value, str) or "://" in value[:10]:
        raise KitError(
            f"{where} has the picture {str(value)[:80]}. The kit doesn't download pictures, so "
            "save it and give the file's path."
        )
    if value.startswith("data:"):
        return Picture.of(value, f"The picture in {where}")
    path = folder / Path(value).expanduser()
    return Picture.of(path if path.exists() else folder / value.replace("\\", "/"))


def picture_columns(
    rows: Sequence[Record], folder: Path, image: str | None, name: str
) -> list[str]:
    """Return the columns of pictures. Under an unusual name, a column's files must exist."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if image is not None:
        return [find(image, columns, name)] if image else []

    def has_pictures(column: str, surely: bool) -> bool:
        values = [value for row in rows[:100] for value in _sources(row.get(column))]
        for value in values[:5]:
            is_inline = isinstance(value, Embedded) or str(value).startswith("data:image/")
            if is_inline or _is_file(value):
                with suppress(KitError):
                    return surely or bool(_read(value, folder, name))
        return False

    usual = [column for column in named(columns, _USUAL) if has_pictures(column, True)]
    others = (c for c in columns if not named([c], (*ANSWERS, *WEAK_ANSWERS)))
    return usual or [column for column in others if has_pictures(column, False)]


def with_pictures(
    rows: Sequence[Record], columns: Sequence[str], folder: Path, name: str, strict: bool = True
) -> list[Record]:
    """Put pictures in `columns`, and in the parts of any messages.

    Unless it is `strict`, one that can't be read leaves its error in its place.
    """

    def read_row(numbered: tuple[int, Record]) -> Record:
        number, row = numbered

        def read(value: Any) -> Picture:
            return _read(value, folder, f"{name}, row {number},")

        try:
            row = {column: _in_messages(cell, read) for column, cell in row.items()}
            for column in columns:
                found = [*map(read, _sources(row.get(column)))]
                is_list = isinstance(python_value(row.get(column)), list)
                row[column] = found if is_list else next(iter(found), None)
        except KitError as error:
            return {"": error}
        return row

    if not columns and not any(_has_parts(cell) for row in rows for cell in row.values()):
        return list(rows)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        done = pool.map(read_row, enumerate(rows, 1))
        found = list(Bar(done, desc="Reading pictures", total=len(rows), unit="row", delay=2))
    errors = [row[""] for row in found if isinstance(row.get(""), KitError)]
    if errors and strict:
        more = f"\n{len(errors) - 5:,} more can't be read." * (len(errors) > 5)
        hint = '\nTo train without the pictures, give image="".' * (len(errors) == len(rows))
        raise KitError("\n".join(map(str, errors[:5])) + more + hint)
    return found


def _is_picture(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _has_parts(cell: Any) -> bool:
    """Say whether a cell may be messages that have a picture among their parts."""
    if isinstance(cell, str):
        return cell.startswith("[{") and ("'image" in cell or '"image' in cell)
    messages = cell if isinstance(cell, list) else ()
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    return any(isinstance(parts, list) and any(map(_is_picture, parts)) for parts in contents)


def _in_messages(cell: Any, read: Callable[[Any], Picture]) -> Any:
    def part_of(part: Any) -> Any:
        source = source_in(part) if _is_picture(part) else None
        return part if source is None else {"type": "image", "image": read(source)}

    if not _has_parts(cell):
        return cell
    messages = cell
    if isinstance(cell, str):
        messages = python_value(cell)
        with suppress(ValueError):
            messages = json.loads(cell)
    if not (isinstance(messages, list) and _has_parts(messages)):
        return cell
    return [
        {**message, "content": [*map(part_of, message["content"])]}
        if _has_parts([message])
        else message
        for message in messages
    ]
