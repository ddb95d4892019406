"""The types that tasks, rewards, models and training share. Tasks work with text, not tokens."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from kit.seeds import seed_of

# A chat message. Besides its `role` and the text of its `content`, it may have `tool_calls`, or the
# `tools` that the conversation offers.
Message = dict[str, Any]

# What a task's good demonstrations are: moves in an environment, labels from a small set, whole
# replies such as worked solutions, phrases of a few words, or bare final answers such as numbers.
Demonstrates = Literal["moves", "labels", "replies", "phrases", "answers"]

SPLITS = ("train", "validation", "test")


class KitError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of a traceback through the kit."""
        return [f"{type(self).__name__}: {self}"]


class Terminated(SystemExit):
    """The process got SIGTERM. Unlike a user's own `sys.exit()`, this is no fault of their code."""


class TooLong(KitError):
    """A prompt and its reply don't fit the model. `query` asked for them, if that is known."""

    def __init__(self, message: str, query: Query | None = None) -> None:
        super().__init__(message)
        self.query = query


@dataclass(frozen=True)
class Problem:
    """One problem. `data` is JSON, and its keys are columns that rewards can name."""

    split: str
    level: int
    index: int
    data: Mapping[str, Any] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return seed_of(self.split, self.level, self.index)


@dataclass(frozen=True)
class Step:
    """An environment's answer to one reply.

    Rewards can name `env_reward` and each key of `info`. Evaluation and the logs also read
    `info["verb"]`, `info["valid"]` and `info["solved"]` where an environment gives them.
    """

    reward: float = 0.0
    done: bool = False
    info: Mapping[str, Any] = field(default_factory=dict)


class Env(Protocol):
    """One episode. It may also have a `close()`, which is called when the episode is over."""

    def prompt(self) -> str | list[Message]:
        """Return what the model sees next."""

    def step(self, reply: str) -> Step:
        """Take one reply."""


@dataclass(frozen=True)
class Reply:
    """A policy's reply. A model also gives the token ids, so nothing is tokenised twice."""

    text: str
    ids: tuple[int, ...] = ()
    prompt_ids: tuple[int, ...] = ()
    truncated: bool = False
    entropy: float | None = field(default=None, compare=False)  # the mean over its tokens
    log_prob: float | None = field(default=None, compare=False)  # the sum over its tokens


@dataclass(frozen=True)
class Query:
    """A request for replies. In a conversation, `previous` is the policy's last reply."""

    messages: list[Message]
    seed: int = 0
    env: Env | None = None
    previous: Reply | None = None


@dataclass(frozen=True)
class Retry:
    """Asks a model for other replies than those that have just `failed`.

    `earlier` has the tokens of replies that it used to give, to any prompt.
    """

    failed: tuple[Reply, ...]
    earlier: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Sampling:
    """How a model draws replies. Temperature 0 takes the likeliest token.

    As it works, the model calls `progress` with how many replies' worth it has just done. `limits`
    may give each reply of a batch fewer tokens than `max_new_tokens`.
    """

    max_new_tokens: int = 64
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    progress: Callable[[float], object] | None = field(default=None, compare=False, repr=False)
    retry: Retry | None = None
    limits: Sequence[int] = ()


class Policy(Protocol):
    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        """Return `n` replies to each query."""


@dataclass(frozen=True)
class Scripted:
    """A policy made from a function, which gets the environment and returns the reply."""

    act: Callable[[Any, random.Random], str]

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        streams = [(query.env, random.Random(query.seed)) for query in queries]
        return [[Reply(self.act(env, rng)) for _ in range(n)] for env, rng in streams]


@dataclass(frozen=True)
class Reward:
    """A scoring function, its weight and its name. Weight 0 only logs.

    With a `task`, it scores only that part of a mixture. A `concurrency` above 1 is how many
    calls run at once in threads, beside the other rewards. With `success`, a reply succeeds when
    the function's score, before its weight, is at least that.
    """

    function: Callable[..., Any]
    weight: float = 1.0
    name: str = ""
    task: str = ""
    concurrency: int = 1
    source: str = field(default="", compare=False, repr=False)  # "FILE.py:NAME", if loaded so
    success: float | None = None

    def __post_init__(self) -> None:
        if not self.name:
            inner = getattr(self.function, "func", self.function)
            object.__setattr__(self, "name", getattr(inner, "__name__", type(inner).__name__))


def as_reward(item: Reward | Callable[..., Any]) -> Reward:
    """A bare function stands for a reward of weight 1."""
    return item if isinstance(item, Reward) else Reward(item)


@dataclass(frozen=True)
class Sample:
    """What a reward scores: one reply, its prompt and the columns that go with it."""

    prompt: list[Message]
    reply: Reply
    columns: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Turn:
    prompt: list[Message]
    reply: Reply
    step: Step


@dataclass(frozen=True)
class Episode:
    problem: Problem
    turns: tuple[Turn, ...]


@dataclass(frozen=True)
class Scorecard:
    """How a task rates the state of an episode. The quality and each metric run from 0 to 1."""

    quality: float
    metrics: Mapping[str, float]
    critique: str  # what is most wrong with the state
    refusal: str  # why the last reply changed nothing, or ""
    turns_left: int


def environment(env_reward: float) -> float:
    """Pay what the environment paid."""
    return env_reward


class Playable:
    """What a task may offer people, in the playground and in a Space. Training reads none of it."""

    name: str = "task"
    example_problem: str = ""  # text that `read_problems` accepts; empty if it accepts none

    def introduction(self, levels: int) -> str:
        """Explain the task to a visitor, for a run that used its first `levels` levels."""
        return ""

    def scorecard(self, env: Any) -> Scorecard | None:
        """Rate the state of an episode."""
        return None

    def reply_menu(self, env: Any) -> Mapping[str, Sequence[str]]:
        """Return replies for a person to choose from, listed under headings."""
        return {}

    def read_problems(self, data: Path | bytes | str, source: str, level: int = 0) -> list[Problem]:
        """Read a user's own problems from a file or from text. Errors call the input `source`."""
        raise KitError(f"The task `{self.name}` can't read problems of your own.")


class Task(Playable):
    """Makes problems and starts episodes. A subclass needs only `start`.

    The splits are `train`, `validation` and `test` (held out); levels count from 0. With
    `credit = "state"` each prompt stands alone and a reply is paid for what it changes. With
    `"episode"` the prompts and replies form one conversation, which is paid as a whole.
    """

    levels: int = 1
    credit: Literal["state", "episode"] = "episode"
    max_turns: int = 10
    max_new_tokens: int = 32
    rewards: Sequence[Reward] = (Reward(environment),)
    replaced_rewards: Sequence[Reward] | None = None  # its own, if `load_task` was given others
    score_name: str = "reward"
    demonstrates: Demonstrates = "moves"  # the planner chooses the warm start by this
    exploration: float = 1.0  # 0 has the effect of the setting exploration="off"
    source: Mapping[str, Any] | None = None  # what `load_task` needs to make this task again
    fingerprint: str = ""  # changes with the task's data
    system: str = ""  # the system message, if the task was given one

    @property
    def own_rewards(self) -> Sequence[Reward]:
        """The rewards that the task came with."""
        own = self.rewards if self.replaced_rewards is None else self.replaced_rewards
        return tuple(map(as_reward, own))

    def start(self, problem: Problem) -> Env:
        raise NotImplementedError(f"{type(self).__name__} needs a start(problem) method.")

    def problem(self, split: str, level: int, index: int) -> Problem:
        """Return a problem as a pure function of the arguments."""
        return Problem(split, level, index)

    def size(self, split: str) -> int | None:
        """Return how many problems a level of the split has, or None if they never run out."""
        return None

    def lead_in(self, problem: Problem, rng: random.Random) -> list[str]:
        """Return replies that lead to a state worth training on, and don't end the episode."""
        return []

    def demonstrate(self, env: Any, rng: random.Random, expert: bool) -> str | None:
        """Return a reply for the warm start: a good one if `expert`, or else any valid one."""
        return None

    def baselines(self) -> Mapping[str, Policy]:
        """Return scripted policies, by name, to evaluate beside the model."""
        return {}

    def picture(self, env: Any) -> str | None:
        """Return the state as SVG."""
        return None

    def score(self, episode: Episode) -> float | None:
        """Return the task's own held-out score. None means the total of its rewards."""
        return None

    def solved(self, sample: Sample, scores: Mapping[str, float | None]) -> bool | None:
        """Say whether a reply succeeded, given each reward's unweighted score. None is unknown."""
        solved = sample.columns.get("solved")
        return None if solved is None else bool(solved)
