"""Work out which columns hold the prompt and the answer, and build rows from them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kit.types import KitError, Message

PROMPTS = ("prompt", "question", "problem", "instruction", "query", "messages", "conversations")
WEAK_PROMPTS = ("input", "text", "task", "q")
CONTEXTS = ("body", "context", "passage", "story")
ANSWERS = ("answer", "final_answer", "correct_answer", "ground_truth", "gold", "target", "expected")
WEAK_ANSWERS = (
    "solution",
    "label",
    "output",
    "expected_output",
    "response",
    "completion",
    "reference",
    "result",
    "answer_key",
    "a",
)
USUAL = frozenset((*PROMPTS, *WEAK_PROMPTS, *CONTEXTS, *ANSWERS, *WEAK_ANSWERS))

# A brace after a LaTeX command, as in \boxed{x}, is text unless it names a column.
_FIELD = re.compile(r"\{\{|\}\}|(\\[A-Za-z]+)?\{([^\W\d][\w .-]*)\}")

Template = str | Sequence[Message]


def key_of(name: str) -> str:
    """Reduce `Final Answer`, `final-answers` and `FinalAnswer` to one spelling."""
    key = re.sub(r"[\W_]+", "", name).casefold()
    return key.removesuffix("s") if len(key) > 3 else key


def named(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    keys = {key_of(name) for name in names}
    return [column for column in columns if key_of(column) in keys]


def find(name: str, columns: Sequence[str], source: str) -> str:
    """Return the column that the user means. `a.b` is the field `b` of the column `a`."""
    if name in columns:
        return name
    if len(found := named(columns, [name])) == 1:
        return found[0]
    head, dot, rest = name.partition(".")
    if dot and (found := named(columns, [head])):
        return f"{found[0]}.{rest}"
    raise KitError(f"{source} has no column `{name}`. Its columns are: {', '.join(columns)}.")


def value_at(row: Mapping[str, Any], column: str) -> Any:
    if column in row:
        return row[column]
    head, dot, rest = column.partition(".")
    return value_at(row[head], rest) if dot and isinstance(row.get(head), Mapping) else None


def _only(role: str, tiers: Sequence[Sequence[str]], columns: Sequence[str], source: str) -> str:
    for names in tiers:
        if len(found := named(columns, names)) > 1:
            raise KitError(
                f"{source} has the columns {', '.join(columns)}. Which is the {role}: "
                f'{" or ".join(found)}? Pass {role}="{found[0]}" (or --{role} {found[0]}).'
            )
        if found:
            return found[0]
    return ""


def guess_prompt(columns: Sequence[str], source: str) -> list[str]:
    """Return the columns that make the prompt, in reading order."""
    main = _only("prompt", [["prompt"], PROMPTS, WEAK_PROMPTS], columns, source)
    if not main:
        raise KitError(
            f"{source} has the columns {', '.join(columns)}. Which is the prompt?\n"
            'Pass prompt="COLUMN" or a template such as prompt="{A} {B}", and answer="COLUMN" '
            "(or --prompt and --answer). If that first row is data, pass header=False."
        )
    if named([main], ["instruction"]):
        return [*named(columns, CONTEXTS), main, *named(columns, ["input"])]
    if named([main], ["question", "query", "q"]):
        return [*named(columns, (*CONTEXTS, "text") if key_of(main) != "q" else CONTEXTS), main]
    return [main]


def guess_answer(columns: Sequence[str], first: Mapping[str, Any], source: str) -> str:
    if found := _only("answer", [["answer"], ANSWERS, WEAK_ANSWERS], columns, source):
        return found
    nested = "reward_model.ground_truth"
    return nested if value_at(first, nested) is not None else ""


def fields_of(template: str) -> list[str]:
    return [match[2] for match in _FIELD.finditer(template) if match[2]]


def bind(template: Template, columns: Sequence[str], source: str) -> dict[str, str]:
    """Map each `{field}` of a template to its column."""
    texts = [template] if isinstance(template, str) else [m["content"] for m in template]
    return {
        match[2]: find(match[2], columns, source)
        for text in texts
        for match in _FIELD.finditer(text)
        if match[2] and (not match[1] or named(columns, [match[2]]))
    }


def fill(template: str, values: Mapping[str, str]) -> str:
    def piece(match: re.Match[str]) -> str:
        if match[2] is None:
            return match[0][0]
        if match[2] not in values:
            return match[0]
        return f"{match[1]}{{{values[match[2]]}}}" if match[1] else values[match[2]]

    return _FIELD.sub(piece, template)
