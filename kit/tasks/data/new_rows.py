"""Prompt new rows as a run's training rows were, and write them out again with their replies."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kit.runs.files import saving, spare_of, write_bytes
from kit.runs.record import TaskRecord
from kit.tasks.data.columns import fields_of, find, named
from kit.tasks.data.records import ColumnMap, build_record, map_columns
from kit.tasks.data.tables import Table, read_table
from kit.tasks.data.values import Record, cell_text
from kit.types import KitError, Message

Prompt = str | list[Message]

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?%?")


def _trained_on(task: TaskRecord) -> ColumnMap | None:
    """Return how a run read its rows. Older runs kept only the `prompt` that the user gave."""
    if task.columns:
        return ColumnMap(**task.columns)
    options = task.source.options if task.source else {}
    prompt = options.get("prompt") or (options.get("columns") or {}).get("prompt")
    if not prompt:
        return None
    texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    names = [name for text in texts for name in fields_of(text)] or texts
    return map_columns(Table(task.name, [dict.fromkeys(names, "")]), prompt, "", {})


def _renamed(trained: ColumnMap, new_names: dict[str, str], columns: Sequence[str]) -> ColumnMap:
    return replace(
        trained,
        prompt=[new_names[name] for name in trained.prompt],
        fields={field: new_names[name] for field, name in trained.fields.items()},
        system=next(iter(named(columns, [trained.system])), "") if trained.system else "",
        aliases={},
    )


def question_prompt(task: TaskRecord, question: str) -> Prompt:
    """Put a question through the run's prompt template, if that takes a single column."""
    trained = _trained_on(task)
    if not trained or len(set(trained.prompt)) > 1:
        return question
    column_map = _renamed(trained, {trained.prompt[0]: "question"}, ())
    record = build_record({"question": question}, column_map, "The question")
    return record["prompt"] if record else question


def _column_map(table: Table, trained: ColumnMap | None, prompt: str | None) -> ColumnMap:
    columns = columns_of(table.rows)
    if trained and not prompt:
        try:
            found = {name: find(name, columns, table.name) for name in trained.prompt}
        except KitError as error:
            if columns != ["column1"] or len(set(trained.prompt)) > 1:
                raise KitError(
                    f"{error} The run made its prompts from: {', '.join(trained.prompt)}. Rename "
                    "the column, or name it with --prompt. With no header, also give --no-header."
                ) from None
        else:
            return _renamed(trained, found, columns)
    given = map_columns(table, prompt, "", {})
    if trained and not given.template and len(set(trained.prompt)) == len(given.prompt) == 1:
        return _renamed(trained, {trained.prompt[0]: given.prompt[0]}, columns)
    return given


def columns_of(rows: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def read_prompts(
    task: TaskRecord, file: Path, prompt: str | None, header: bool | None, sheet: str | None
) -> tuple[Table, list[Prompt | None]]:
    """Read a file, and make each row's prompt. It is None where the row's cells are empty."""
    if not file.is_file():
        raise KitError(f"There is no file {file} in {Path.cwd()}.")
    trained = _trained_on(task)
    wanted = [prompt, *fields_of(prompt)] if prompt else trained.prompt if trained else []
    table = read_table(str(file), wanted, header, sheet, None, None)
    table = replace(table, rows=table.rows + table.held_out)
    if not table.rows:
        raise KitError(f"{table.name} has no rows. Give each question a row, below the header.")
    column_map = _column_map(table, trained, prompt)
    records = (
        build_record(row, column_map, f"{table.name}, row {number},")
        for number, row in enumerate(table.rows, 1)
    )
    return table, [record["prompt"] if record else None for record in records]


def check_destination(out: Path, inputs: Sequence[Path]) -> None:
    """Refuse, before any work is done, a file that can't be written or must not be replaced."""
    if out.suffix.lower() not in _SEPARATORS:
        raise KitError(f"Can't write {out.name}. Give --out a name that ends in .csv or .tsv.")
    if not out.parent.is_dir():
        raise KitError(f"There is no folder {out.parent}. Make it, or give another --out.")
    if out.exists():
        if any(path.is_file() and out.samefile(path) for path in inputs):
            raise KitError(f"{out} holds your own rows, and is never written. Give another --out.")
        with out.open("rb") as file:
            header = file.readline()
        if header and not re.search(rb"[,\t]reply(_\d+)?\s*$", header):
            raise KitError(f"{out} exists, and isn't a file of replies. Give another --out.")
    write_bytes(spare_of(out), b"")
    spare_of(out).unlink()


def _as_text(value: Any) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = cell_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def write_replies(out: Path, rows: Sequence[Record], replies: Sequence[str]) -> str:
    """Write the rows with their replies in a new last column, and return that column's name."""
    columns = columns_of(rows)
    names = ("reply", *(f"reply_{number}" for number in range(2, len(columns) + 2)))
    added = next(name for name in names if not named(columns, [name]))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=_SEPARATORS[out.suffix.lower()])
    writer.writerow([*map(_as_text, columns), added])
    for row, reply in zip(rows, replies, strict=True):
        writer.writerow(map(_as_text, [*map(row.get, columns), reply]))
    write_bytes(spare_of(out), text.getvalue().encode(errors="replace"))
    with saving(out):
        spare_of(out).replace(out)
    return added
