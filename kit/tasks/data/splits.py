"""Divide records into training, validation and test splits that share no question."""

from __future__ import annotations

import hashlib
import unicodedata
from collections.abc import Callable, Sequence

from kit.rollout import text_of
from kit.tasks.data.messages import messages_in
from kit.tasks.data.records import ColumnMap, prompt_text
from kit.tasks.data.values import Record, cell_text
from kit.types import KitError

Order = Callable[[Record], str]


def _digest(text: str) -> str:
    """Hash text, ignoring differences of case and spacing."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def question_id(record: Record) -> str:
    """Identify what a record asks, whichever system message comes with it."""
    prompt = record["prompt"]
    if not isinstance(prompt, str):
        prompt = text_of([message for message in prompt if message["role"] != "system"] or prompt)
    return _digest(prompt)


def row_id(row: Record, record: Record, columns: ColumnMap) -> str:
    """Identify a row of the source by its cells, so that no wording of the prompt moves it."""
    if columns.template is None and messages_in(row.get(columns.prompt[0]), "A row"):
        return question_id(record)  # a conversation, whose system message may be reworded
    cells = (cell_text(cell).strip() for name, cell in row.items() if name != columns.answer)
    return _digest("\n".join(sorted(filter(None, cells), key=_digest)))


def wording_id(record: Record) -> str:
    return _digest(prompt_text(record))


def _by_question(records: Sequence[Record], order: Order) -> dict[str, list[Record]]:
    """Group records by question. Hashes set the order, so the file's doesn't."""
    groups: dict[str, list[Record]] = {}
    for record in sorted(records, key=order):
        groups.setdefault(question_id(record), []).append(record)
    return groups


def _held_out_count(held_out: float | None, total: int) -> int:
    if held_out is None:
        return min(1000, total - 1, max(1, total // 10, min(64, total // 5)))
    return int(held_out) if held_out >= 1 else max(1, round(total * held_out))


def split_records(
    records: Sequence[Record], own_test: Sequence[Record], held_out: float | None, order: Order
) -> tuple[dict[str, list[Record]], list[str]]:
    """Return the splits, and notes for the user. `own_test` is the source's own test split."""
    groups, tests, notes = _by_question(records, order), _by_question(own_test, order), []
    if repeats := len(records) - len(groups):
        clashes = sum(len({cell_text(r["answer"]) for r in g}) > 1 for g in groups.values())
        notes.append(
            f"{repeats:,} row(s) repeat a question; each question stays within one split."
            + (f" {clashes:,} question(s) have more than one answer." if clashes else "")
        )
    if leaked := [groups.pop(key) for key in tests if key in groups]:
        notes.append(f"Left out {len(leaked):,} training question(s) that the test split has too.")

    # Accuracy can be measured only where there is an answer, so only such rows are held out.
    keys = [key for key, group in groups.items() if group[0]["answer"] is not None] or list(groups)
    if tests:
        answered = [[r for r in group if r["answer"] is not None] for group in tests.values()]
        chosen = list(filter(None, answered)) or list(tests.values())
        count, test = 0, [group[0] for group in chosen[: int(held_out or 0) or None]]
    else:
        count = _held_out_count(held_out, len(keys))
        if count >= len(keys) and held_out:
            raise KitError(
                f"held_out={held_out} leaves none of the {len(keys)} questions to train on."
            )
        test = [groups.pop(key)[0] for key in keys[:count]]
    to_validate = max(0, min(200, len(groups) - 1, max(1, len(keys) // 20)))
    validation = [groups.pop(key)[0] for key in keys[count : count + to_validate]]
    train = [record for group in groups.values() for record in group]
    return {"train": train, "validation": validation, "test": test}, notes
