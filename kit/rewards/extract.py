"""Find the one answer that a reply commits to."""

from __future__ import annotations

import json
import re
import unicodedata

from kit.rewards.quantities import NEGATION, number, plain_maths

_THOUGHT = re.compile(r"(?is)\A.*</(?:think|reasoning)>")
_TAGGED = re.compile(r"(?is)<answer>((?:(?!<answer>).)*?)</answer>")
_FENCED = re.compile(r"(?s)```(?:[\w+-]*[ \t\r]*\n|(?i:sql|json) )?(.*?)```")
_HASHES = re.compile(r"(?m)(?<!#)####(?!#)[ \t]*(\S.*)$")
_STATED = re.compile(r"(?im)\banswer(?:\*\*)?(?: is\b:?|:)(?:\*\*)?\s*(\S.*?)(?=\.\s|$)")
# The words around a mark can take it back: "not \boxed{5}", "\boxed{5} or 6".
_WITHDRAWN = re.compile(
    rf"(?i){NEGATION}(?:\\\()?(?:\\boxed|answer is)"
    r"|\\boxed\{[^{}]*\}\$?,? or (?:maybe )?\$?\d"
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


def final_answer(reply: str) -> tuple[str, bool] | None:
    """Return the answer and whether it was marked as one, or None if the reply gives several."""
    text, marked = _THOUGHT.sub("", reply), False
    for find in (_TAGGED.findall, _boxed, _hashed, _STATED.findall):
        if found := find(text):
            values = {normalise(one) if (value := number(one)) is None else value for one in found}
            if len(values) > 1 or (find in (_boxed, _STATED.findall) and _WITHDRAWN.search(text)):
                return None
            text, marked = found[-1], True
    return text.strip(), marked


def code_blocks(reply: str) -> list[str]:
    """Return the fenced blocks of a reply's answer, or the whole answer if it has none."""
    text = _THOUGHT.sub("", reply)
    text = (_TAGGED.findall(text) or [text])[-1]
    return [block.strip() for block in _FENCED.findall(text) or [text]]


def choice(text: str) -> tuple[str, str] | None:
    """Split one option of a multiple choice, such as `B) Paris`, into its letter and its text."""
    match = _CHOICE.fullmatch(plain_maths(text).strip("* "))
    if not match or _SECOND_CHOICE.search(match[2]):
        return None
    return match[1], match[2]
