"""Turn a table into rows with a `prompt` and an `answer`, and split them."""

from __future__ import annotations

import hashlib
import json
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kit.rollout import text_of
from kit.tasks.data import columns as names
from kit.tasks.data.columns import Template
from kit.tasks.data.tables import Row, Table, Typed
from kit.types import KitError, Message


def cell_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return value.text if isinstance(value, Typed) else json.dumps(value, ensure_ascii=False)


def prompt_text(row: Mapping[str, Any]) -> str:
    prompt = row["prompt"]
    return prompt if isinstance(prompt, str) else text_of(prompt)


@dataclass(frozen=True)
class Recipe:
    """Where a row's prompt and answer come from. `fields` maps a template's fields to columns."""

    prompt: Sequence[str]
    answer: str
    template: Template | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    system: str = ""

    def __str__(self) -> str:
        return f"Prompt: {' + '.join(self.prompt)}. Answer: {self.answer or 'none'}."


def choose_recipe(
    table: Table, prompt: Template | None, answer: str | None, aliases: Mapping[str, str]
) -> Recipe:
    """Follow what the user said, and go by the usual names for the rest."""
    columns = list(dict.fromkeys(name for row in table.rows for name in row))
    source, first = table.name, table.rows[0]
    aliases = dict(aliases)
    prompt = prompt or aliases.pop("prompt", None)
    answer = aliases.pop("answer", None) if answer is None else answer
    if not prompt and columns in (["column1"], ["column1", "column2"]):
        lengths = [sum(len(cell_text(row.get(name))) for row in table.rows) for name in columns]
        if lengths[0] == max(lengths):
            prompt = "column1"
            answer = "".join(columns[1:]) if answer is None else answer
    if prompt and not isinstance(prompt, str):
        prompt = names.messages_in(list(prompt), "The prompt template")
        if prompt is None:
            raise KitError('`prompt` must be a column, a template such as "{A} {B}", or messages.')
    template, fields = None, {}
    if answer:
        answer = names.find(answer, columns, source)
    if not prompt:
        used = names.guess_prompt([name for name in columns if name != answer], source)
    elif isinstance(prompt, str) and (prompt in columns or not names.fields_of(prompt)):
        used = [names.find(prompt, columns, source)]
    else:
        template, fields = prompt, names.bind(prompt, columns, source)
        if not (used := list(fields.values())):
            raise KitError(f"The prompt template names none of: {', '.join(columns)}.")
    rest = [name for name in columns if name not in used]
    if answer is None:
        answer = names.guess_answer(rest, first, source)
    known = list(dict.fromkeys([*columns, "prompt", "answer"]))
    aliases = {new: names.find(old, known, source) for new, old in aliases.items()}
    system = next(iter(names.named(rest, ["system", "system_prompt"])), "")
    return Recipe(used, answer, template, fields, aliases, system)


def _prompt(row: Row, recipe: Recipe, where: str) -> str | list[Message]:
    cells = [names.value_at(row, column) for column in recipe.prompt]
    if recipe.template is None and len(cells) == 1:
        if messages := names.messages_in(cells[0], where):
            return messages
        if cells[0] and isinstance(cells[0], list | dict):
            raise KitError(
                f"{where} has the prompt {reprlib.repr(cells[0])}. Give text or chat messages, "
                f'or name a field of it, as prompt="{recipe.prompt[0]}.FIELD".'
            )
    texts = [cell_text(cell).strip() for cell in cells]
    if recipe.template is None or not any(texts):
        return "\n".join(filter(None, texts))
    values = dict(zip(recipe.fields, texts, strict=True))
    if isinstance(recipe.template, str):
        return names.fill(recipe.template, values)
    return [{**m, "content": names.fill(m["content"], values)} for m in recipe.template]


def build_row(row: Row, recipe: Recipe, where: str) -> Row | None:
    """Return the row with its `prompt` and `answer`, or None if it has no prompt."""
    prompt = _prompt(row, recipe, where)
    answer = names.value_at(row, recipe.answer) if recipe.answer else None
    if isinstance(answer, list) and answer and isinstance(answer[-1], dict):
        answer = answer[-1].get("content", answer)
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        # A conversation for fine-tuning ends with the reply, which the model must not be shown.
        answer = prompt[-1]["content"] if answer is None else answer
        prompt = prompt[:-1]
    if not prompt:
        return None
    if isinstance(prompt, str) and (system := cell_text(row.get(recipe.system))):
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    if not isinstance(answer, list | dict):
        answer = cell_text(answer).strip() or None
    built = {"prompt": prompt, "answer": answer}
    built |= {name: value for name, value in row.items() if name not in built}
    return built | {new: names.value_at(built, old) for new, old in recipe.aliases.items()}


def _by_prompt(rows: Sequence[Row]) -> dict[bytes, list[Row]]:
    """Group rows whose prompts differ only in case and spacing, in an order set by their hash."""
    groups: dict[bytes, list[Row]] = {}
    for row in rows:
        text = " ".join(unicodedata.normalize("NFKC", prompt_text(row)).casefold().split())
        groups.setdefault(hashlib.sha256(text.encode(errors="replace")).digest(), []).append(row)
    return dict(sorted(groups.items()))


def split_rows(
    rows: Sequence[Row], given: Sequence[Row], held_out: float | None
) -> tuple[dict[str, list[Row]], list[str]]:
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
