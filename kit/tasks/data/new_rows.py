"""Prompt new rows as a run's training rows were."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from kit.messages import with_system
from kit.pictures import Picture, placed
from kit.runs.record import TaskRecord
from kit.tasks.data.columns import fields_of, find, named
from kit.tasks.data.picture_cells import picture_columns, with_pictures
from kit.tasks.data.records import ColumnMap, build_record, map_columns
from kit.tasks.data.tables import Table, read_table
from kit.tasks.data.values import Record
from kit.types import KitError, Message

Prompt = str | list[Message]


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
        pictures=[new_names[name] for name in trained.pictures if name in new_names],
    )


def question_prompt(task: TaskRecord, question: str, pictures: Sequence[Picture] = ()) -> Prompt:
    """Put a question through the run's prompt template, if that takes a single column of text.

    With no question, pictures are asked about as they were in training.
    """
    trained, own = _trained_on(task), placed(with_system(question, ""), pictures)
    texts = set(trained.prompt) - set(trained.pictures) if trained else set()
    if trained and trained.pictures and not pictures and not texts:
        raise KitError("This run was trained to look at a picture. Give one with --image FILE.")
    if trained and len(texts) == bool(question):
        first = dict.fromkeys(trained.pictures[:1], "image")
        names = dict.fromkeys(trained.pictures, "") | first | dict.fromkeys(texts, "question")
        column_map = replace(_renamed(trained, names, ()), pictures=["image"])
        row = {"question": question, "image": list(pictures) or None}
        if record := build_record(row, column_map, "The question"):
            return cast(Prompt, record["prompt"])
    if not question:
        raise KitError("Give a question in quotes too, as this run's rows each had their own.")
    return own if pictures else question


def _column_map(
    table: Table, trained: ColumnMap | None, prompt: str | None, pictures: Sequence[str]
) -> ColumnMap:
    columns = columns_of(table.rows)
    shown = dict(zip(trained.pictures if trained else (), pictures, strict=False))
    if trained and not prompt:
        used = dict.fromkeys([*trained.pictures, *trained.prompt])
        try:
            names = (name for name in used if name not in shown)
            found = shown | {name: find(name, columns, table.name) for name in names}
        except KitError as error:
            if columns != ["column1"] or len(used) > 1:
                raise KitError(
                    f"{error} The run made its prompts from: {', '.join(used)}. Rename "
                    "the column, or name it with --prompt. With no header, also give --no-header."
                ) from None
        else:
            return _renamed(trained, found, columns)
    given = map_columns(table, prompt, "", {}, pictures)
    if trained and not given.template and len(set(trained.prompt)) == len(given.prompt) == 1:
        return _renamed(trained, shown | {trained.prompt[0]: given.prompt[0]}, columns)
    return given


def columns_of(rows: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def read_prompts(
    task: TaskRecord, file: Path, prompt: str | None, header: bool | None, sheet: str | None
) -> tuple[Table, list[Prompt | KitError]]:
    """Read a file, and make each row's prompt, or the error that says why it has none."""
    if not file.is_file():
        raise KitError(f"There is no file {file} in {Path.cwd()}.")
    trained = _trained_on(task)
    wanted = [prompt, *fields_of(prompt)] if prompt else trained.prompt if trained else []
    table = read_table(str(file), wanted, header, sheet, None, None)
    table = replace(table, rows=table.rows + table.held_out)
    if not table.rows:
        raise KitError(f"{table.name} has no rows. Give each question a row, below the header.")
    sees = not trained or trained.pictures
    pictures = picture_columns(table.rows, table.folder, None if sees else "", table.name)
    column_map = _column_map(table, trained, prompt, pictures)
    rows = with_pictures(table.rows, column_map.pictures, table.folder, table.name, strict=False)

    def prompt_of(row: Record) -> Prompt | KitError:
        if isinstance(unread := row.get(""), KitError):
            return unread
        try:
            record = build_record(row, column_map, "It")
        except KitError as error:
            return error
        return record["prompt"] if record else KitError("The prompt is empty.")

    return table, list(map(prompt_of, rows))
