"""Accuracy rewards: 1 for the right answer, 0 for any other, None where there is no answer."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any, TypeVar

from kit.messages import read_reply
from kit.rewards.extract import (
    REASON,
    as_text,
    choice,
    final_answer,
    json_in,
    normalise,
    reasoned_choice,
)
from kit.rewards.formats import parse_json
from kit.rewards.maths import equivalent
from kit.rewards.quantities import final_formula, is_qualified, number, plain_maths, with_unit

_FORMULA = re.compile(
    r"\\[A-Za-z]{2}|\^|^\$.*\$$"  # LaTeX
    r"|^\\?[(\[{][-+\d./ ]+(?:,[-+\d./ ]+)+\\?[)\]}]$"  # an interval, a tuple or a set
    r"|^(?=.*\d)(?=.*[a-z])(?=.*[-+*/=<>])(?:[-+*/=<>()\d. ]|[a-z](?![a-z]))+$"  # algebra
)
_IN_MATHS_MODE = re.compile(r"\$\$?([^$]+)\$\$?|(?<!\\)\\[(\[](.{1,300}?)\\[)\]]")
_YES_OR_NO = re.compile(r"\b(?:yes|no|true|false|maybe)\b")

_Check = TypeVar("_Check", bound=Callable[..., float | None])


def references(answer: object) -> list[str]:
    """Return a row's accepted answers. A list of strings gives several, and anything else one."""
    if isinstance(answer, list | tuple) and all(isinstance(item, str) for item in answer):
        return [item for item in answer if item.strip()]
    return [] if answer is None else [as_text(answer)]


def gold(answer: object) -> str:
    """Return a row's first accepted answer, without any worked solution before it."""
    text = next(iter(references(answer)), "")
    found = final_answer(text)
    return found[0] if found else text.strip()


def checks_answer(function: _Check) -> _Check:
    """Mark a reward as one that pays 1 for the row's answer, so that this counts as a success."""
    vars(function)["checks_answer"] = True
    return function


@checks_answer
def exact(completion: str, answer: object) -> float | None:
    """Match the text, apart from letter case, spacing and a final `.` or `!`."""
    return _best(_same_text, completion, answer)


@checks_answer
def numeric(completion: str, answer: object) -> float | None:
    """Match the number: `2,125` equals 2125.0, and `1/2` equals 0.5."""
    if all(number(gold(reference)) is None for reference in references(answer)):
        return None
    return _best(_same_number, completion, answer)


@checks_answer
def mathematical(completion: str, answer: object) -> float | None:
    """Match by mathematical equivalence, with math-verify."""
    return _best(_same_maths, completion, answer)


@checks_answer
def accuracy(completion: str, answer: object) -> float | None:
    """Match a number, a formula or JSON by its value, and the rest (`007` too) as text."""
    values = _structures(answer)
    with suppress(ValueError):
        if values and any(_same_json(json_in(completion), value) for value in values):
            return 1.0
    if values and all(isinstance(value, dict) for value in values):
        return 0.0  # a list may also be an interval, or several answers
    return _best(_same_meaning, completion, answer)


def _structures(answer: object) -> list[object]:
    """Return the accepted answers that are JSON objects or lists."""
    values = []
    for text in dict.fromkeys([as_text(answer), *references(answer)]):
        with suppress(ValueError, RecursionError):
            values.append(parse_json(text))
    return [value for value in values if isinstance(value, dict | list) and references(answer)]


def _same_json(given: object, wanted: object) -> bool:
    """Compare as JSON does, in which 1 is 1.0 but isn't true."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_same_json(given[k], wanted[k]) for k in given)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_same_json, given, wanted))
    return given == wanted and isinstance(given, bool) == isinstance(wanted, bool)


def _best(same: Callable[[str, str, bool], bool], completion: str, answer: object) -> float | None:
    """Pay 1 if `same(expected, given, marked)` holds for any of the accepted answers."""
    accepted = list(filter(None, map(gold, references(answer))))
    if not accepted:
        return None
    if calls := [_calls(text) for text in references(answer) if _is_call(text)]:
        return float(any(_same_calls(_calls(completion), wanted) for wanted in calls))
    if (found := final_answer(completion, any(map(REASON.search, accepted)))) is None:
        return 0.0
    whole_list = isinstance(answer, list | tuple) and _same_text(as_text(answer), *found)
    return float(whole_list or any(same(expected, *found) for expected in accepted))


def _calls(text: str) -> list[dict[str, Any]]:
    return [call["function"] for call in read_reply(text).get("tool_calls", ())]


def _is_call(answer: str) -> bool:
    """Say whether a row's answer is a tool call, as `write_reply` puts one."""
    return "<tool_call>" in answer and any(call["name"] for call in _calls(answer))


def _same_calls(given: list[dict[str, Any]], wanted: list[dict[str, Any]]) -> bool:
    """Compare names and arguments. The calls of one reply may come in any order."""

    def count(call: object, calls: list[dict[str, Any]]) -> int:
        return sum(_same_json(call, other) for other in calls)

    return len(given) == len(wanted) and all(count(c, given) == count(c, wanted) for c in wanted)


def _same_text(expected: str, given: str, marked: bool) -> bool:
    return normalise(given) == normalise(expected)


def _same_number(expected: str, given: str, marked: bool) -> bool:
    option = choice(given)
    formula = final_formula(option[1] if option else given, marked)
    if formula is None or (wanted := number(expected)) is None:
        return False
    if (value := number(formula)) is None:
        # `2 + 3` is no answer: a model would learn to copy the question in place of working it out.
        worked_out = re.search(r"\^|[|!]|\\(?!times|cdot|div|left|right)[a-z]|sqrt", formula)
        return bool(worked_out) and equivalent(str(wanted), formula)
    values = [value]
    if ("%" in formula) != ("%" in expected):
        values.append(value / 100 if "%" in formula else value * 100)
    # Whole numbers must be exact; 0.333333 may stand for 1/3.
    slack = 0 if wanted.denominator == 1 else min(abs(wanted) / 10**5, Fraction(1, 10**6))
    return any(abs(value - wanted) <= slack for value in values)


def _same_maths(expected: str, given: str, marked: bool) -> bool:
    # math-verify drops units, so it would take 5 g for 5 kg.
    if (measure := with_unit(expected)) and number(measure[0]) is not None:
        stated = with_unit(given)
        return (not stated or stated[1] == measure[1]) and _same_maths(measure[0], given, marked)
    if _same_text(expected, given, marked) or _same_number(expected, given, marked):
        return True
    if (formula := _only_formula(given)) is None:
        return False
    # _same_number has judged these already, and math-verify would take `5 more` or `5 g h` for 5.
    words = re.search(r"(?<![\\A-Za-z])(?:[A-Za-z]{3}|[a-z] [a-z]\b)", plain_maths(formula))
    if words and number(expected) is not None:
        return False
    return equivalent(_only_formula(expected) or expected, formula)


def _only_formula(text: str) -> str | None:
    """Return a text's formula, or None if the words around it deny or change it."""
    formulas = list(_IN_MATHS_MODE.finditer(text.replace("\\$", "  ")))
    if len(formulas) == 1:
        (one,) = formulas
        qualified = is_qualified(text[: one.start()], text[one.end() :])
        return None if qualified else _only_formula(one[1] or one[2])
    # math-verify would drop closing words as a unit, even `\text{ million}`.
    closing = re.search(r"\\text\{([^{}]*)\}\W*$", text)
    if closing and is_qualified("", closing[1]):
        return None
    text = re.sub(r"[^\x00-\x7f]+\d*", lambda match: plain_maths(match[0]), text)
    return re.sub(r"\\?\$", "", text).strip().removesuffix(".")


def _same_meaning(expected: str, given: str, marked: bool) -> bool:
    if number(expected) is not None and not re.match(r"0\d", expected):
        return _same_number(expected, given, marked)
    if _same_text(expected, given, marked) or _same_choice(expected, given):
        return True
    if (measure := with_unit(expected)) and number(measure[0]) is not None:
        return _same_maths(expected, given, marked)
    if _FORMULA.search(plain_maths(expected)):
        option = choice(given)
        return _same_maths(expected, option[1] if option and option[1] else given, marked)
    # "Yes, it is." says yes, unless it goes on to say something else.
    opening = re.match(r"\W*(\w+)\**[,.!] ", given.lower())
    verdicts = set(_YES_OR_NO.findall(given.lower()))
    return opening is not None and verdicts == {opening[1]} == {normalise(expected)}


def _same_choice(expected: str, given: str) -> bool:
    """Match `B) Paris` with `B` or with `Paris`, whichever side has both."""
    # `E. coli` is no option, so only a bracket marks one in the expected answer.
    wanted = choice(expected) if re.match(r"\(?\w\)", expected) else None
    offered = reasoned_choice(given)
    if offered and is_qualified("", offered[1]):
        return False
    if wanted and offered:
        pairs = zip(map(normalise, wanted), map(normalise, offered), strict=True)
        return all(a == b or not (a and b) for a, b in pairs)
    if offered and re.fullmatch("[A-Ja-j]", expected):
        return offered[0].lower() == expected.lower()
    parts, other = (wanted, given) if wanted else (offered, expected)
    return normalise(other) in [normalise(part) for part in parts or () if part]
