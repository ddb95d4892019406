"""The program inside the sandbox. Only its values and its messages are used outside.

One instance has a reply's code, and another has the tests. They exchange JSON, in which plain data
is copied and any other object is only a handle. So a reply can neither read the tests nor have a
say in how its results are compared.
"""

from __future__ import annotations

import builtins
import io
import json
import marshal
import sys
import types
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

MOST_OUTPUT = 2**20  # characters

# Each kind of plain data, as how it is taken apart and put together. A subclass loses its methods.
_SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bool: (bool, bool),
    int: (hex, lambda text: int(text, 16)),
    float: (float.hex, float.fromhex),
    complex: (complex.__repr__, complex),
    str: (str.__str__, str),
    bytes: (bytes.hex, bytes.fromhex),
    bytearray: (bytearray.hex, bytearray.fromhex),
    Decimal: (Decimal.__str__, Decimal),
    Fraction: (Fraction.__str__, Fraction),
    range: (lambda r: [r.start, r.stop, r.step], lambda ends: range(*ends)),
}
_KINDS = {kind.__name__: kind for kind in (*_SCALARS, list, tuple, set, frozenset, deque, dict)}
_METHODS: dict[str, Callable[..., Any]] = {
    "getattr": getattr,
    "setattr": setattr,
    "getitem": lambda value, key: value[key],
    "setitem": lambda value, key, item: value.__setitem__(key, item),
    "contains": lambda value, item: item in value,
    "call": lambda value, /, *arguments, **named: value(*arguments, **named),
    **{own.__name__: own for own in (iter, next, len, bool, str, repr)},
}


class Unsupported(BaseException):
    """The tests do something that the sandbox can't, so no reply could pass them."""


def packed(value: Any, other: Callable[[Any], Any]) -> Any:
    kind = next((kind for kind in _KINDS.values() if issubclass(type(value), kind)), None)
    if kind is None:
        return None if value is None else other(value)
    if kind in _SCALARS:
        return [kind.__name__, _SCALARS[kind][0](value)]
    return [kind.__name__, [packed(x, other) for x in (value.items() if kind is dict else value)]]


def unpacked(data: Any, other: Callable[[str, Any], Any]) -> Any:
    if data is None or (kind := _KINDS.get(data[0])) is None:
        return data and other(*data)
    if kind in _SCALARS:
        return _SCALARS[kind][1](data[1])
    return kind(unpacked(item, other) for item in data[1])


class _Output(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MOST_OUTPUT:
            raise OSError("too much output")
        return super().write(data)


def _redirect(given: str = "") -> Any:
    sys.stdin = io.TextIOWrapper(io.BytesIO(given.encode()), "utf-8")
    sys.stdout, sys.stderr = (io.TextIOWrapper(_Output(), "utf-8") for _ in range(2))
    return sys.stdout


class Solution:
    """The side that has the reply's code."""

    def __init__(self) -> None:
        self.objects: list[Any] = []

    def run(self, code: str, given: str) -> str:
        """Run a whole program, and return what it prints."""
        output, module = _redirect(given), types.ModuleType("__main__")
        sys.modules["__main__"] = module
        try:
            exec(code, vars(module))
        except SystemExit as ending:
            if ending.code:
                raise
        output.flush()
        return str(output.buffer.getvalue().decode(errors="replace"))

    def load(self, code: str) -> list[str]:
        _redirect()
        module = sys.modules["solution"] = types.ModuleType("solution")
        exec(code, names := vars(module))
        self.objects.append(module)
        if isinstance(holder := names.get("Solution"), type):  # as LeetCode has it
            with suppress(TypeError):
                methods = (name for name in vars(holder) if not name.startswith("_"))
                names |= {name: getattr(holder(), name) for name in methods if name not in names}
        return list(names)

    def use(self, method: str, data: Any) -> list[Any]:
        """Return how an object answers, and the arguments, which it may have changed."""
        arguments, named = unpacked(data, self._object)
        try:
            result = _METHODS[method](*arguments, **named)
        except Exception as error:
            kinds = [kind.__name__ for kind in type(error).__mro__]
            return ["raised", kinds, str(error)]
        return ["returned", packed(result, self._handle), packed(arguments, self._handle)]

    def _handle(self, value: Any) -> list[Any]:
        if not any(value is known for known in self.objects):
            self.objects.append(value)
        return ["handle", next(i for i, known in enumerate(self.objects) if known is value)]

    def _object(self, kind: str, data: Any) -> Any:
        if kind == "handle":
            return self.objects[data]
        if kind == "builtin":
            return getattr(builtins, data)
        return types.FunctionType(marshal.loads(bytes.fromhex(data)), {"__builtins__": builtins})


class Tests:
    """The side that has the tests. `ask` takes a message to the solution."""

    def __init__(self, ask: Callable[[str], str]) -> None:
        self.ask, self.handles = ask, dict[int, Any]()
        self.names: dict[str, Any] = {"__name__": "__main__", "as_json": _as_json}

        def method(name: str) -> Any:
            return lambda *arguments, **named: self._use(name, [*arguments], named)

        # It equals only itself, whatever the object behind it would say.
        self.remote = type("Remote", (), {f"__{name}__": method(name) for name in _METHODS})

    def bind(self, wanted: dict[str, str], modules: list[str]) -> bool:
        """Give the tests some of the solution's names, each under a name of their own."""
        _redirect()
        solution = self._handle("handle", 0)
        module = sys.modules["solution"] = types.ModuleType("solution")
        vars(module)["__getattr__"] = lambda name: getattr(None if "__" in name else solution, name)
        self.names |= {name: getattr(solution, theirs) for name, theirs in wanted.items()}
        self.names |= {name: sys.modules[name] for name in modules if name in sys.modules}
        return True

    def step(self, statement: str) -> bool | str:
        """Say whether a statement ran, or else why no reply could make it."""
        try:
            exec(statement, self.names)
        except Unsupported as error:
            return str(error)
        except ModuleNotFoundError as error:
            return f"they import {error.name}, which the sandbox lacks" if error.name else False
        except BaseException:
            return False
        return True

    def _use(self, method: str, arguments: list[Any], named: dict[str, Any]) -> Any:
        request = ["use", method, packed([arguments, named], self._sent)]
        outcome, *parts = json.loads(self.ask(json.dumps(request)))
        if outcome == "raised":
            raise _exception(parts[0], parts[1], ends_a_loop=method == "next")
        result, changed = (unpacked(part, self._handle) for part in parts)
        for before, after in zip(arguments, changed, strict=True):
            if type(before) is type(after) and type(before) in (list, dict, set, deque, bytearray):
                before.clear()
                (before.update if isinstance(before, dict | set) else before.extend)(after)
        return result

    def _handle(self, kind: str, number: int) -> Any:
        return self.handles.setdefault(int(number), self.remote())

    def _sent(self, value: Any) -> list[Any]:
        if type(value) is self.remote:
            return ["handle", next(n for n, known in self.handles.items() if known is value)]
        if getattr(builtins, name := getattr(value, "__name__", ""), None) is value:
            return ["builtin", name]
        is_function = isinstance(value, types.FunctionType) and not value.__closure__
        if is_function and self.names.keys().isdisjoint(value.__code__.co_names):
            return ["function", marshal.dumps(value.__code__).hex()]
        raise Unsupported(f"they pass the reply a {type(value).__name__}, which isn't plain data")


def _exception(kinds: list[str], message: str, ends_a_loop: bool) -> Exception:
    """Elsewhere, StopIteration could end a test's own loop early, as if all had been well."""
    for kind in (getattr(builtins, name, None) for name in kinds):
        if isinstance(kind, type) and issubclass(kind, Exception):
            if kind is StopIteration and not ends_a_loop:
                break
            with suppress(TypeError):
                return kind(message)
    return RuntimeError(message)


def _as_json(value: Any) -> Any:
    """A table of expected outputs has no tuples, and only text for keys."""
    return json.loads(json.dumps(value))
