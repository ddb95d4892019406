"""Turns Config's fields into command-line options, so the two can't drift apart."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from kit.config import SETTINGS, TRL_NAMES
from kit.types import KitError

Command = Callable[..., Any]


def _option(name: str, kind: Any, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, Option(**option)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _option_for(name: str) -> inspect.Parameter:
    field = SETTINGS[name]
    if name == "trl":
        return _option(
            name, list[str], metavar="NAME=VALUE", help=f"{field.description} Repeatable."
        )
    return _option(name, field.annotation, help=f"{field.description} Default: {field.default!r}")


def _pair(text: str) -> tuple[str, Any]:
    """Read NAME=VALUE. The value is JSON, Python's True, False or None, or else text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise KitError(f"Can't read --trl {text}. Give NAME=VALUE, as in --trl weight_decay=0.01.")
    try:
        return name, json.loads(
            {"True": "true", "False": "false", "None": "null"}.get(value, value)
        )
    except ValueError:
        return name, value


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Give a command that takes **settings an option for each named setting, or for every one."""
    chosen = [name for name in SETTINGS if name in names or not names]
    options = [_option_for(name) for name in chosen]
    # TRL's names are accepted only so that Config can answer with the kit's own.
    options += [_option(name, str, hidden=True) for name in TRL_NAMES if TRL_NAMES[name] in chosen]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(*arguments: Any, trl: list[str] | None = None, **given: Any) -> Any:
            return command(*arguments, **given, **({"trl": dict(map(_pair, trl))} if trl else {}))

        signature = inspect.signature(command, eval_str=True)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        vars(run)["__signature__"] = signature.replace(parameters=[*own, *options])
        run.__annotations__ = {p.name: p.annotation for p in [*own, *options]}
        return run

    return decorate
