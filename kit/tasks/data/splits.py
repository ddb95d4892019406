"""Divide records into training, validation and test splits that share no question."""

from __future__ import annotations

import hashlib
import unicodedata
from collections.abc import Sequence

from kit.tasks.data.records import cell_text, prompt_text
from kit.tasks.data.tables import Record
from kit.types import KitError


def _by_prompt(rows: Sequence[Record]) -> dict[bytes, list[Record]]:
    """Group rows whose prompts differ only in case and spacing, in an order set by their hash."""
    groups: dict[bytes, list[Record]] = {}
    for row in rows:
        text = " ".join(unicodedata.normalize("NFKC", prompt_text(row)).casefold().split())
        groups.setdefault(hashlib.sha256(text.encode(errors="replace")).digest(), []).append(row)
    return dict(sorted(groups.items()))


def split_rows(
    rows: Sequence[Record], given: Sequence[Record], held_out: float | None
) -> tuple[dict[str, list[Record]], list[str]]:
    """Split so that no prompt is in two splits. `given` is the source's own test split."""
    groups, test = _by_prompt(rows), _by_prompt(given)
    notes = []
    if repeats := len(rows) - len(groups):
        clashes = sum(len({cell_text(r["answer"]) for r in g}) > 1 for g in groups.values())
        notes.append(
            f"{repeats:,} row(s) repeat a prompt; each prompt stays within one split."
            + (f" {clashes:,} prompt(s) have more than one answer." if clashes else "")
        )
    if leaked := [groups.pop(key) for key in test if key in groups]:
        notes.append(f"Left out {len(leaked):,} training prompt(s) that the test split has too.")
    # Accuracy can be measured only where there is an answer.
    keys = [k for k, g in groups.items() if g[0]["answer"] is not None] or list(groups)
    total = len(keys)
    if held_out is None:
        count = min(1000, total - 1, max(1, total // 10, min(64, total // 5)))
    else:
        count = int(held_out) if held_out >= 1 else max(1, round(total * held_out))
        if count >= total and not test:
            raise KitError(f"held_out={held_out} leaves none of the {total} prompts to train on.")
    if test:
        count, test = 0, dict(list(test.items())[: int(held_out or 0) or None])
    else:
        test = {key: groups.pop(key) for key in keys[:count]}
    checks = max(0, min(200, len(groups) - 1, max(1, total // 20)))
    validation = [groups.pop(key)[0] for key in keys[count : count + checks]]
    splits = {
        "train": [row for group in groups.values() for row in group],
        "validation": validation,
        "test": [group[0] for group in test.values()],
    }
    return splits, notes
