"""Runs a model's tool calls. Whatever goes wrong in one becomes a message to the model."""

from __future__ import annotations

import asyncio
import inspect
import json
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import ValidationError

from kit.rewards.scoring import event_loop
from kit.rewards.source import load_object
from kit.secrets import redact
from kit.tools.schemas import arguments_of, schema_of
from kit.types import KitError, Message, Terminated

Tools = Iterable[Callable[..., Any] | str]

_MOST_CALLS = 8  # in one reply


class _Late(BaseException):
    """It isn't an Exception, so that a tool's own `except Exception` lets it through."""


class Toolbox:
    """Functions, or their names as "FILE.py:FUNCTION", and the limits on calling them."""

    def __init__(
        self,
        tools: Tools,
        max_tool_calling_iterations: int = 3,
        tool_timeout: float = 10.0,
        max_tool_chars: int = 2000,
    ) -> None:
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise KitError("Give the tools as a list of functions, such as tools=[multiply].")
        self.iterations, self.seconds = max_tool_calling_iterations, tool_timeout
        self.characters = max_tool_chars
        counts_fit = all(type(n) is int and n > 0 for n in (self.iterations, self.characters))
        if not (counts_fit and isinstance(self.seconds, int | float) and 0 < self.seconds < 1e6):
            raise KitError(
                "max_tool_calling_iterations and max_tool_chars must be whole numbers above 0, "
                "and tool_timeout a number of seconds above 0."
            )
        self.functions: dict[str, Callable[..., Any]] = {}
        for tool in tools:
            function = load_object(tool) if isinstance(tool, str) else tool
            name = getattr(function, "__name__", "")
            if not (callable(function) and name.isidentifier()):
                raise KitError(f"The tool {tool!r:.80} isn't a function with a name. Use `def`.")
            if name in self.functions:
                raise KitError(f"Two tools are called `{name}`. Rename one.")
            self.functions[name] = function
        self.schemas = [schema_of(function) for function in self.functions.values()]

    def offered_in(self, prompt: Sequence[Message]) -> list[Message]:
        """Return a prompt that offers these tools, in place of any others."""
        return with_tools(prompt, self.schemas, runs_tools=True)

    def answer(self, calls: Sequence[Mapping[str, Any]]) -> tuple[list[Message], int]:
        """Return the result of each call of one reply, and how many of the calls failed."""
        if len(calls) > _MOST_CALLS:
            refusal = f"Error: make at most {_MOST_CALLS} calls at a time."
            return [_result(calls[0], refusal)], len(calls)
        results, failed, room = [], 0, self.characters // len(calls)
        for call in calls:
            try:
                text = self._run(**call["function"])
            except Terminated:
                raise
            except (Exception, SystemExit, _Late) as error:
                text, failed = f"Error: {redact(self._explained(error))}", failed + 1
            results.append(_result(call, text if len(text) <= room else f"{text[:room]} [cut]"))
        return results, failed

    def _run(self, name: str, arguments: Mapping[str, Any]) -> str:
        if not name:
            raise KitError('a call must be JSON such as {"name": "TOOL", "arguments": {...}}.')
        if name not in self.functions:
            raise KitError(f"there is no tool `{name}`. Use one of: {', '.join(self.functions)}.")
        function = self.functions[name]
        checked = _checked(function, arguments)
        if inspect.iscoroutinefunction(function):
            result = function(**checked)
        elif threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGALRM"):
            # Many tools work only on the main thread, such as those with a SQLite connection.
            with _alarm(self.seconds):
                result = function(**checked)
        else:
            result = asyncio.to_thread(function, **checked)
        if not inspect.iscoroutine(result):
            return str(result)
        future = asyncio.run_coroutine_threadsafe(result, event_loop())
        if not wait([future], self.seconds).done:
            future.cancel()
            raise _Late
        return str(future.result())

    def _explained(self, error: BaseException) -> str:
        if isinstance(error, _Late):
            return f"the tool took longer than {self.seconds:g} seconds."
        if isinstance(error, ValidationError):
            return " ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}." for e in error.errors())
        return str(error) if isinstance(error, KitError) else f"{type(error).__name__}: {error}"


def with_tools(
    prompt: Sequence[Message], schemas: Sequence[Mapping[str, Any]], **more: Any
) -> list[Message]:
    """Put schemas on a prompt's first message after the system's, where the template finds them."""
    first = next((i for i, message in enumerate(prompt) if message["role"] != "system"), 0)
    return [*prompt[:first], {**prompt[first], "tools": schemas, **more}, *prompt[first + 1 :]]


def _checked(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert arguments to the types that the function asks for, or raise ValidationError."""
    model, given = arguments_of(function), dict(arguments)
    for field in model.model_fields.values():
        value = given.get(name := str(field.alias))
        # Some models write every argument as text, lists and objects too.
        if type(value) is str and value[:1] in "[{" and field.annotation not in (str, str | None):
            with suppress(ValueError):
                given[name] = json.loads(value)
    return {name.removeprefix("argument_"): value for name, value in model.model_validate(given)}


def _result(call: Mapping[str, Any], text: str) -> Message:
    text = text.encode(errors="replace").decode()  # a tokenizer refuses half of a character
    name = call["function"]["name"]
    return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": text}


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise _Late

    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
