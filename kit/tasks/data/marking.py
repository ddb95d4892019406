"""Chooses how a table's replies are marked: right or wrong, or by similarity for free text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from statistics import fmean

from kit import rewards
from kit.display import setting_here
from kit.rewards.answers import gold
from kit.tasks.data.answers import is_sentence
from kit.tasks.data.records import prompt_text
from kit.tasks.data.values import Record
from kit.types import Reward

CHECKS = {
    "auto": rewards.accuracy,
    "exact": rewards.exact,
    "numeric": rewards.numeric,
    "mathematical": rewards.mathematical,
    "similarity": rewards.similarity,
}
_READ, _COMPARED = 200, 25  # rows
_FEWEST_WORDS, _WORDS_PER_SYMBOL = 6, 20
_ONE_SENTENCE = 160  # characters; longer texts on one subject are alike without being copies
_SYMBOL = re.compile(r"[=_<>{}\[\]]|\w\(|\S \* |\(\*\)|^\s*SELECT ")
_SENTENCE_END = re.compile(r"\n|(?<=[.:?!])\s|(?<=[。：？！])")
# Medians on real tables: a copy of the prompt scores 0.89 on JFLEG's corrections and 0.77 on
# ASSET's simplifications. The nearest other answer scores 0.45 on DialogSum and 0.52 on E2E.
_LIKE_PROMPT, _LIKE_ANOTHER = 0.85, 0.67


class ChosenSimilarity(Reward):
    """The reward that `accuracy="auto"` chose, which nobody asked for by name."""


def own_reward(accuracy: str, training: Sequence[Record]) -> tuple[Reward, list[str]]:
    """Return the table's own reward, and a note on any choice that `auto` had to make."""
    rows = [row for row in training if row["answer"] is not None]
    if accuracy != "auto" or not _are_prose(rows):
        return Reward(CHECKS[accuracy]), []
    if _are_near_copies(rows):
        return Reward(rewards.accuracy), [
            "The answers differ little from their prompts or from one another, so a reply is right "
            f"only with the same words. For part marks, set {setting_here('accuracy')} to "
            '"similarity".'
        ]
    return ChosenSimilarity(rewards.similarity), [
        "The answers are free text, so a reply earns part marks for its similarity to the answer. "
        f'To ask for the same words, set {setting_here("accuracy")} to "exact".'
    ]


def _are_prose(rows: Sequence[Record]) -> bool:
    """Whether most answers are sentences of their own, and not labels, code or final answers."""
    answers = [gold(row["answer"]) for row in rows[:_READ]]
    return sum(map(_is_prose, set(answers))) > len(answers) / 2


def _is_prose(text: str) -> bool:
    symbols = len(_SYMBOL.findall(text))
    is_structure = text.startswith(("{", "[", "<", "```"))
    return not is_structure and is_sentence(text, max(_FEWEST_WORDS, symbols * _WORDS_PER_SYMBOL))


def _are_near_copies(rows: Sequence[Record]) -> bool:
    """Whether most answers are so like their prompt, or one another, that a wrong one is too.

    Corrections and extracts are, and so is one sentence with a different fact in each row.
    """
    copied = [_is_from_prompt(prompt_text(row), gold(row["answer"])) for row in rows[:_READ]]
    answers = {gold(row["answer"]) for row in rows[:_COMPARED]}
    alike = [len(a) <= _ONE_SENTENCE and _is_like(a, answers - {a}, _LIKE_ANOTHER) for a in answers]
    return max(fmean(copied), fmean(alike)) > 0.5


def _is_from_prompt(prompt: str, answer: str) -> bool:
    folded = prompt.casefold()
    if all(word in folded for word in re.findall(r"\w+", answer.casefold())):
        return True
    pieces = {prompt, *prompt.splitlines(), prompt.partition(": ")[2], *_SENTENCE_END.split(prompt)}
    return _is_like(answer, pieces, _LIKE_PROMPT)


def _is_like(answer: str, texts: set[str], least: float) -> bool:
    of_its_size = (text for text in texts if len(answer) / 2 < len(text) < len(answer) * 2)
    return any((rewards.similarity(text, answer) or 0) >= least for text in of_its_size)
