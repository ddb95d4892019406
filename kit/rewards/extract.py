"""Find the one answer that a reply commits to."""

from __future__ import annotations

import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

from kit.messages import answer_of
from kit.rewards.formats import parse_json
from kit.rewards.quantities import NEGATION, number, plain_maths

_TAGGED = re.compile(r"(?is)<answer>((?:(?!<answer>).)*?)</answer>")
_FENCED = re.compile(r"(?s)```(?:[\w+-]*[ \t\r]*\n|(?i:sql|json) )?(.*?)```")
_WIDEST_FENCE = re.compile(r"(?s)```(?i:json)?(.*)```")
_HASHES = re.compile(r"(?m)(?<!#)####(?!#)[ \t]*(\S.*)$")
_STATED = re.compile(r"(?im)\banswer(?:\*\*)?(?: is\b:?|:)(?:\*\*)?\s*(\S.*?)(?=\.\s|$)")
# The words around a mark can take it back: "not \boxed{5}", "\boxed{5} or 6".
_WITHDRAWN = re.compile(
    rf"(?i){NEGATION}(?:\\\()?(?:\\boxed|answer is)"
    r"|\\boxed\{[^{}]*\}\$?,? or (?:maybe )?\$?\d"
)
REASON = re.compile(r"(?is)(?:[,;]?\s+|\s*[(–—-]\s*)(?:because|since)\b.*|, (?:as|which) .*")
_SECOND_THOUGHT = re.compile(
    r"(?:\b(?i:or|actually|maybe|perhaps|rather|wait)\b[^.\n]{0,20}?)(?<!\w)\(?[A-HJ]\b(?! [a-z])"
)
_CHOICE = re.compile(r"(?s)(?i:option |choice )?\(?([A-J]|[a-j](?=\)))(?:[).:]|$| - )\**\s*(.*)")
_SECOND_CHOICE = re.compile(r"(?<!\w)(?:[A-Ja-j]\)|[A-J][.:] )|\b(?:or|and) \(?[A-J]\b|\n")


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def normalise(text: str) -> str:
    """Drop letter case, extra spaces, wrapping quotes or emphasis, and a final `.` or `!`."""
    plain = " ".join(unicodedata.normalize("NFKC", plain_maths(text)).casefold().split())
    # After a digit, `!` may be a factorial.
    plain = re.sub(r"(?<=[^\d!])!+(?=[\"'`*]*$)", "", plain)
    return plain.rstrip(".。").strip("\"'`* ").rstrip(".。") or plain


def _boxed(text: str) -> list[str]:
    found, end = [], 0
    for opening in re.finditer(r"\\boxed\s*\{", text):
        if opening.start() < end:
            continue
        depth = 1
        for end in range(opening.end(), len(text)):
            depth += {"{": 1, "}": -1}.get(text[end], 0)
            if depth == 0:
                # In a box, `!` is a factorial. The braces tell it from an exclamation mark.
                found.append(re.sub(r"^(\d+)!$", r"{\1}!", text[opening.end() : end]))
                break
    return found


def _hashed(text: str) -> list[str]:
    # Markdown headings look the same, but are followed by more text and hold words.
    return [
        match[1]
        for match in _HASHES.finditer(text)
        if not text[match.end() :].strip() or number(match[1]) is not None
    ]


def _stated(text: str) -> list[str]:
    """Return what follows each "the answer is", without any reason that is given for it."""
    found = _STATED.findall(text)
    return [one if _SECOND_THOUGHT.search(one) else REASON.sub("", one) or one for one in found]


def final_answer(reply: str, with_reason: bool = False) -> tuple[str, bool] | None:
    """Return the answer and whether it was marked as one, or None if the reply gives several."""
    text, marked = answer_of(reply), False
    stated = _STATED.findall if with_reason else _stated
    for find in (_TAGGED.findall, _boxed, _hashed, stated):
        if found := find(text):
            values = {normalise(one) if (value := number(one)) is None else value for one in found}
            if len(values) > 1 or (find in (_boxed, stated) and _WITHDRAWN.search(text)):
                return None
            text, marked = found[-1], True
    return text.strip(), marked


def code_blocks(reply: str) -> list[str]:
    """Return the fenced blocks of a reply's answer, or the whole answer if it has none."""
    text = answer_of(reply)
    text = (_TAGGED.findall(text) or [text])[-1]
    return [block.strip() for block in _FENCED.findall(text) or [text]]


def json_in(reply: str) -> Any:
    """Return the JSON that a reply gives, or raise ValueError.

    The whole text is tried before any mark in it, since a JSON string may hold a fence or a tag.
    """
    answer = answer_of(reply)
    fenced = [*_WIDEST_FENCE.findall(answer), *reversed(code_blocks(reply))]
    for text in (reply, reply.strip().strip("`").removeprefix("json"), answer, *fenced):
        with suppress(ValueError, RecursionError):
            return parse_json(text)
    raise ValueError("it holds no JSON")


def choice(text: str) -> tuple[str, str] | None:
    """Split one option of a multiple choice, such as `B) Paris`, into its letter and its text."""
    match = _CHOICE.fullmatch(plain_maths(text).strip("* "))
    if not match or _SECOND_CHOICE.search(match[2]):
        return None
    return match[1], match[2]


def reasoned_choice(text: str) -> tuple[str, str] | None:
    """Like `choice`, but a reason may follow the option, or fill the lines before or after it."""
    lines = [REASON.sub("", line) for line in text.splitlines() if line.strip()]
    options = [choice(line) for line in lines]
    if len({option[0].upper() for option in options if option}) != 1:
        return None
    return None if _SECOND_THOUGHT.search(text) else options[0] or options[-1]
