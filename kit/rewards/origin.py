"""Write down the Python that makes a reward again, so that a published recipe can repeat it."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from types import FunctionType, ModuleType
from typing import Any

import kit.rewards
from kit.secrets import is_secret_name, redact
from kit.types import Reward, Task

_MOST_CHARACTERS = 20_000
_SET_TO_TEXT = re.compile(r"\b([\w-]+)'?(?:: \w+)? ?[=:] ?b?['\"]")  # name = "..." or "name": "..."


def origin(reward: Reward, task: Task) -> tuple[str, str]:
    """Return an expression for a reward's function, and any code that must run before it.

    The expression may use `kit`, and `own`, which holds the task's reward functions by name. Both
    are empty for a reward that can't be written out whole, such as a judge, a lambda or a
    function that uses a loaded model.
    """
    function: Any = reward.function
    for name in kit.rewards.__all__:
        if function is getattr(kit.rewards, name):
            return f"kit.rewards.{name}", ""
    module = str(getattr(function, "__module__", ""))
    if module.startswith("kit.rewards."):
        return getattr(function, "expression", ""), ""
    # A cell's function may have been put into task.rewards, but a reloaded task won't have it.
    if module.startswith("kit.") or module == type(task).__module__:
        for own in task.rewards:
            if isinstance(own, Reward) and own.function == function:
                return f"own[{own.name!r}]", ""
    try:
        statements = _statements(function, {})
    except (OSError, SyntaxError, ValueError):
        return "", ""
    expression = function.__code__.co_name
    if len(statements) > 1:
        # A function around them keeps the helpers of one reward apart from those of the next.
        maker: Any = ast.parse(f"def make_{expression}(): return {expression}").body[0]
        maker.body[:0] = statements
        statements, expression = [maker], f"make_{expression}()"
    code = ast.unparse(statements[0])
    if len(code) > _MOST_CHARACTERS or redact(code) != code:
        return "", ""
    return ("", "") if any(map(is_secret_name, _SET_TO_TEXT.findall(code))) else (expression, code)


def _statements(function: Any, bound: dict[str, Any]) -> list[ast.stmt]:
    """Return a function's definition, after statements that bind each outside name it uses."""
    if not isinstance(function, FunctionType) or function.__code__.co_name == "<lambda>":
        raise ValueError("Only a plain function has a definition to copy.")
    source = inspect.getsource(function.__code__)
    tree: Any = ast.parse(f"if True:\n{source}" if source[0].isspace() else source).body[0]
    definition: Any = tree.body[0] if isinstance(tree, ast.If) else tree
    if definition.decorator_list or bound.setdefault(definition.name, function) is not function:
        raise ValueError("The definition alone would give another function.")
    # The defaults were worked out when the function was defined, so their values are written.
    definition.args.defaults = [_literal(value) for value in function.__defaults__ or ()]
    keywords = function.__kwdefaults__ or {}
    definition.args.kw_defaults = [
        _literal(keywords[arg.arg]) if arg.arg in keywords else None
        for arg in definition.args.kwonlyargs
    ]
    nodes = list(ast.walk(definition))
    if any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes):
        raise ValueError("The function keeps state outside itself.")
    code = function.__code__
    used = {node.id for node in nodes if isinstance(node, ast.Name)} - set(code.co_varnames)
    outside = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    statements = []
    for name in sorted(used & outside.keys() - set(code.co_cellvars)):
        if name not in bound:
            statements += _binding(name, outside[name], bound)
        elif bound[name] is not outside[name]:
            raise ValueError(f"`{name}` has two meanings.")
    return [*statements, definition]


def _binding(name: str, value: Any, bound: dict[str, Any]) -> list[ast.stmt]:
    """Bind a name by an import, a definition or a constant."""
    if isinstance(value, FunctionType) and not _is_installed(value.__module__):
        if value.__code__.co_name != name:
            raise ValueError(f"`{name}` was defined under another name.")
        return _statements(value, bound)
    bound[name] = value
    module = getattr(value, "__module__", "")
    if isinstance(value, ModuleType) and _is_installed(value.__name__):
        text = f"import {value.__name__} as {name}"
    elif _is_installed(module) and getattr(sys.modules[module], name, None) is value:
        text = f"from {module} import {name}"
    elif isinstance(value, re.Pattern):
        text = f"import re; {name} = re.compile({value.pattern!r}, {value.flags})"
    else:
        text = f"{name} = {ast.unparse(_literal(value))}"
    return ast.parse(text.replace(f"import {name} as {name}", f"import {name}")).body


def _literal(value: object) -> ast.expr:
    """Return a constant as code. Raise ValueError or SyntaxError if it is no plain constant."""
    tree = ast.parse(repr(value), mode="eval").body
    if type(ast.literal_eval(tree)) is not type(value):
        raise ValueError("The value only looks like a constant.")
    return tree


def _is_installed(module: str) -> bool:
    """Say whether a reader can import a module, which isn't so for the user's own files."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    standard = module.partition(".")[0] in {"kit", *sys.stdlib_module_names}
    return standard or (module != "__main__" and "-packages" in file)
