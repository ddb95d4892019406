"""Read a training log, whichever trainer wrote it, into rows."""

from __future__ import annotations

import csv
import json
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.diagnosis import names
from kit.diagnosis.history import LogEntry
from kit.types import KitError

if TYPE_CHECKING:
    from kit.runs.record import RunRecord

Source = str | os.PathLike[str] | Sequence[LogEntry]

MAX_BYTES = 100 * 2**20
FORMATS = (
    "Give a kit run, a trainer_state.json, JSON or JSON Lines rows, a metrics CSV, or console "
    "output from TRL or verl."
)

_MAX_DEPTH = 8  # no metric lies deeper in a row
_MEASURES = {*names.NAMES["reward"], *names.NAMES["loss"]}
# Colour codes, and the lines of a Markdown fence or a // comment.
_DECORATION = re.compile(r"(?m)\x1b\[[0-9;?]*[A-Za-z]|^ *(?:```|//).*")
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
_WRAPPER = r"(?:(?:np\.\w+|tensor)\()?"
_DICT = re.compile(r"\{[^{}]*\}")
_DICT_PAIR = re.compile(
    rf"""['"]([^'"]{{1,200}})['"]:\s*{_WRAPPER}['"]?({_NUMBER})(?=['",)}}\s]|/\d)""", re.IGNORECASE
)
_VERL_START = re.compile(r"(?<![\w/])step:\d+ - ")
_VERL_PAIR = re.compile(rf"([^:]+):{_WRAPPER}({_NUMBER})(?!\w)", re.IGNORECASE)


def read(source: Source) -> tuple[list[LogEntry], list[str]]:
    """Return a log's rows, and notes on what couldn't be read."""
    if not isinstance(source, str | os.PathLike):
        rows = _rows_in(list(source)) if isinstance(source, Sequence) else []
        if not rows:
            raise KitError("There are no rows to read. Give a path, a Run or a list of dicts.")
        return rows, []
    path = Path(source).expanduser()
    try:
        path = _log_file(path)
        rows, notes = _parse(_text(path), path.name)
    except OSError as error:
        raise KitError(f"{path} can't be opened: {error.strerror}.") from None
    except RecursionError:
        raise KitError(f"{path.name} holds JSON that is nested too deeply for a log.") from None
    except (csv.Error, ValueError) as error:
        raise KitError(f"{path.name} can't be read as a log ({error}). {FORMATS}") from None
    if not any(map(_is_measured, rows)):
        keys = ", ".join(list(rows[0])[:8]) if rows else ""
        raise KitError(
            f"{path.name} has no rows with a reward or a loss"
            + (f" (its fields are {keys[:200]})" if keys else "")
            + f", so it doesn't look like a training log. {FORMATS}"
        )
    return rows, notes


def record_of(source: Source) -> RunRecord | None:
    """Return the record of the kit run that a log belongs to, if it belongs to one."""
    if isinstance(source, str | os.PathLike):
        path = _log_file(Path(source).expanduser())
        if path.name == "metrics.jsonl" and path.with_name("run.json").exists():
            from kit.runs import record

            with suppress(KitError):  # other trainers have a run.json too
                return record.read(path.parent)
    return None


def _log_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise KitError(f"There is no file or folder at {path}. {FORMATS}")
    saved = path.glob("checkpoint-*/trainer_state.json")
    newest = sorted(saved, key=lambda file: (len(file.parent.name), file.parent.name))[-1:]
    own = [path / name for name in ("metrics.jsonl", "trainer_state.json", "logging.jsonl")]
    for file in [*own, *newest, path / "metrics.csv"]:
        if file.is_file():
            return file
    raise KitError(
        f"{path} holds no metrics.jsonl or trainer_state.json. Train first, or name the log file."
    )


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise KitError(
            f"{path.name} is over {MAX_BYTES >> 20} MB, the most that is read. "
            "Keep only the lines that hold metrics, for instance with `grep reward`."
        )
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text[:200]:
        raise KitError(f"{path.name} isn't UTF-8 text. Save or export it as UTF-8. {FORMATS}")
    if not text.strip():
        raise KitError(f"{path.name} is empty. Wait for the trainer to log a step.")
    return _DECORATION.sub("", text)


def _parse(text: str, name: str) -> tuple[list[LogEntry], list[str]]:
    try:
        return _rows_in(json.loads(text)), []
    except json.JSONDecodeError as error:
        opens_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
        if opens_json and error.msg != "Extra data":
            raise KitError(
                f"{name} is cut off or damaged: its JSON breaks at line {error.lineno}, column "
                f"{error.colno}. Copy the whole file again, or use an earlier checkpoint's."
            ) from None
    lines = text.split("\n")
    rows, notes = _csv(lines, name)
    return (rows, notes) if rows else _lines(lines)


def _rows_in(value: Any) -> list[LogEntry]:
    if isinstance(value, Mapping):
        lists = {key: item for key, item in value.items() if isinstance(item, list)}
        if "log_history" in lists:
            return _rows_in(lists["log_history"])
        for item in lists.values():
            if any(map(_is_measured, rows := _rows_in(item))):
                return rows
        if _is_measured(lists):
            size = max(len(item) for key, item in lists.items() if _is_measured({key: None}))
            columns = {key: item for key, item in lists.items() if len(item) == size}
            return [_flat({key: item[i] for key, item in columns.items()}) for i in range(size)]
        return [_flat(value)]
    items = value if isinstance(value, list) else []
    return [_flat(item) for item in items if isinstance(item, Mapping)]


def _flat(row: LogEntry, depth: int = 0) -> LogEntry:
    """Spell nested objects as `outer/inner`, less the wrappers that loggers put around a row."""
    flat: dict[str, Any] = {}
    for key, value in row.items():
        key = str(key).encode(errors="replace").decode()  # half an emoji can't be shown
        if isinstance(value, Mapping) and depth < _MAX_DEPTH:
            prefix = "" if key in {"data", "metrics", "logs"} else f"{key}/"
            flat |= {prefix + inner: item for inner, item in _flat(value, depth + 1).items()}
        else:
            flat[key] = reprlib.repr(value) if isinstance(value, list | Mapping) else value
    return flat


def _is_measured(row: LogEntry) -> bool:
    return any(names.plain(key) in _MEASURES or names.component(key) for key in row)


def _csv(lines: list[str], name: str) -> tuple[list[LogEntry], list[str]]:
    """Read the table under the first line that names a reward or a loss, if there is one."""
    for start, line in enumerate(lines[:50]):
        if line.lstrip().startswith("{") or "':" in line or _VERL_START.search(line):
            continue
        delimiter = max(",;\t|", key=line.count)
        header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
        alone = len(list(filter(None, header))) == 1
        if alone and not re.fullmatch(_NUMBER, "".join(lines[start + 1 : start + 2]).strip()):
            continue  # a title, such as "Reward"
        if _is_measured(dict.fromkeys(header)):
            return _table(header, lines, start + 1, delimiter, name)
    return [], []


def _table(
    header: list[str], lines: list[str], start: int, delimiter: str, name: str
) -> tuple[list[LogEntry], list[str]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    records = [(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    rows: list[LogEntry] = []
    skipped = []
    width = max(index for index, key in enumerate(header) if key) + 1
    for line, cells in records:
        if cells == header or not any(cell.strip("-:") for cell in cells):
            continue
        if any(cells[width:]):
            raise KitError(
                f"Line {line} of {name} has {len(cells)} fields, but the header has {width}. "
                "Write numbers with a decimal point, and quote text that holds the separator."
            )
        if delimiter != ",":
            cells = [re.sub(r"(?i)^([-+]?\d+),(\d+(e[-+]?\d+)?%?)$", r"\1.\2", c) for c in cells]
        summary = re.match(r"(?i)(grand )?(total|sum|mean|average)\b|#", cells[0])
        numbers = any(re.fullmatch(f"(?i){_NUMBER}%?", cell) for cell in cells)
        if len(cells) < width or summary or not numbers:
            skipped.append(line)
        else:
            rows.append(dict(zip(header, cells, strict=False)))
    return rows, _skipped(skipped)


def _lines(lines: list[str]) -> tuple[list[LogEntry], list[str]]:
    """Read JSON Lines and console output, where rows stand among other text."""
    rows: list[LogEntry] = []
    skipped = []
    for number, line in enumerate(lines, 1):
        found = list(_rows_on(line))
        rows += found
        if not found and re.search(r"""\{['"](loss|reward|step|stage)""", line):
            skipped.append(number)
    return rows, _skipped(skipped)


def _rows_on(line: str) -> Iterator[LogEntry]:
    if start := _VERL_START.search(line):
        pairs = map(_VERL_PAIR.match, line[start.start() :].split(" - "))
        yield {pair[1].strip(): pair[2] for pair in pairs if pair}
    elif "{" in line:
        try:
            yield _flat(json.loads(line[line.index("{") :]))
        except json.JSONDecodeError:
            # Python's repr of a dict, whose bare `nan` no literal parser takes.
            for body in _DICT.findall(line):
                if row := dict(_DICT_PAIR.findall(body)):
                    yield row


def _skipped(lines: list[int]) -> list[str]:
    if not lines:
        return []
    listed = ", ".join(map(str, lines[:5])) + (" and more" if len(lines) > 5 else "")
    return [f"Left out as cut off or not a row of metrics: line{'s' * (len(lines) > 1)} {listed}."]
