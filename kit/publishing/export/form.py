"""The prompt of a one-question task, with blanks for what differs between its problems."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kit.rollout import first_prompt
from kit.tasks.data.records import build_record
from kit.types import Message, Task, with_system

_BLANK = re.compile("\ue001(\\d+)\ue001")
QUESTION = "Question"
_LABELS = {"system": "System message", "user": QUESTION, "assistant": "Reply"}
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

    def values_in(self, prompt: list[Message], text: Callable[[list[Message]], str]) -> list[str]:
        """Return what to type for a prompt, or nothing if the form can't make that prompt."""
        parts = pieces(text(self.messages))
        pattern = "".join(re.escape(part) if isinstance(part, str) else "(.*?)" for part in parts)
        if not (match := re.fullmatch(pattern, text(prompt), re.DOTALL)):
            return []
        found = dict(zip(parts[1::2], match.groups(), strict=True))
        return [found.get(number, "") for number in range(len(self.labels))]


def pieces(text: str) -> list[str | int]:
    """Split a text into its fixed parts, and between them the numbers of its blanks."""
    return [int(part) if n % 2 else part for n, part in enumerate(_BLANK.split(text))]


def form_of(task: Task) -> Form:
    """A table's prompt template gets a blank for each column, and other tasks for each message."""
    labels: list[str] = []

    def blank(label: str) -> str:
        labels.append(label)
        return f"\ue001{len(labels) - 1}\ue001"

    count = min(_COMPARED, task.size("train") or _COMPARED)
    problems = [task.problem("train", 0, index) for index in range(count)]
    problems.append(task.problem("test", 0, 0))  # so that a lone training row isn't a fixed part
    if (columns := getattr(task, "column_map", None)) and columns.template:
        row = {}
        if columns.system:
            first, *others = dict.fromkeys(str(p.data.get(columns.system) or "") for p in problems)
            row[columns.system] = blank(_LABELS["system"]) if others else first
        row |= {column: blank(column) for column in dict.fromkeys(columns.prompt)}
        record = build_record(row, columns, "The question") or {}
        return Form(with_system(record["prompt"], task.system), labels)

    prompts = [first_prompt(task, problem) for problem in problems]
    if len({tuple(message["role"] for message in prompt) for prompt in prompts}) > 1:
        return Form(with_system(blank(QUESTION), task.system), labels)
    messages = [
        first
        if all(first == other for other in others)
        else {**first, "content": blank(_LABELS.get(first["role"], first["role"]))}
        for first, *others in zip(*prompts, strict=True)
    ]
    return Form(messages, labels)
