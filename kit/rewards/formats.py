"""Format rewards: 1 if the whole reply has the shape asked for, else 0."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from kit.types import KitError

Function = TypeVar("Function", bound=Callable[..., Any])


def made_by(function: Function, *arguments: object, **keywords: object) -> Function:
    """Note on a reward the call that makes it again, for a published run's recipe."""
    written = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in keywords.items())]
    vars(function)["expression"] = f"kit.rewards.{function.__name__}({', '.join(written)})"
    return function


def tags(*names: str) -> Callable[[str], float]:
    """Require `<name>text</name>` once for each name, in order, with nothing outside them."""
    names = tuple(name.strip("<>") for name in names) or ("think", "answer")
    any_tag = "|".join(map(re.escape, names))
    filled = rf"(?=\s*+(?!</?(?:{any_tag})>)\S)(?:(?!</?(?:{any_tag})>).)*+"
    blocks = (f"<{name}>{filled}</{name}>" for name in map(re.escape, names))
    pattern = re.compile(r"\s*".join(blocks), re.DOTALL)

    def tags(completion: str) -> float:
        return float(pattern.fullmatch(completion.strip()) is not None)

    return made_by(tags, *names)


def regex(pattern: str | re.Pattern[str]) -> Callable[[str], float]:
    """Require the whole reply, less surrounding space, to match. `.` matches line breaks too."""
    try:
        compiled = re.compile(pattern, re.DOTALL) if isinstance(pattern, str) else pattern
    except re.error as error:
        raise KitError(f"{pattern!r} is not a regular expression: {error}.") from None

    def regex(completion: str) -> float:
        return float(compiled.fullmatch(completion.strip()) is not None)

    return made_by(regex, pattern) if isinstance(pattern, str) else regex


def parse_json(text: str) -> Any:
    """Read JSON, which has no NaN or Infinity although Python's reader takes them."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def json_object(*keys: str) -> Callable[[str], float]:
    """Require the whole reply to be a JSON object that has these keys."""

    def json_object(completion: str) -> float:
        try:
            value = parse_json(completion)
        except (ValueError, RecursionError):
            return 0.0
        return float(isinstance(value, dict) and all(key in value for key in keys))

    return made_by(json_object, *keys)
