"""`python -m kit data FILE`."""

from __future__ import annotations

import json
import sys
import warnings
from typing import Annotated

import typer

from kit.cli.options import Answer, Prompt, given
from kit.types import KitError


def data(
    file: Annotated[str, typer.Argument(help="A data file, a Hub dataset or a preset.")],
    prompt: Prompt = None,
    answer: Answer = None,
    header: Annotated[bool | None, typer.Option(help="Whether there is a header row.")] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet of an xlsx file.")] = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print every row as JSON.")] = False,
) -> None:
    """Show a dataset's rows as they are read."""
    from kit.tasks.data.dataset import DatasetTask, DataWarning
    from kit.tasks.load import load_task

    options = given(prompt=prompt, answer=answer, header=header, sheet=sheet)
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        task = load_task(file, **options)
    if not isinstance(task, DatasetTask):
        raise KitError(f"{file} makes its own problems and has no rows. Give a data file.")
    if as_json:
        for note in task.notes:
            print(note, file=sys.stderr)
        print(json.dumps(task.as_read()))
    else:
        print(task.describe(rows))
