"""Tell labels, whole replies and bare final answers apart, as a warm start treats each its way."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kit.rewards.answers import gold, references
from kit.tasks.data.columns import named
from kit.tasks.data.values import Record, cell_text
from kit.types import Demonstrates

LABEL_COLUMNS = (
    *("label", "label_text", "label_name", "category", "class", "classes", "class_name"),
    *("intent", "sentiment", "polarity", "emotion", "topic", "tag", "rating", "stars"),
)
_WORKINGS = (
    *("solution", "worked_solution", "reasoning", "rationale", "explanation", "cot"),
    *("response", "completion"),
)
_MOST_LABELS, _LONGEST_LABEL = 200, 60
_LOOKED_AT = 2000  # rows
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2}|[^\x00-\u2e7f]")  # no variable, and no LaTeX command
_CODE = re.compile(r"\d+([-/.:])\d+\1\d+")  # such as a date, which is copied and not worked out
_SENTENCE = 4  # words


def unwrapped(answer: Any) -> Any:
    """Return the accepted texts that verl, SQuAD or TriviaQA keep inside an object."""
    if isinstance(answer, list) and answer and all(_has(a, "text", "answer_start") for a in answer):
        return [one["text"] for one in answer]
    if _has(answer, "text", "answer_start"):
        return answer["text"]
    if _has(answer, "value", "aliases") and isinstance(answer["aliases"], list):
        return [answer["value"], *answer["aliases"]]
    is_verls = _has(answer, "target") and len(answer) == 1 and isinstance(answer["target"], list)
    return answer["target"] if is_verls else answer


def _has(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and all(key in value for key in keys)


def labels_in(values: Sequence[object]) -> tuple[str, ...]:
    """Return the different values, commonest first, if they are a small set that recurs."""
    counts = Counter(text for value in values if (text := cell_text(value).strip()))
    rare = sum(count == 1 for count in counts.values())
    few = 2 <= len(counts) <= min(_MOST_LABELS, counts.total() / 3) and rare <= counts.total() / 20
    if not few or max(map(len, counts)) > _LONGEST_LABEL:
        return ()
    return tuple(label for label, _ in counts.most_common())


def label_column(rows: Sequence[Record], columns: Sequence[str]) -> str:
    """Return the one column that is named like labels, or else the one that holds labels."""
    found = named(columns, LABEL_COLUMNS) or columns
    if len(found) > 1 or not named(found, LABEL_COLUMNS):
        found = [name for name in found if labels_in([row.get(name) for row in rows])]
    return found[0] if len(found) == 1 else ""


def labelled_text(rows: Sequence[Record], columns: Sequence[str]) -> str:
    """Return the one column of running text, which is what the labels of a table are about."""

    def is_text(name: str) -> bool:
        cells = [row.get(name) for row in rows[:_LOOKED_AT]]
        texts = {cell for cell in cells if isinstance(cell, str) and is_sentence(cell)}
        return len(texts) > len(cells) / 2

    found = list(filter(is_text, columns))
    return found[0] if len(found) == 1 else ""


def working_of(row: Record) -> str:
    """Return a worked solution that a row has beside its answer."""
    cells = (row[name] for name in named(row, _WORKINGS))
    texts = (cell.strip() for cell in cells if isinstance(cell, str) and is_sentence(cell))
    return next((text for text in texts if text != row["answer"]), "")


def is_sentence(text: str, words: int = _SENTENCE) -> bool:
    ideographs = len(re.findall(r"[^\x00-\u2e7f]", text))  # these scripts have no spaces
    return len(_WORD.findall(text)) - ideographs // 2 >= words


def kind_of(rows: Sequence[Record], labels: Sequence[str], column: str) -> Demonstrates:
    """Say what most of the answered rows hold. `column` is the name of the answers' column."""
    answered = [row for row in rows[:_LOOKED_AT] if row["answer"] is not None]

    def kind(row: Record) -> Demonstrates:
        text = references(row["answer"])[0]
        worked = working_of(row) or len(text) > len(gold(text)) + 20
        if worked or (not labels and (is_sentence(text) or text.startswith(("{", "[{")))):
            return "replies"
        if labels and (_WORD.search(text) or named([column], LABEL_COLUMNS)):
            return "labels"
        return "phrases" if _WORD.search(gold(text)) or _CODE.match(text) else "answers"

    return Counter(map(kind, answered)).most_common(1)[0][0] if answered else "answers"
