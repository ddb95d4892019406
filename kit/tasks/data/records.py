"""Turn the rows of a table into records that have a `prompt` and an `answer`."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kit.messages import with_system, write_reply
from kit.pictures import PLACE, Picture, check_filled, placed
from kit.rewards.answers import references
from kit.rollout import text_of
from kit.tasks.data.answers import LABEL_COLUMNS, label_column, labelled_text, unwrapped
from kit.tasks.data.choices import choices_column, choices_in, counted_from, listed
from kit.tasks.data.columns import (
    PROMPTS,
    WEAK_PROMPTS,
    Template,
    bind,
    fields_of,
    fill,
    find,
    guess_answer,
    guess_prompt,
    named,
    value_at,
)
from kit.tasks.data.messages import messages_in, reply_in, tools_in
from kit.tasks.data.tables import Table
from kit.tasks.data.values import Record, cell_text, unpadded
from kit.tools.toolbox import with_tools
from kit.types import KitError, Message

_MOST_LISTED = 20  # labels in a question


def prompt_text(row: Mapping[str, Any]) -> str:
    prompt = row["prompt"]
    return prompt if isinstance(prompt, str) else text_of(prompt)


@dataclass(frozen=True)
class ColumnMap:
    """Which columns of a table make the prompt, the answer and the system message."""

    prompt: Sequence[str]
    answer: str
    template: Template | None
    fields: Mapping[str, str]  # each field of the template, and the column that fills it
    aliases: Mapping[str, str]  # each extra name that rewards may use, and its column
    system: str
    choices: str = ""  # the one of the prompt's columns that has a multiple choice's options
    first_choice: int | None = None  # the number of the first, if the answers are such numbers
    padded: bool = False  # whether the table gives each row's objects the fields of all rows
    pictures: Sequence[str] = ()  # the columns that hold them

    def __str__(self) -> str:
        used = dict.fromkeys([*self.pictures, *self.prompt])
        return f"Prompt: {' + '.join(used)}. Answer: {self.answer or 'none'}."


def map_columns(
    table: Table,
    prompt: Template | None,
    answer: str | None,
    aliases: Mapping[str, str],
    pictures: Sequence[str] = (),
) -> ColumnMap:
    """Follow what the user said, and go by the usual names for the rest."""
    columns = list(dict.fromkeys(name for row in table.rows for name in row))
    source, first = table.name, table.rows[0]
    aliases = dict(aliases)
    prompt = prompt or aliases.pop("prompt", None)
    answer = aliases.pop("answer", None) if answer is None else answer
    others = [name for name in columns if name not in pictures]
    is_question = isinstance(prompt, str) and " " in prompt and not named(columns, [prompt])
    if pictures and is_question and not fields_of(str(prompt)):
        prompt = _about(pictures, str(prompt))
    elif pictures and not prompt and not named(others, (*PROMPTS, *WEAK_PROMPTS)):
        if answer is None:
            answer = guess_answer(others, first, source) or label_column(table.rows, others)
            answer = answer or (others[0] if len(others) == 1 else "")
        prompt = _about(pictures, _question(table, answer and find(answer, columns, source)))
    if not prompt and columns in (["column1"], ["column1", "column2"]):
        lengths = [sum(len(cell_text(row.get(name))) for row in table.rows) for name in columns]
        if lengths[0] == max(lengths):
            prompt = "column1"
            answer = "".join(columns[1:]) if answer is None else answer
    if prompt and not isinstance(prompt, str):
        prompt = messages_in(list(prompt), "The prompt template")
        if prompt is None:
            raise KitError('`prompt` must be a column, a template such as "{A} {B}", or messages.')
    template, fields, choices = None, {}, ""
    if answer:
        answer = find(answer, columns, source)
    if not prompt and not named(columns, (*PROMPTS, *WEAK_PROMPTS)):
        others = [name for name in columns if name != answer]
        if answer or label_column(table.rows, others):
            prompt = labelled_text(table.rows, others)
    if not prompt:
        used = guess_prompt([name for name in columns if name != answer], source)
        if not isinstance(first.get(used[-1]), list):  # chat messages are a whole prompt
            choices = choices_column(table.rows, columns)
        used += [choices] * bool(choices)
    elif isinstance(prompt, str) and (prompt in columns or not fields_of(prompt)):
        used = [find(prompt, columns, source)]
    else:
        template, fields = prompt, bind(prompt, columns, source)
        if not (used := list(fields.values())):
            raise KitError(f"The prompt template names none of: {', '.join(columns)}.")
    rest = [name for name in columns if name not in (*used, *pictures)]
    if answer is None:
        # Beside a question or an instruction, a column such as `difficulty` only describes it.
        could_label = named(rest, LABEL_COLUMNS) if named(used, PROMPTS) else rest
        answer = guess_answer(rest, first, source) or label_column(table.rows, could_label)
    known = list(dict.fromkeys([*columns, "prompt", "answer"]))
    aliases = {new: find(old, known, source) for new, old in aliases.items()}
    system = next(iter(named(rest, ["system", "system_prompt"])), "")
    first_choice = counted_from(table.rows, choices, answer) if choices else None
    how = template, fields, aliases, system, choices, first_choice, table.padded, pictures
    return ColumnMap(used, answer, *how)


def _about(pictures: Sequence[str], question: str) -> str:
    """Return the template that asks one question about each row's pictures."""
    fields = "".join(f"{{{column}}}" for column in pictures)
    return question.replace(PLACE, fields, 1) if PLACE in question else fields + question


def _question(table: Table, answer: str) -> str:
    """Return what is asked about pictures that come with no question."""
    answers = {cell_text(value_at(row, answer)).strip() for row in table.rows} - {""}
    if not 2 <= len(answers) <= min(_MOST_LISTED, len(table.rows) / 2):
        return "What does this picture show?"
    labels = ", ".join(sorted(answers)).replace("{", "{{").replace("}", "}}")
    return f"Which of these does the picture show: {labels}?"


def _pictures(cell: Any) -> list[Picture]:
    return [one for one in (cell if isinstance(cell, list) else [cell]) if isinstance(one, Picture)]


def _prompt(row: Record, column_map: ColumnMap, where: str) -> str | list[Message]:
    cells = [value_at(row, column) for column in column_map.prompt]
    if column_map.template is None and len(cells) == 1:
        if messages := messages_in(cells[0], where):
            return messages
        if cells[0] and isinstance(cells[0], list | dict):
            raise KitError(
                f"{where} has the prompt {reprlib.repr(cells[0])}. Give text or chat messages, "
                f'or name a field of it, as prompt="{column_map.prompt[0]}.FIELD".'
            )
    texts = ["".join(_pictures(cell)) or cell_text(cell).strip() for cell in cells]
    if column_map.choices:
        texts[-1] = listed(choices_in(cells[-1])) or texts[-1] if any(texts[:-1]) else ""
    if column_map.template is None or not any(texts):
        return "\n".join(filter(None, texts))
    values = dict(zip(column_map.fields, texts, strict=True))
    if isinstance(column_map.template, str):
        return fill(column_map.template, values)
    return [{**m, "content": fill(m["content"], values)} for m in column_map.template]


def _answer(row: Record, column_map: ColumnMap, where: str) -> Any:
    answer = value_at(row, column_map.answer)
    if column_map.first_choice is not None and (said := cell_text(answer)).isdecimal():
        labels = dict(enumerate(choices_in(row.get(column_map.choices)), column_map.first_choice))
        return labels.get(int(said))
    return reply_in(unwrapped(unpadded(answer) if column_map.padded else answer), where)


def _ends_with_reply(prompt: list[Message], answer: Any, column_map: ColumnMap) -> bool:
    """Tell a whole reply from a prefill, which is the beginning of one for the model to go on with.

    As in TRL, a prefill is in `prompt`, and whole conversations are in other columns.
    """
    if prompt[-1]["role"] != "assistant":
        return False
    said, expected = prompt[-1]["content"].strip(), cell_text(answer).strip()
    if isinstance(column_map.template, list):
        return bool(fields_of(column_map.template[-1]["content"])) and expected in said
    return said in ("", expected) or not (
        column_map.answer and named(column_map.prompt, ["prompt"])
    )


def build_record(row: Record, column_map: ColumnMap, where: str) -> Record | None:
    """Return the row with its `prompt` and `answer`, or None if it has no prompt."""
    prompt = _prompt(row, column_map, where)
    answer = _answer(row, column_map, where) if column_map.answer else None
    if isinstance(prompt, list) and _ends_with_reply(prompt, answer, column_map):
        # A conversation for fine-tuning ends with the reply, which the model must not be shown.
        answer = write_reply(prompt[-1]) if answer is None else answer
        prompt = prompt[:-1]
    if not prompt:
        return None
    if isinstance(prompt, str) and (system := cell_text(row.get(column_map.system))):
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    if pictures := [p for column in column_map.pictures for p in _pictures(row.get(column))]:
        try:
            prompt = placed(with_system(prompt, ""), pictures)
        except KitError as error:
            raise KitError(f"{where} can't be used. {error}") from None
    if isinstance(prompt, list):
        check_filled(prompt, where)
    if tools := tools_in(row):
        prompt = with_tools(with_system(prompt, ""), tools)
    if not isinstance(answer, list | dict):
        answer = cell_text(answer).strip() or None
    elif not references(answer):
        answer = None
    built = {"prompt": prompt, "answer": answer}
    built |= {name: value for name, value in row.items() if name not in built}
    return built | {new: value_at(built, old) for new, old in column_map.aliases.items()}
