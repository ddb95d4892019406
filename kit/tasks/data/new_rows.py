"""Prompt new rows as a run's training rows were."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kit.runs.record import TaskRecord
from kit.tasks.data.columns import fields_of, find, named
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
    column_map = _column_map(table, trained, prompt)

    def prompt_of(row: Record) -> Prompt | KitError:
        try:
            record = build_record(row, column_map, "It")
        except KitError as error:
            return error
        return record["prompt"] if record else KitError("The prompt is empty.")

    return table, list(map(prompt_of, table.rows))
