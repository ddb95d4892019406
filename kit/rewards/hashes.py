"""Hashes of a function's own code and constants.

They catch the edits that a few fixed replies wouldn't show, such as a moved threshold. They look
no deeper than the names in the function itself, since behaviour covers whatever lies below.
"""

from __future__ import annotations

import inspect
import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from kit.rewards.judge import Judge
from kit.secrets import is_secret_name, redact
from kit.seeds import fingerprint_of

# Compiled code differs between versions of Python, so each version's hash has a name of its own.
_CODE = f"code in Python {sys.version_info.major}.{sys.version_info.minor}"


def hashes(function: Any) -> dict[str, str]:
    """Hash a function's code, and each helper and constant that it names. Comments don't count."""
    body, names = _body_and_names(function)
    found: dict[str, Any] = {_CODE: _code_of(body) if is_users(body) else body.__name__}
    for name, value in names.items():
        if is_users(value):
            found[f"{name}: {_CODE}"] = _code_of(value)
        elif isinstance(value, type):
            found[f"{name}: {_CODE}"] = [_code_of(f) for f in vars(value).values() if is_users(f)]
        elif not is_secret_name(name):
            with suppress(TypeError, ValueError, RecursionError):
                text = json.dumps(value, default=_as_json)
                if not re.search(r'://|"/\w', text):  # an address or a path may move
                    found[f"value of {name}"] = redact(text)
    return {name: fingerprint_of(value) for name, value in found.items()}


def judges_of(function: Callable[..., Any]) -> list[Judge]:
    """Return the judges that a reward is, or names."""
    values = [function, *_body_and_names(function)[1].values()]
    return [value for value in values if isinstance(value, Judge)]


def is_users(function: object) -> bool:
    """Whether a function is the user's. A library's may be upgraded without that being an edit."""
    return (
        isinstance(function, FunctionType)
        and str(function.__module__).partition(".")[0] != "kit"
        and "-packages" not in function.__code__.co_filename
    )


def _body_and_names(function: Any) -> tuple[Any, dict[str, Any]]:
    """Return the function that does a callable's work, and the values that it can read."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        body, names = _body_and_names(function.func)
        return body, names | {"arguments": function.args} | function.keywords
    names = {}
    if not inspect.isfunction(function):
        owner = getattr(function, "__self__", function)
        names = {k: v for k, v in getattr(owner, "__dict__", {}).items() if k[0] != "_"}
        function = getattr(function, "__func__", type(function).__call__)
    if not is_users(function):  # a built-in hashes the file or the schema that it was given
        names |= getattr(function, "digests", {})
    with suppress(TypeError, ValueError):  # it isn't written in Python, or a variable is unset
        outside = inspect.getclosurevars(function)
        names |= outside.nonlocals
        if is_users(function):
            parameters = inspect.signature(function).parameters.values()
            names |= {p.name: p.default for p in parameters if p.default is not p.empty}
            # A global in small letters may be any cell's variable, so only capitals count.
            names |= {k: v for k, v in outside.globals.items() if k.isupper() or callable(v)}
    return function, names


def _code_of(function: Any) -> Any:
    """Return compiled code as JSON, without its file, line numbers and docstring."""

    def plain(item: Any) -> Any:
        if isinstance(item, CodeType):
            return [item.co_code.hex(), item.co_names, [plain(c) for c in item.co_consts]]
        if isinstance(item, frozenset):
            return sorted(map(repr, item))
        return None if item is None or item is function.__doc__ else redact(repr(item))

    return plain(function.__code__)


def _as_json(value: Any) -> Any:
    if isinstance(value, re.Pattern):
        return [str(value.pattern), value.flags]
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise TypeError("Only a plain value has a hash.")
