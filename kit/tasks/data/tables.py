"""Read a file, a frame, a list or a Hub dataset as rows of JSON values."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kit.secrets import hub_token
from kit.tasks.data import sheets
from kit.tasks.data.json_files import read_json_file
from kit.tasks.data.picture_cells import read_folder
from kit.tasks.data.values import Record, check_bytes, check_rows, from_arrow, json_value
from kit.types import KitError

FORMATS = (".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet")


class MissingData(KitError):
    """The data file that was named doesn't exist."""


@dataclass(frozen=True)
class Table:
    """Rows as read. `held_out` is the source's own test split, where it has one."""

    name: str
    rows: list[Record]
    held_out: list[Record] = field(default_factory=list)
    notes: Sequence[str] = ()
    padded: bool = False  # by Arrow, with nulls
    folder: Path = Path()  # where the paths of its pictures start


def _with_label_names(rows: list[Record], features: Mapping[str, Any]) -> list[Record]:
    """Put each ClassLabel's name in place of its number. A hidden label is -1, and has none."""
    for column, feature in features.items():
        if names := dict(enumerate(getattr(feature, "names", ()))):
            for row in rows:
                row[column] = names.get(row[column])
    return rows


def _rows(items: Any, name: str) -> list[Record]:
    if not hasattr(items, "__len__"):
        raise KitError(
            f"{name} is streamed, but a task needs all its rows at once. Load it without "
            'streaming=True, or take some rows, as in list(data["train"].take(10_000)).'
        )
    check_rows(len(items), name)
    if hasattr(items, "to_list"):
        items = _with_label_names(from_arrow(items.with_format("arrow")[:]), items.features)
    rows = []
    for number, item in enumerate(items, 1):
        if isinstance(item, str):
            item = {"prompt": item}
        if item is not None and not isinstance(item, Mapping):
            raise KitError(
                f"{name}, row {number}, is a {type(item).__name__}. "
                'Each row must look like {"prompt": ..., "answer": ...}.'
            )
        if item:
            rows.append(json_value(item, f"{name}, row {number},"))
    return rows


def _is_rows(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], Mapping) and "role" not in value[0]
    return hasattr(value, "column_names")


def _from_mapping(data: Mapping[str, Any], name: str) -> Table:
    """Read splits, one wrapped list, a dict of columns, rows by id, or a single row."""
    lists = [key for key, value in data.items() if _is_rows(value)]
    if "train" in lists:
        test: Any = next((data[key] for key in ("test", "validation") if key in lists), [])
        return Table(name, _rows(data["train"], name), _rows(test, name))
    if len(lists) > 1:
        raise KitError(
            f"{name} has the parts {', '.join(lists)}, and none is `train`. Load one of them "
            f'(for a Hub dataset, split="{lists[0]}").'
        )
    values = list(data.values())
    if lists:
        items = data[lists[0]]
    elif values and all(isinstance(value, list) for value in values):
        if len({len(value) for value in values}) > 1:
            raise KitError(f"The columns of {name} differ in length. Give each a value per row.")
        items = [dict(zip(data, row, strict=True)) for row in zip(*values, strict=True)]
    elif values and all(isinstance(value, Mapping) for value in values):
        items = values
        if all(str(key).isdecimal() for key in values[0]):  # What DataFrame.to_json() writes.
            items = [{column: data[column].get(key) for column in data} for key in values[0]]
    else:
        items = [data]
    return Table(name, _rows(items, name))


def _from_memory(data: Any, name: str) -> Table:
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        check_rows(len(data), name)
        if not data.columns.is_unique:
            raise KitError(f"{name} has two columns of the same name. Rename one.")
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    if isinstance(data, Mapping):
        padded = any(hasattr(part, "column_names") for part in data.values())
        return replace(_from_mapping(data, name), padded=padded)
    if isinstance(data, list | tuple) or _is_rows(data):
        return Table(name, _rows(data, name), padded=hasattr(data, "column_names"))
    raise KitError(
        f"Can't read rows from {name}, a {type(data).__name__}. "
        "Give a file, a DataFrame, a list of dicts or a datasets.Dataset."
    )


def _from_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_rows(file.metadata.num_rows, path.name)
            rows = from_arrow(file.read())
            if b"ClassLabel" in (file.schema_arrow.metadata or {}).get(b"huggingface", b""):
                from datasets import Features

                rows = _with_label_names(rows, Features.from_arrow_schema(file.schema_arrow))
            return replace(_from_memory(rows, path.name), padded=True)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise KitError(f"{path.name} is not a Parquet file, or is damaged: {error}") from None


def _from_file(
    path: Path, wanted: Collection[str], header: bool | None, sheet: str | None
) -> Table:
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise KitError(f"Can't read {path.name}. Save it as one of: {', '.join(FORMATS)}.")
    check_bytes(path.stat().st_size, path.name)
    if suffix == ".parquet":
        return _from_parquet(path)
    try:
        if "json" in suffix:
            return _from_memory(read_json_file(path), path.name)
        if suffix == ".xlsx":
            lines = sheets.read_workbook(path, sheet, wanted)
        else:
            lines = sheets.read_delimited(path, wanted)
    except UnicodeDecodeError:
        raise KitError(
            f'{path.name} is not UTF-8 text. Save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None
    rows, notes = sheets.to_rows(lines, path.name, wanted, header)
    return Table(path.name, rows, notes=notes)


def _from_hub(name: str, subset: str | None, split: str | None) -> Table:
    import datasets

    hub_token()  # This lets `datasets` see a Colab secret that was added after its first try.
    try:
        builder = datasets.load_dataset_builder(name, subset)
        # Most datasets declare their size, so one that is too big needn't be downloaded.
        if declared := (builder.info.splits or {}).get(split or "train"):
            check_rows(declared.num_examples, name)
        builder.download_and_prepare()
        data = builder.as_dataset(split)
    except KitError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise KitError(
            f"Can't load the dataset {name}: {cause}\nCheck the name and the connection. Pass "
            'subset="..." if it has several, and set HF_TOKEN if it is private.'
        ) from error
    return _from_memory(data, name)


def read_table(
    source: Any,
    wanted: Collection[str],
    header: bool | None,
    sheet: str | None,
    subset: str | None,
    split: str | None,
) -> Table:
    """Read any source of rows. `wanted` are column names that help to find a file's header."""
    if not isinstance(source, str):
        return _from_memory(source, "The data")
    path = Path(source).expanduser()
    try:
        if path.is_file():
            return replace(_from_file(path, wanted, header, sheet), folder=path.parent)
        if source and path.is_dir() and (found := read_folder(path)):
            return Table(path.resolve().name, *found, folder=path)
        is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
        if (source and path.is_dir()) or (is_hub_name and path.suffix.lower() not in FORMATS):
            return _from_hub(source, subset, split)
    except OSError as error:
        raise KitError(f"Can't read {source[:200]}: {error.strerror}.") from None
    raise MissingData(f"There is no file {source} in {Path.cwd()}.")
