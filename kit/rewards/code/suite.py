"""Reads a row's tests, in the shapes that datasets have them. Nothing is run here."""

from __future__ import annotations

import ast
import builtins
import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

FUNCTION = "function_under_test"  # stands for the reply's function, if the tests don't name it


@dataclass(frozen=True)
class Suite:
    """Either `statements`, in a list for each test, or `programs`, as inputs and outputs."""

    statements: Sequence[Sequence[str]] = ()
    programs: Sequence[tuple[str, str]] = ()
    wanted: frozenset[str] = frozenset()  # the names that the reply must define
    modules: Sequence[str] = ()  # those that the statements use without importing them


def read_suite(cell: Any, entry_point: str = "") -> Suite:
    """Raises ValueError, which says what is wrong with the tests."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = _literal(cell)
    if isinstance(cell, dict) and {"inputs", "outputs"} <= cell.keys():
        entry_point = cell.get("fn_name") or entry_point
        if len(cell["inputs"]) != len(cell["outputs"]):
            raise ValueError("they have more inputs than outputs, or fewer")
        cell = [*zip(cell["inputs"], cell["outputs"], strict=True)]
    if isinstance(cell, str):
        return _of_assertions([cell], entry_point, split=True)
    if not isinstance(cell, list | tuple):
        cell = [cell]
    if all(isinstance(item, str) for item in cell):
        return _of_assertions(cell, entry_point, split=len(cell) == 1)
    pairs = [*map(_pair, cell)]
    if not entry_point and all(isinstance(given, str) for given, _ in pairs):
        return Suite(programs=[(given, str(output)) for given, output in pairs])
    calls = (
        f"assert as_json({entry_point or FUNCTION}(*{_arguments(given)!r})) == {output!r}"
        for given, output in pairs
    )
    return Suite([[call] for call in calls], wanted=frozenset([entry_point or FUNCTION]))


def _literal(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):  # pandas saves a list as Python would write it
        with suppress(ValueError, SyntaxError):
            return read(text)
    return text


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, dict):
        values = {str(key).lower(): value for key, value in item.items()}
        keys = ("input", "stdin", "args"), ("output", "stdout", "expected", "expected_output")
        item = [values[key] for names in keys for key in names if key in values]
    if not (isinstance(item, list | tuple) and len(item) == 2):
        raise ValueError('a test must be an assertion, or have an "input" and an "output"')
    return item[0], item[1]


def _arguments(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _of_assertions(texts: Sequence[str], entry_point: str, split: bool) -> Suite:
    """With `split`, each statement that asserts is a test. Otherwise each text is one."""
    try:
        parts = [
            ast.parse(text.strip("\n") if "\n" in text else text.strip()).body for text in texts
        ]
    except SyntaxError as error:
        raise ValueError(f"they aren't Python ({error.msg}: {error.text!r})") from None
    whole = [statement for part in parts for statement in part]
    checkers = {s.name: s for s in whole if isinstance(s, ast.FunctionDef) and _asserts(s, ())}
    for name in sorted(checkers.keys() - _loaded(whole)):
        called = _call_of(checkers[name], entry_point)
        parts, whole = [*parts, called], [*whole, *called]
    tests: list[list[str]] = [[]]
    for part in ([statement] for statement in whole) if split else parts:
        tests[-1] += map(ast.unparse, part)
        if any(not _defines(s) and _asserts(s, [*checkers]) for s in part):
            tests.append([])
    if not tests[1:]:
        raise ValueError("they have no `assert` that would run")
    nodes = [node for statement in whole for node in ast.walk(statement)]
    free = _loaded(whole) - {name for node in nodes for name in _stored(node)}
    owners = {ast.unparse(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    modules = free & owners & sys.stdlib_module_names
    # A reply may not replace `abs` or `set`, unless such a name is all that the tests ask for.
    wanted = (free - modules - {*dir(builtins)}) | (free & {entry_point})
    imports = any(re.search(r"\b(from|import) solution\b", text) for text in texts)
    return Suite(tests[:-1], (), frozenset(wanted or (() if imports else free)), sorted(modules))


def _call_of(checker: ast.FunctionDef, entry_point: str) -> list[ast.stmt]:
    """Return what runs a function of tests, as pytest or HumanEval's harness would."""
    parameters = [parameter.arg for parameter in checker.args.args]
    if len(parameters) > 1 or (parameters and checker.name != "check"):
        raise ValueError(f"nothing calls `{checker.name}`, and it takes arguments")
    if not parameters:
        return ast.parse(f"{checker.name}()").body
    if any(isinstance(node, ast.Return | ast.Nonlocal) for node in ast.walk(checker)):
        return ast.parse(f"check({entry_point or FUNCTION})").body
    return [*ast.parse(f"{parameters[0]} = {entry_point or FUNCTION}").body, *checker.body]


def _defines(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.FunctionDef | ast.ClassDef)


def _asserts(statement: ast.stmt, checkers: Sequence[str]) -> bool:
    own = any(isinstance(node, ast.Assert | ast.Raise) for node in ast.walk(statement))
    return own or not _loaded([statement]).isdisjoint(checkers)


def _loaded(statements: Sequence[ast.stmt]) -> set[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _stored(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler):
        return [node.name or ""]
    return [node.arg] if isinstance(node, ast.arg) else []
