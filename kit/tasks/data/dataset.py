"""A task made from the user's own rows."""

from __future__ import annotations

import copy
import hashlib
import json
import random
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from kit import rewards
from kit.pictures import SHOWN, as_svg, pictures_in, without_pictures
from kit.rewards.answers import gold, references
from kit.tasks.data.answers import kind_of, labels_in, working_of
from kit.tasks.data.columns import Template, fields_of, named
from kit.tasks.data.marking import CHECKS, ChosenSimilarity, own_reward
from kit.tasks.data.messages import unusable_columns
from kit.tasks.data.picture_cells import picture_columns, with_pictures
from kit.tasks.data.records import ColumnMap, build_record, map_columns, prompt_text
from kit.tasks.data.splits import Order, question_id, row_id, split_records, wording_id
from kit.tasks.data.tables import read_table
from kit.tasks.data.values import Record, cell_text, json_value
from kit.tasks.questions import QuestionTask, check_reply
from kit.templating import render, shortened
from kit.types import KitError, Policy, Problem, Sample, Scripted

LONG_PROMPT_CHARS = 4000
RowIds = dict[str, set[str]]  # for each question, the rows that ask it


class DataWarning(UserWarning):
    """Something about the data that may not be what the user meant."""


def _listed(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"data row{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:5]))}{more}"


def _build(
    rows: Sequence[Record], column_map: ColumnMap, name: str, limit: int | None, ids: RowIds
) -> tuple[list[Record], list[str]]:
    """Return the usable rows, and a warning for each kind of doubtful one. Add them to `ids`."""
    kept, empty, long, unanswered = [], [], [], []
    for number, raw in enumerate(rows, 1):
        row = build_record(raw, column_map, f"{name}, row {number},")
        if row is None:
            if any(cell_text(value).strip() for value in raw.values()):
                empty.append(number)
            continue
        if len(prompt_text(row)) > (limit or LONG_PROMPT_CHARS):
            long.append(number)
            if limit:
                continue
        if row["answer"] is None:
            unanswered.append(number)
        kept.append(row)
        ids.setdefault(question_id(row), set()).add(row_id(raw, row, column_map))
    doubts = []
    used = column_map.answer, *column_map.pictures
    if unusable := [name for name in unusable_columns(rows) if name not in used]:
        doubts.append(
            f"The model reads only text and pictures that are here as files, so it can't use the "
            f"column(s) {', '.join(unusable)}. Rewards can still name them."
        )
    if empty:
        doubts.append(f"Left out because they have no prompt: {_listed(empty)}.")
    if long and limit:
        doubts.append(f"Left out because the prompt is over {limit:,} characters: {_listed(long)}.")
    elif long:
        doubts.append(
            f"Prompts of over {LONG_PROMPT_CHARS:,} characters, kept whole: {_listed(long)}. "
            "They are slow and may not fit the model; max_prompt_chars=N leaves them out."
        )
    if unanswered and len(unanswered) == len(kept):
        doubts.append(
            f"No answers were found (the columns are {', '.join(rows[0])}), so there is no "
            'accuracy. Pass answer="COLUMN", or answer="" and rewards of your own.'
        )
    elif unanswered:
        doubts.append(f"No answer, so not used to measure accuracy: {_listed(unanswered)}.")
    return kept, doubts


def _hides_answers(test: Sequence[Record], answers: Sequence[str]) -> bool:
    """A public test split often has no answers, or one stand-in such as -1 for them all."""
    seen = {cell_text(row["answer"]) for row in test} - {""}
    return not seen or (len(seen) == 1 < len(test) and seen.isdisjoint(answers))


def _has_alternatives(answer: object) -> bool:
    return isinstance(answer, list) and len(references(answer)) > 1


def _hold_out_only_numbers(splits: dict[str, list[Record]], name: str) -> list[str]:
    """Drop the held-out rows that a numeric check can't mark, or they would count as failures."""
    before = len(splits["test"])
    for split in ("validation", "test"):
        splits[split] = [r for r in splits[split] if rewards.numeric("", r["answer"]) is not None]
    if before and not splits["test"]:
        raise KitError(f'No held-out answer of {name} is a number. Leave out accuracy="numeric".')
    dropped = before - len(splits["test"])
    return [f"Left out {dropped} held-out row(s) whose answer isn't a number."] if dropped else []


def _check_options(accuracy: str, held_out: object, **counts: object) -> None:
    if accuracy not in CHECKS:
        raise KitError(f"accuracy={accuracy!r} is not one of: {', '.join(CHECKS)}.")
    if held_out is not None and not (isinstance(held_out, int | float) and 0 < held_out < 1e9):
        raise KitError(f"held_out={held_out!r} must be a share such as 0.2, or a count.")
    for name, value in counts.items():
        if value is not None and not (isinstance(value, int) and value > 0):
            raise KitError(f"{name}={value!r} must be a whole number above 0.")


class DatasetTask(QuestionTask):
    """Rows with a `prompt`, an `answer` and any other columns. docs/data.md has the options."""

    def __init__(
        self,
        source: Any,
        /,
        *,
        prompt: Template | None = None,
        answer: str | None = None,
        image: str | None = None,
        columns: Mapping[str, str] | None = None,
        system: str = "",
        reply: str = "",
        accuracy: str = "auto",
        held_out: float | None = None,
        max_new_tokens: int | None = None,
        max_prompt_chars: int | None = None,
        header: bool | None = None,
        sheet: str | None = None,
        subset: str | None = None,
        split: str | None = None,
    ) -> None:
        _check_options(
            accuracy, held_out, max_new_tokens=max_new_tokens, max_prompt_chars=max_prompt_chars
        )
        json_value([prompt, system, reply], "The prompt template, `system` or `reply`")
        said = [prompt, *fields_of(prompt)] if isinstance(prompt, str) else []
        wanted = [name for name in (*said, answer, *(columns or {}).values()) if name]
        table = read_table(source, wanted, header, sheet, subset, split)
        if not table.rows:
            raise KitError(f"{table.name} has no rows. Give each problem a row, below the header.")
        self.name = table.name if isinstance(source, str) else "dataset"
        self.system, self.reply = system, check_reply(reply)
        pictures = picture_columns(table.rows, table.folder, image, table.name)
        pictures = [name for name in pictures if not named([name], [answer or ""])]
        read = partial(with_pictures, columns=pictures, folder=table.folder, name=table.name)
        table = replace(table, rows=read(table.rows), held_out=read(table.held_out))
        self.column_map = map_columns(table, prompt, answer, columns or {}, pictures)
        self._row_ids: RowIds = {}
        how = self.column_map, table.name, max_prompt_chars, self._row_ids
        (rows, doubts), (given, more) = _build(table.rows, *how), _build(table.held_out, *how)
        doubts += [f"In the test split: {doubt}" for doubt in more]
        if not rows:
            raise KitError(f"{table.name} has no row with a usable prompt. {' '.join(doubts)}")
        answers = [cell_text(row["answer"]) for row in rows if row["answer"] is not None]
        if answers and _hides_answers(given, answers):
            given, doubts = [], [doubt for doubt in doubts if not doubt.startswith("In the test")]
        if answer == "":
            doubts = [doubt for doubt in doubts if "No answers" not in doubt]
        self.rows = rows + given
        self._to_split, self._accuracy = (rows, given, held_out), accuracy
        notes, dropped = self._split(self.row_of)
        doubts += dropped
        if any(_has_alternatives(row["answer"]) for row in self.rows):
            notes.append(
                "Answers that are lists of text are read as alternatives, and any one is right. "
                "To ask for the whole list, give it as JSON text."
            )
        check, remarks = own_reward(accuracy, self.splits["train"])
        self.notes = [*table.notes, *notes, *remarks, *doubts]
        self.rewards = (check,) if answers else ()
        if not answers or check.function is rewards.similarity:
            self.score_name = "similarity" if answers else "reward"
        lengths = sorted(map(len, answers)) or [0]
        self.max_new_tokens = max_new_tokens or min(
            1024, max(128, lengths[len(lengths) * 19 // 20] // 2)
        )
        self.guessed_max_new_tokens = 0 if max_new_tokens else self.max_new_tokens
        self.answer_labels = labels = labels_in(answers)
        self.demonstrates = kind_of(self.splits["train"], labels, self.column_map.answer)
        for doubt in doubts:
            warnings.warn(f"{table.name}: {doubt}", DataWarning, stacklevel=5)

    def _split(self, order: Order) -> tuple[list[str], list[str]]:
        """Divide the rows, and return notes and warnings about that."""
        self.splits, notes = split_records(*self._to_split, order)
        has_answers = any(row["answer"] is not None for row in self._to_split[0])
        numeric = self._accuracy == "numeric" and has_answers
        doubts = _hold_out_only_numbers(self.splits, self.name) if numeric else []
        content = json.dumps([self.system, self._accuracy, self.splits], sort_keys=True)
        self.fingerprint = hashlib.sha256(content.encode()).hexdigest()[:16]
        return notes, doubts

    def split_by_wording(self) -> DatasetTask:
        """Return the task with the splits that runs of formats 1 to 3 have."""
        other = copy.copy(self)
        other._split(wording_id)
        return other

    def row_of(self, record: Mapping[str, Any]) -> str:
        """Return a hash of a record's row, which no wording of its prompt changes."""
        return min(self._row_ids[question_id({**record})])

    def ids_of(self, record: Record) -> set[str]:
        """Return hashes of a record's question and of its rows. Either finds it after an edit."""
        return {question := question_id(record), *self._row_ids[question]}

    def size(self, split: str) -> int:
        return len(self.splits.get(split, ()))

    def problem(self, split: str, level: int, index: int) -> Problem:
        if not (rows := self.splits.get(split)):
            sizes = ", ".join(f"{len(rows)} {name}" for name, rows in self.splits.items())
            raise KitError(
                f"{self.name} has no `{split}` rows (it has {sizes}). "
                "Training needs at least three different prompts."
            )
        return Problem(split, level, index, rows[index % len(rows)])

    def solved(self, sample: Sample, scores: Mapping[str, float | None]) -> bool | None:
        """Free text can be good in other words than the answer's, so its success is unknown."""
        is_free_text = any(isinstance(reward, ChosenSimilarity) for reward in self.own_rewards)
        return None if is_free_text else super().solved(sample, scores)

    def demonstrate(self, env: Any, rng: random.Random, expert: bool) -> str | None:
        """A good reply is the row's worked solution, if it has one, ending in its answer."""
        problem, reply = env.problem, super().demonstrate(env, rng, expert)
        if self.score_name == "similarity":  # any other words would lower the mark
            return reply
        if not (expert and reply and (working := working_of(problem.data))):
            return reply
        if not self.reply and self.mark(problem, working) == 1:
            return working
        ending = self.phrase(problem.data["answer"], worked=False)
        whole = f"{working}\n{ending}" if self.reply else f"{working}\nThe answer is {ending}"
        return whole if self.mark(problem, whole) == 1 else None

    @cached_property
    def _commonest(self) -> str:
        answers = Counter(gold(row["answer"]) for row in self.splits["train"][:10_000])
        return next((answer for answer, _ in answers.most_common(2) if answer), "")

    def baselines(self) -> Mapping[str, Policy]:
        reply = self.phrase(self._commonest or None, worked=False)
        return {"commonest": Scripted(lambda env, rng: reply)} if reply else {}

    def as_read(self) -> list[Record]:
        """Return the rows in their source's order, less the columns copied to prompt and answer."""
        copied = {
            self.column_map.answer,
            *(self.column_map.prompt if len(self.column_map.prompt) == 1 else ()),
        }
        copied -= {"prompt", "answer"}
        return [{k: v for k, v in row.items() if k not in copied} for row in self.rows]

    def _summary(self) -> list[str]:
        train, validation, test = map(self.size, ("train", "validation", "test"))
        return [
            f"{self.name}: {len(self.rows):,} rows; {train:,} to train on, {validation:,} to "
            f"validate and {test:,} held out.",
            f"{self.column_map} Rewards can name: {', '.join(self.rows[0])}.",
            *self._labels(),
            *self.notes,
        ]

    def _labels(self) -> list[str]:
        if self.demonstrates != "labels":
            return []
        counts = Counter(cell_text(row["answer"]).strip() for row in self.rows)
        del counts[""]
        listed = [f"{shortened(label, 40)} ({count:,})" for label, count in counts.most_common(20)]
        more = f", and {len(counts) - len(listed)} more" * (len(counts) > len(listed))
        spellings: dict[str, list[str]] = {}
        for label, count in counts.most_common():
            spellings.setdefault(label.casefold(), []).append(f"{label!r} ({count:,})")
        return [
            f"Its {len(counts)} labels, with their rows: {', '.join(listed)}{more}.",
            *(
                f"{' and '.join(alike)} differ only in case, and are marked as one label. If they "
                "are one, spell them alike, so that the model is taught one spelling."
                for alike in spellings.values()
                if alike[1:]
            ),
        ]

    def _shown(self, count: int) -> list[tuple[str, str]]:
        pairs = ((prompt_text(row), cell_text(row["answer"])) for row in self.rows[:count])
        return [(shortened(without_pictures(p, SHOWN), 400), shortened(a, 400)) for p, a in pairs]

    def describe(self, count: int = 5) -> str:
        """Say what was read, and show the first rows."""
        shown = enumerate(self._shown(count), 1)
        rows = [
            f"\n{n}. prompt: {prompt!r}\n   answer: {answer!r}" for n, (prompt, answer) in shown
        ]
        return "\n".join([*self._summary(), *rows])

    def __repr__(self) -> str:
        return self.describe()

    def _repr_html_(self) -> str:
        pictures = [as_svg(pictures_in(row["prompt"]), 96) for row in self.rows[:5]]
        table = {"header": ("prompt", "answer"), "rows": self._shown(5), "pictures": pictures}
        return render("tasks/templates/table.html", summary=self._summary(), **table)
