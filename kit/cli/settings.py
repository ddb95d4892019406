"""Turns Config's fields into command-line options, so the two can't drift apart."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from typer import Option

from kit.config import SETTINGS, TRL_NAMES

F = TypeVar("F", bound=Callable[..., Any])


def _option(name: str, kind: Any, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, Option(**option)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def with_settings(*names: str) -> Callable[[F], F]:
    """Give a command that takes **settings an option for each named setting, or for every one."""
    chosen = {name: field for name, field in SETTINGS.items() if name in names or not names}
    options = [
        _option(name, field.annotation, help=f"{field.description} Default: {field.default!r}")
        for name, field in chosen.items()
    ]
    # TRL's names are accepted only so that Config can answer with the kit's own.
    options += [_option(name, str, hidden=True) for name in TRL_NAMES if TRL_NAMES[name] in chosen]

    def decorate(command: F) -> F:
        signature = inspect.signature(command, eval_str=True)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        vars(command)["__signature__"] = signature.replace(parameters=[*own, *options])
        command.__annotations__ = {p.name: p.annotation for p in [*own, *options]}
        return command

    return decorate
