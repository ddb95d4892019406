"""`passes_tests`: the share of a row's tests that a reply's code passes."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any

from kit.rewards.answers import checks_answer
from kit.rewards.calling import RewardError, column_of
from kit.rewards.code.sandbox import Instance, Stopped
from kit.rewards.code.suite import FUNCTION, Suite, read_suite
from kit.rewards.extract import code_blocks
from kit.rewards.formats import made_by
from kit.types import KitError

Limits = tuple[float, int]  # seconds and megabytes

_DEFINITION = re.compile(r"(?m)^(?:(?:def|class) +(\w+)|(\w+) *= *lambda\b)")


def passes_tests(
    column: str = "tests", *, seconds: float = 2.0, megabytes: int = 256
) -> Callable[..., float | None]:
    """Pay the share of the tests in a row's `column` that the reply's Python code passes.

    The tests are assertions, or pairs of an input and an output. The code runs in a sandbox, for
    about `seconds` in all, with `megabytes` of memory.
    """
    if not isinstance(seconds, int | float) or not 0 < seconds <= 60:
        raise KitError(f"passes_tests needs `seconds` above 0 and up to 60, not {seconds!r}.")
    if not isinstance(megabytes, int) or not 64 <= megabytes <= 2048:
        raise KitError(f"passes_tests needs `megabytes` from 64 to 2048, not {megabytes!r}.")

    @checks_answer
    def passes_tests(completion: str, **row: Any) -> float | None:
        cell = column_of(row, column, "passes_tests", "add one with each row's tests")
        if not cell:
            return None
        tests = cell if isinstance(cell, str) else json.dumps(cell)
        return _share(completion, tests, row.get("entry_point") or "", (seconds, megabytes))

    return made_by(passes_tests, column, seconds=seconds, megabytes=megabytes)


@lru_cache(maxsize=1024)  # a group's replies often repeat
def _share(reply: str, tests: str, entry_point: str, limits: Limits) -> float | None:
    try:
        suite = read_suite(tests, entry_point)
    except ValueError as error:
        raise RewardError(f"passes_tests can't use the tests {tests[:200]!r}: {error}.") from None
    blocks = code_blocks(reply)
    defining = [block for block in blocks if _DEFINITION.search(block)]  # others may show its use
    if suite.programs:
        code = next((b for b in blocks[::-1] if re.search(r"\b(print|stdout)\b", b)), blocks[-1])
        marks = [_prints(code, *pair, limits, len(suite.programs)) for pair in suite.programs]
        return sum(marks) / len(marks)
    return _share_of_statements("\n".join(defining) or blocks[-1], suite, limits)


def _prints(code: str, given: str, expected: str, limits: Limits, count: int) -> bool:
    def lines(text: object) -> list[str]:
        return [line.rstrip() for line in str(text).strip("\n").rstrip().splitlines()]

    with closing(Instance(limits[0] / count, limits[1])) as program, suppress(Stopped):
        return lines(program.call("run", code, given)) == lines(expected)
    return False


def _share_of_statements(code: str, suite: Suite, limits: Limits) -> float | None:
    """A reply that exits or passes a limit fails that test, and those after it."""
    passed = 0
    with (
        closing(Instance(*limits)) as solution,
        closing(Instance(*limits, solution.pass_on)) as tests,
        suppress(Stopped),
    ):
        defined = solution.call("load", code)
        last = ["", *("".join(names) for names in _DEFINITION.findall(code))][-1]
        theirs = {name: last if name == FUNCTION else name for name in sorted(suite.wanted)}
        found = {k: v for k, v in theirs.items() if isinstance(defined, list) and v in defined}
        if theirs and not found:
            return 0.0
        tests.call("bind", found, suite.modules)
        for statements in suite.statements:
            outcomes = [tests.call("step", statement) for statement in statements]
            if reason := next((one for one in outcomes if isinstance(one, str)), None):
                message = f"passes_tests gives None where it can't run the tests: {reason}."
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                return None
            passed += all(outcomes) and not solution.is_stopped
    return passed / len(suite.statements)
