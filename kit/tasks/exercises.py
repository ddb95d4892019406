"""Generated Python exercises, which are marked by running their tests."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

from kit.rewards import passes_tests
from kit.seeds import seed_of
from kit.tasks.questions import QuestionTask, owns
from kit.types import Message, Problem, Reward

# Each part has its words, with {} for a number, and what it does with that number.
_Part = tuple[str, Callable[..., Any]]
_KEPT: Sequence[_Part] = (
    ("the even numbers in `{name}`", lambda x, n: x % 2 == 0),
    ("the odd numbers in `{name}`", lambda x, n: x % 2 == 1),
    ("the numbers in `{name}` that are above {n}", lambda x, n: x > n),
    ("the numbers in `{name}` that are below {n}", lambda x, n: x < n),
    ("the numbers in `{name}` that are at least {n}", lambda x, n: x >= n),
    ("the numbers in `{name}` that are at most {n}", lambda x, n: x <= n),
    ("the numbers in `{name}` that are multiples of {n}", lambda x, n: x % n == 0),
    ("the numbers in `{name}` that are not {n}", lambda x, n: x != n),
)
_CHANGES: Sequence[_Part] = (
    ("", lambda x, n: x),
    (", each squared", lambda x, n: x * x),
    (", each doubled", lambda x, n: 2 * x),
    (", each plus {n}", lambda x, n: x + n),
    (", each minus {n}", lambda x, n: x - n),
    (", each times {n}", lambda x, n: x * n),
)
_RESULTS: Sequence[_Part] = (
    ("a list of", list),
    ("a sorted list of", sorted),
    ("the sum of", sum),
    ("the largest of", max),
    ("the smallest of", min),
)
_FUNCTIONS, _ARGUMENTS = ("f", "solve", "pick", "compute"), ("xs", "numbers", "values", "items")
_EXAMPLES = (
    ("g(ys)", "the sum of the numbers in `ys`", "sum(ys)"),
    ("h(data)", "a list of the negative numbers in `data`", "[x for x in data if x < 0]"),
)


def _request(signature: str, result: str) -> str:
    return f"Write a Python function `{signature}` that returns {result}."


def _examples() -> list[Message]:
    return [
        message
        for signature, result, code in _EXAMPLES
        for message in (
            {"role": "user", "content": _request(signature, result)},
            {"role": "assistant", "content": f"def {signature}:\n    return {code}"},
        )
    ]


class ExercisesTask(QuestionTask):
    """Write a function that picks numbers from a list, changes them and sums them up somehow."""

    name = "exercises"
    score_name = "share of tests passed"
    max_new_tokens = 48
    rewards = (Reward(passes_tests()),)
    example_turns = _examples()

    def __init__(self, system: str = "Reply with code only.") -> None:
        self.system = system

    def problem(self, split: str, level: int, index: int) -> Problem:
        rng = random.Random(seed_of(self.name, split, level, index))
        while True:
            (kept, keeps), (changed, change) = rng.choice(_KEPT), rng.choice(_CHANGES)
            (words, result), limit, amount = rng.choice(_RESULTS), *rng.sample(range(3, 10), 2)
            # A split has whole kinds of exercise, so other numbers or names don't make a new one.
            if owns(split, words + kept + changed):
                break
        function, name = rng.choice(_FUNCTIONS), rng.choice(_ARGUMENTS)
        tests = []
        for _ in range(4):
            given = [limit - 1, limit, limit + 1, *rng.sample(range(1, 30), 4)]
            rng.shuffle(given)
            expected = result([change(x, amount) for x in given if keeps(x, limit)])
            tests.append(f"assert {function}({given}) == {expected}")
        wanted = f"{words} {kept.format(name=name, n=limit)}{changed.format(n=amount)}"
        prompt = _request(f"{function}({name})", wanted)
        return Problem(split, level, index, {"prompt": prompt, "answer": None, "tests": tests})

    def mark(self, problem: Problem, reply: str) -> float | None:
        score: float | None = ExercisesTask.rewards[0].function(reply, **problem.data)
        return score

    def introduction(self, levels: int) -> str:
        return (
            "The model writes a small Python function, which is run against four tests. Every "
            "prompt has two worked examples before it."
        )
