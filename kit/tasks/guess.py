"""A two-turn guessing game that pays only at the end: the smallest case for per-episode credit."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping
from itertools import combinations

from kit.messages import answer_of
from kit.seeds import seed_of
from kit.types import Message, Policy, Problem, Scripted, Step, Task

# No split offers another's three digits. Each triple comes with all three secrets, so a policy
# that ignores the hint wins a third of a split's games, whatever it has memorised.
_TRIPLES = sorted(combinations(range(10), 3), key=seed_of)
_SPLITS = {"test": _TRIPLES[:32], "validation": _TRIPLES[32:48], "train": _TRIPLES[48:]}


class GuessEnv:
    """The secret is one of three digits. The first guess earns a hint, and the second is paid."""

    def __init__(self, digits: list[int], secret: int) -> None:
        self.digits, self.secret = digits, secret
        self.hint = ""

    def prompt(self) -> str | list[Message]:
        return self.hint or [
            {"role": "system", "content": "Guess my digit."},
            {"role": "user", "content": "{}, {} or {}?".format(*self.digits)},
        ]

    def step(self, reply: str) -> Step:
        match = re.fullmatch(r"\D*([0-9])\D*", answer_of(reply))
        guess = int(match[1]) if match else None
        solved, info = guess == self.secret, {"valid": guess is not None}
        if self.hint:
            return Step(float(solved), done=True, info={**info, "solved": solved})
        if guess is None:
            self.hint = "One digit."
        else:
            self.hint = "Right." if solved else "Higher." if guess < self.secret else "Lower."
        return Step(info=info)


def bisect(env: GuessEnv, rng: random.Random) -> str:
    """Try the middle digit, then follow the hint. It always wins."""
    return str(env.digits[{"Lower.": 0, "Higher.": 2}.get(env.hint, 1)])


def any_digit(env: GuessEnv, rng: random.Random) -> str:
    return str(rng.choice(env.digits))


class GuessTask(Task):
    name = "guess"
    credit = "episode"
    max_turns = 2
    max_new_tokens = 4
    score_name = "win rate"

    def size(self, split: str) -> int:
        return 3 * len(_SPLITS[split])

    def problem(self, split: str, level: int, index: int) -> Problem:
        digits = _SPLITS[split][index % self.size(split) // 3]
        return Problem(split, level, index, {"digits": list(digits), "secret": digits[index % 3]})

    def start(self, problem: Problem) -> GuessEnv:
        return GuessEnv(problem.data["digits"], problem.data["secret"])

    def demonstrate(self, env: GuessEnv, rng: random.Random, expert: bool) -> str:
        return (bisect if expert else any_digit)(env, rng)

    def introduction(self, levels: int) -> str:
        return (
            "The model has two tries to guess which of three digits is the secret. After the first "
            "it is told to go higher or lower, and only the second counts. Of the scripted "
            "baselines, bisect follows the hint and always wins, and the others ignore it."
        )

    def baselines(self) -> Mapping[str, Policy]:
        return {
            "random": Scripted(any_digit),
            "always_middle": Scripted(lambda env, rng: str(env.digits[1])),
            "bisect": Scripted(bisect),
        }
