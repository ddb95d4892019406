"""The prompt of a one-question task, with blanks for what differs between its problems."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kit.messages import with_system
from kit.rollout import first_prompt, text_of
from kit.runs.record import TaskRecord
from kit.secrets import redact
from kit.tasks.data.records import ColumnMap, build_record
from kit.types import Message, Task

QUESTION = "Question"
_LABELS = {"system": "System message", "user": QUESTION, "assistant": "Reply"}
_BLANK = re.compile("\ue001(\\d+)\ue001")
_COMPARED = 20


@dataclass(frozen=True)
class Form:
    """`messages` has a numbered blank for each of the `labels`."""

    messages: list[Message]
    labels: list[str]

    def filled(self, values: Sequence[str]) -> list[Message]:
        return [
            {**message, "content": _BLANK.sub(lambda b: values[int(b[1])], message["content"])}
            for message in self.messages
        ]

    def wording(self, system: str) -> str:
        """Return what a user must type, with a name in braces for each blank, if it isn't plain."""
        filled = self.filled([f"{{{label}}}" for label in self.labels])
        text = text_of([message for message in filled if message["content"] != system])
        return "" if self.labels == [QUESTION] else str(redact(text))

    def prompt_of(self, episode: Mapping[str, Any]) -> list[Message] | None:
        """Return the messages of a saved episode, or None if the form can't have made them."""
        values = values_in(episode["turns"][0]["prompt"], text_of(self.messages))
        prompt = self.filled(values) if values else []
        asked = [message["content"] for message in prompt if message["role"] == "user"]
        return prompt if asked and episode.get("question") in (None, asked[-1]) else None


def pieces(text: str) -> list[str | int]:
    """Split a text into its fixed parts, and between them the numbers of its blanks."""
    return [int(part) if n % 2 else part for n, part in enumerate(_BLANK.split(text))]


def values_in(text: str, with_blanks: str) -> list[str]:
    """Return what fills each blank in a text, or nothing if the fixed parts differ."""
    parts = pieces(with_blanks)
    pattern = "".join(re.escape(part) if isinstance(part, str) else "(.*?)" for part in parts)
    match = re.fullmatch(pattern, text, re.DOTALL)
    found = dict(zip(parts[1::2], match.groups(), strict=True)) if match else {}
    return [found[number] for number in sorted(found)]


def form_of(task: Task) -> Form:
    """A table's prompt template gets a blank for each column, and other tasks for each message."""
    count = min(_COMPARED, task.size("train") or _COMPARED)
    problems = [task.problem("train", 0, index) for index in range(count)]
    problems.append(task.problem("test", 0, 0))  # so that a lone training row isn't a fixed part
    if (columns := getattr(task, "column_map", None)) and columns.template:
        own = {str(problem.data.get(columns.system) or "") for problem in problems}
        return _table_form(columns, task.system, own.pop() if len(own) == 1 else None)

    prompts = [first_prompt(task, problem) for problem in problems]
    if len({tuple(message["role"] for message in prompt) for prompt in prompts}) > 1:
        return Form(with_system(_blank(0), task.system), [QUESTION])
    form = Form([], [])
    for first, *others in zip(*prompts, strict=True):
        if all(first == other for other in others):
            form.messages.append(first)
        else:
            form.messages.append({**first, "content": _blank(len(form.labels))})
            form.labels.append(_LABELS.get(first["role"], first["role"]))
    return form


def recorded_form(task: TaskRecord, episodes: Sequence[Mapping[str, Any]]) -> Form | None:
    """Return the form of a table that isn't at hand, if the saved episodes bear it out."""
    if not (task.columns and episodes) or task.tools:
        return None
    form = _table_form(ColumnMap(**task.columns), task.system or "", None)
    return form if all(map(form.prompt_of, episodes)) else None


def _table_form(columns: ColumnMap, system: str, own_system: str | None) -> Form:
    """`own_system` is what every row's system column says, or None if that varies."""
    names = list(dict.fromkeys(columns.prompt))
    labels = names if columns.template or len(names) > 1 else [QUESTION]
    if columns.system and own_system is None:
        names, labels = [columns.system, *names], [_LABELS["system"], *labels]
    row = {columns.system: own_system} | {name: _blank(n) for n, name in enumerate(names)}
    record = build_record(row, columns, "The question") or {}
    return Form(with_system(record["prompt"], system), labels)


def _blank(number: int) -> str:
    return f"\ue001{number}\ue001"
