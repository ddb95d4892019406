"""Divide records into training, validation and test splits that share no question or picture."""

from __future__ import annotations

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from kit.pictures import pictures_in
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
    for picture in pictures_in(record["prompt"]):
        prompt = prompt.replace(picture, picture.pixels)
    return _digest(prompt)


def row_id(row: Record, record: Record, columns: ColumnMap) -> str:
    """Identify a row of the source by its cells, so that no wording of the prompt moves it."""
    if pictures := pictures_in(record["prompt"]):
        return min(picture.pixels for picture in pictures)
    if columns.template is None and messages_in(row.get(columns.prompt[0]), "A row"):
        return question_id(record)  # a conversation, whose system message may be reworded
    cells = (cell_text(cell).strip() for name, cell in row.items() if name != columns.answer)
    return _digest("\n".join(sorted(filter(None, cells), key=_digest)))


def wording_id(record: Record) -> str:
    return _digest(prompt_text(record))


def _relatives(records: Sequence[Record]) -> Order:
    """Return what is the same for records that share a question, or are linked by pictures."""
    shown = [[picture.pixels for picture in pictures_in(record["prompt"])] for record in records]
    if not any(shown):
        return question_id
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet(chain(*shown))
    for pictures in shown:
        for other in pictures[1:]:
            linked.merge(pictures[0], other)

    def key(record: Record) -> str:
        pictures = pictures_in(record["prompt"])
        return linked[pictures[0].pixels] if pictures else question_id(record)

    return key


def _grouped(records: Sequence[Record], order: Order, key: Order) -> dict[str, list[Record]]:
    """Hashes set the order of the groups, so the file's doesn't."""
    groups: dict[str, list[Record]] = {}
    for record in sorted(records, key=order):
        groups.setdefault(key(record), []).append(record)
    return groups


def _once_each(groups: Iterable[Sequence[Record]]) -> list[Record]:
    """Return the first record that asks each question."""
    first: dict[str, Record] = {}
    for record in chain(*groups):
        first.setdefault(question_id(record), record)
    return list(first.values())


def _held_out_count(held_out: float | None, total: int) -> int:
    if held_out is None:
        return min(1000, total - 1, max(1, total // 10, min(64, total // 5)))
    return int(held_out) if held_out >= 1 else max(1, round(total * held_out))


def split_records(
    records: Sequence[Record], own_test: Sequence[Record], held_out: float | None, order: Order
) -> tuple[dict[str, list[Record]], list[str]]:
    """Return the splits, and notes for the user. `own_test` is the source's own test split."""
    key, notes = _relatives([*records, *own_test]), []
    groups, tests = _grouped(records, order, key), _grouped(own_test, order, key)
    asked = groups if key is question_id else _grouped(records, order, question_id)
    if len(groups) < 3 <= len(asked):
        raise KitError(
            "Nearly all rows share a picture, and no picture may be both trained and tested on. "
            "Leave out the picture that they share."
        )
    if repeats := len(records) - len(asked):
        clashes = sum(len({cell_text(r["answer"]) for r in g}) > 1 for g in asked.values())
        notes.append(
            f"{repeats:,} row(s) repeat a question; each question stays within one split."
            + (f" {clashes:,} question(s) have more than one answer." if clashes else "")
        )
    if leaked := [groups.pop(name) for name in tests if name in groups]:
        notes.append(f"Left out {len(leaked):,} training question(s) that the test split has too.")

    # Accuracy can be measured only where there is an answer, so only such rows are held out.
    keys = [name for name, group in groups.items() if group[0]["answer"] is not None] or list(
        groups
    )
    if tests:
        answered = [[r for r in group if r["answer"] is not None] for group in tests.values()]
        chosen = list(filter(None, answered)) or list(tests.values())
        count, test = 0, _once_each(chosen[: int(held_out or 0) or None])
    else:
        count = _held_out_count(held_out, len(keys))
        if count >= len(keys) and held_out:
            raise KitError(
                f"held_out={held_out} leaves none of the {len(keys)} questions to train on."
            )
        test = _once_each(map(groups.pop, keys[:count]))
    to_validate = max(0, min(200, len(groups) - 1, max(1, len(keys) // 20)))
    validation = _once_each(map(groups.pop, keys[count : count + to_validate]))
    train = [record for group in groups.values() for record in group]
    return {"train": train, "validation": validation, "test": test}, notes
