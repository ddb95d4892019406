"""Several tasks as one. Their problems take turns, and each keeps its own rewards and score."""

from __future__ import annotations

import copy
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kit.seeds import fingerprint_of
from kit.types import (
    Demonstrates,
    Env,
    Episode,
    KitError,
    Message,
    Problem,
    Sample,
    Step,
    Task,
    as_reward,
)


@dataclass
class _PartEnv:
    """An episode of one part."""

    task: Task
    env: Env
    turns: int = 0

    def prompt(self) -> str | list[Message]:
        return self.env.prompt()

    def step(self, reply: str) -> Step:
        step = self.env.step(reply)
        self.turns += 1
        # The rollout knows only the limit of the longest part.
        return step if self.turns < self.task.max_turns else replace(step, done=True)

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


class Mixture(Task):
    """A task made of named parts. Each problem's column `task` says which part it is from."""

    def __init__(self, parts: Mapping[str, Task]) -> None:
        self.parts = dict(parts)
        tasks = list(parts.values())
        if any(isinstance(task, Mixture) for task in tasks):
            raise KitError("A mixture can't be a part of another. Put all the parts in one dict.")
        credits = {task.credit for task in tasks if task.max_turns > 1} or {"state"}
        if len(credits) > 1:
            told = ", ".join(f"`{name}` by {task.credit}" for name, task in parts.items())
            raise KitError(
                f"Tasks of several turns must give credit alike to be mixed, but these pay {told}. "
                "Train them in separate runs."
            )
        (self.credit,) = credits
        self.name = "+".join(parts)
        self.levels = max(task.levels for task in tasks)
        self.max_turns = max(task.max_turns for task in tasks)
        self.max_new_tokens = max(task.max_new_tokens for task in tasks)
        self.exploration = min(task.exploration for task in tasks)
        kinds = {task.demonstrates for task in tasks}
        # One part's bare answers are reason enough for a mixture to have no warm start.
        mixed: Demonstrates = "answers" if "answers" in kinds else "replies"
        self.demonstrates = kinds.pop() if len(kinds) == 1 else mixed
        self.score_name, self.fingerprint = _score_name(parts), _fingerprint(parts)
        self.rewards = tuple(
            replace(reward, name=f"{name}_{reward.name}", task=name)
            for name, task in parts.items()
            for reward in map(as_reward, task.rewards)
        )

    def with_parts(self, parts: Mapping[str, Task]) -> Mixture:
        """Return this mixture over the same parts, with other problems in them."""
        if parts == self.parts:
            return self
        other = copy.copy(self)
        other.parts = dict(parts)
        other.score_name, other.fingerprint = _score_name(parts), _fingerprint(parts)
        return other

    def _inner(self, problem: Problem) -> tuple[str, Task, Problem]:
        index, place = divmod(problem.index, len(self.parts))
        name, task = list(self.parts.items())[place]
        size, level = task.size(problem.split), min(problem.level, task.levels - 1)
        return name, task, task.problem(problem.split, level, index % size if size else index)

    def size(self, split: str) -> int | None:
        """Training repeats the problems of smaller parts. Held-out splits repeat nothing."""
        sizes = [size for task in self.parts.values() if (size := task.size(split)) is not None]
        if split != "train" or 0 in sizes:
            return min(sizes) * len(self.parts) if sizes else None
        return max(sizes) * len(self.parts) if len(sizes) == len(self.parts) else None

    def problem(self, split: str, level: int, index: int) -> Problem:
        name, _, inner = self._inner(Problem(split, level, index))
        return Problem(split, level, index, {**inner.data, "task": name})

    def start(self, problem: Problem) -> _PartEnv:
        _, task, inner = self._inner(problem)
        return _PartEnv(task, task.start(inner))

    def lead_in(self, problem: Problem, rng: random.Random) -> list[str]:
        _, task, inner = self._inner(problem)
        return task.lead_in(inner, rng)

    def demonstrate(self, env: _PartEnv, rng: random.Random, expert: bool) -> str | None:
        return env.task.demonstrate(env.env, rng, expert)

    def picture(self, env: _PartEnv) -> str | None:
        return env.task.picture(env.env)

    def score(self, episode: Episode) -> float | None:
        _, task, inner = self._inner(episode.problem)
        return task.score(replace(episode, problem=inner))

    def solved(self, sample: Sample, scores: Mapping[str, float | None]) -> bool | None:
        own = {name: value for name, value in scores.items() if value is not None}
        return self.parts[sample.columns["task"]].solved(sample, own or scores)


def _score_name(parts: Mapping[str, Task]) -> str:
    names = {task.score_name for task in parts.values()}
    return names.pop() if len(names) == 1 else "score"


def _fingerprint(parts: Mapping[str, Task]) -> str:
    return fingerprint_of([(task.name, task.fingerprint, task.system) for task in parts.values()])


def parts_of(task: Task) -> Mapping[str, Task]:
    """Return a mixture's parts by name. Any other task is its own only part, with the name ""."""
    return task.parts if isinstance(task, Mixture) else {"": task}


def repeats(task: Task, level: int, index: int) -> bool:
    """Say whether a problem is a lower level's over again, because its part has no such level."""
    parts = list(parts_of(task).values())
    return level >= parts[index % len(parts)].levels
