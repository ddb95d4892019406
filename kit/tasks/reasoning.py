"""reasoning-gym's generated tasks, alone or mixed, with their difficulty levels."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kit.rewards.extract import final_answer
from kit.seeds import seed_of
from kit.tasks.questions import Question, QuestionTask, check_reply, owns
from kit.types import KitError, Problem, Reward, Sample, Step

_TRIES = 200
_EVALUATES = re.compile(r"\b(eval|exec|parse_expr|sympify)\(\s*\w*answer")
_FUNCTIONS = r"(?:a?(?:sin|cos|tan)h?|exp|log|ln|sqrt|pi|True|False)"
_FORMULA = re.compile(rf"(?:(?:{_FUNCTIONS}|[A-Za-z_])(?![\w.])|[-+*/^=(),.\[\]\d\s]){{1,2000}}")
_HUGE_POWER = re.compile(r"(\*\*|\^)[-\s(]*(\d{3}|[\d.]+[\s)]*(\*\*|\^))")


def reasoning(env_reward: float) -> float:
    """Pay what reasoning-gym's own checker gives, which is part marks on some tasks."""
    return env_reward


@functools.cache
def _evaluates(generator: type) -> bool:
    """Say whether a checker may run a reply as Python, so that it must see only formulas."""
    return bool(_EVALUATES.search(inspect.getsource(inspect.getmodule(generator) or generator)))


@dataclasses.dataclass(frozen=True)
class _Puzzle(Question):
    task: ReasoningTask

    def step(self, reply: str) -> Step:
        paid = self.task.pay(self.problem, reply)
        return Step(paid, done=True, info={"solved": paid >= 1})


class ReasoningTask(QuestionTask):
    """`names` is "chain_sum" or "chain_sum,leg_counting"; `config` overrides fields by name."""

    rewards: Sequence[Reward] = (Reward(reasoning),)

    def __init__(
        self,
        names: str,
        /,
        *,
        weights: Sequence[float] | None = None,
        config: Mapping[str, Mapping[str, Any]] | None = None,
        system: str = "Think briefly, then give the final answer as <answer>...</answer>.",
        reply: str = "<answer>{answer}</answer>",
        max_new_tokens: int = 256,
    ) -> None:
        try:
            from reasoning_gym import factory
        except ImportError:
            raise KitError("This task needs an extra: pip install reasoning-gym") from None
        self.names = [name.strip() for name in names.split(",")]
        known = sorted(set(factory.DATASETS) - {"composite"})
        for name in self.names:
            if name not in known:
                close = difflib.get_close_matches(name, known) or known
                raise KitError(f"reasoning-gym has no task `{name}`. Try: {', '.join(close)}.")
        if stray := set(config or {}) - set(self.names):
            raise KitError(f"config names {', '.join(sorted(stray))}; its keys must be {names}.")
        self.weights = list(weights or [1.0] * len(self.names))
        if len(self.weights) != len(self.names) or min(self.weights) <= 0:
            raise KitError(f"weights needs one number above 0 for each of {names}.")
        self.name = f"reasoning-gym:{names}"
        self.system, self.reply, self.max_new_tokens = system, check_reply(reply), max_new_tokens
        self._configs = {n: _configs(factory, n, (config or {}).get(n, {})) for n in self.names}
        self._factory, self._generators = factory, dict[tuple[str, int], Any]()
        self.levels = max(map(len, self._configs.values()))
        self.fingerprint = f"{seed_of(system, self.weights, repr(config)):016x}"
        self._entry = functools.lru_cache(maxsize=4096)(self._generate)

    def _generator(self, name: str, level: int) -> Any:
        level = min(level, len(self._configs[name]) - 1)
        if (name, level) not in self._generators:
            kind = self._factory.DATASETS[name][0]
            self._generators[name, level] = kind(config=self._configs[name][level])
        return self._generators[name, level]

    def _generate(self, split: str, level: int, index: int) -> tuple[str, dict[str, Any]]:
        rng = random.Random(seed_of(self.name, split, level, index))
        (name,) = rng.choices(self.names, self.weights)
        generator = self._generator(name, level)
        for _ in range(_TRIES):
            entry = generator[rng.randrange(min(len(generator), 2**31))]
            if owns(split, entry["question"]):
                return name, entry
        raise KitError(
            f"`{name}` has too few different questions at level {level} to hold some out."
        )

    def problem(self, split: str, level: int, index: int) -> Problem:
        name, entry = self._entry(split, level, index)
        answer = None if entry["answer"] is None else str(entry["answer"])
        data = {"prompt": entry["question"], "answer": answer, "dataset": name}
        return Problem(split, level, index, data)

    def start(self, problem: Problem) -> Question:
        return _Puzzle(self, problem)

    def pay(self, problem: Problem, reply: str) -> float:
        name, entry = self._entry(problem.split, problem.level, problem.index)
        generator = self._generator(name, problem.level)
        if (found := final_answer(reply)) is None or not (answer := found[0]):
            return 0.0
        if answer == str(entry["answer"]).strip():
            return 1.0
        is_formula = _FORMULA.fullmatch(answer) and not _HUGE_POWER.search(answer)
        if _evaluates(generator.__class__) and not is_formula:
            return 0.0
        return float(generator.score_answer(answer, entry))

    def mark(self, problem: Problem, reply: str) -> float:
        return float(self.pay(problem, reply) >= 1)

    def solved(self, sample: Sample, scores: Mapping[str, float | None]) -> bool:
        return bool(sample.columns["solved"])


def _configs(factory: Any, name: str, overrides: Mapping[str, Any]) -> list[Any]:
    """Return a task's settings at each level of its own curriculum."""
    configs = [factory.DATASETS[name][1]()]
    if factory.has_curriculum(name):
        curriculum, configs = factory.create_curriculum(name), []
        for level in range(max((len(a.levels) for a in curriculum.attributes.values()), default=1)):
            curriculum.set_global_level(level)
            configs.append(curriculum.generate_configuration())
    try:
        configs = [
            dataclasses.replace(c, **{"seed": 0, "size": 10**6, **overrides}) for c in configs
        ]
        getattr(configs[0], "validate", lambda: None)()
    except (TypeError, AssertionError, ValueError) as error:
        fields = ", ".join(field.name for field in dataclasses.fields(configs[0]))
        raise KitError(f"`{name}` refuses its config: {error}. Its fields: {fields}.") from None
    return configs
