"""A task of one reply, with Python functions that the model may call before it gives that reply."""

from __future__ import annotations

import copy
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kit.messages import read_reply, write_reply
from kit.rollout import messages_of
from kit.seeds import fingerprint_of
from kit.tasks.data.columns import named
from kit.tasks.data.dataset import DatasetTask
from kit.tasks.data.messages import messages_in
from kit.tasks.questions import QuestionTask
from kit.tools.toolbox import Toolbox
from kit.types import (
    Demonstrates,
    Env,
    Episode,
    KitError,
    Message,
    Policy,
    Problem,
    Sample,
    Step,
    Task,
)

_TRANSCRIPTS = ("messages", "conversations", "transcript", "completion")
_CALL_TOKENS = 128  # room for a call, in a task whose answers are short
_UNCHANGED = ("name", "levels", "rewards", "replaced_rewards", "score_name", "exploration")


@dataclass
class ToolEnv:
    """A reply with calls gets their results. The first reply without any goes to `env`."""

    env: Env
    toolbox: Toolbox
    next_messages: list[Message]
    demonstration: list[str]  # the replies of the row's transcript, if it has one
    messages: list[Message] = field(default_factory=list)  # all that follows the prompt
    turns: int = 0
    made: int = 0
    failed: int = 0

    def prompt(self) -> list[Message]:
        return self.next_messages

    def step(self, reply: str) -> Step:
        self.turns += 1
        self.messages.append(message := read_reply(reply, self.made))
        calls = message.get("tool_calls")
        if calls and self.turns <= self.toolbox.iterations:
            self.next_messages, failed = self.toolbox.answer(calls)
            self.messages += self.next_messages
            self.made, self.failed = self.made + len(calls), self.failed + failed
            step = Step(info={"valid": not failed})
        else:
            step = replace(self.env.step(reply), done=True)
        counts = {"calls_made": self.made, "calls_failed": self.failed}
        return replace(step, info={**step.info, **counts, "tool_messages": list(self.messages)})

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


class ToolTask(Task):
    """`task` with tools. An episode is paid as a whole, and the results carry no loss."""

    demonstrates: Demonstrates = "replies"

    def __init__(self, task: Task, toolbox: Toolbox) -> None:
        if task.max_turns > 1:
            raise KitError(
                f"tools= is for tasks of one reply, but `{task.name}` has several turns. Run the "
                "tools in its environment's `step`."
            )
        self.task, self.toolbox = task, toolbox
        for name in _UNCHANGED:
            setattr(self, name, getattr(task, name))
        self.max_turns = toolbox.iterations + 1
        least = 0 if isinstance(task, DatasetTask) else _CALL_TOKENS  # data has its own option
        self.max_new_tokens = max(task.max_new_tokens, least)
        self.fingerprint = self._fingerprint()

    def _fingerprint(self) -> str:
        limits = (self.toolbox.iterations, self.toolbox.characters)
        return fingerprint_of(self.task.fingerprint, self.toolbox.schemas, limits)

    def around(self, task: Task) -> ToolTask:
        """Return these tools around the same task, with other problems in it."""
        if task is self.task:
            return self
        other = copy.copy(self)
        other.task, other.score_name = task, task.score_name
        other.fingerprint = other._fingerprint()
        return other

    @property
    def system(self) -> str:
        return self.task.system

    @system.setter
    def system(self, text: str) -> None:
        self.task.system = text

    def __repr__(self) -> str:
        return f"With the tools {', '.join(self.toolbox.functions)}: {self.task!r}"

    def size(self, split: str) -> int | None:
        return self.task.size(split)

    def problem(self, split: str, level: int, index: int) -> Problem:
        return self.task.problem(split, level, index)

    def start(self, problem: Problem) -> ToolEnv:
        env, transcript = self.task.start(problem), _transcript_in(problem.data)
        prompt = messages_of(env)
        if asked := _after_question(transcript):
            # The prompt is this conversation less its last reply, so it shows the calls.
            prompt, transcript = prompt[: _after_question(prompt)] or prompt, transcript[asked:]
        replies = [write_reply(message) for message in transcript if message["role"] == "assistant"]
        return ToolEnv(env, self.toolbox, self.toolbox.offered_in(prompt), replies)

    def demonstrate(self, env: Any, rng: random.Random, expert: bool) -> str | None:
        """Return the transcript's next reply. A bare answer would teach the model not to call."""
        return next(iter(env.demonstration[env.turns :]), None) if expert else None

    def baselines(self) -> Mapping[str, Policy]:
        return {name: _Unaided(policy) for name, policy in self.task.baselines().items()}

    def score(self, episode: Episode) -> float | None:
        return self.task.score(replace(episode, turns=episode.turns[-1:]))

    def solved(self, sample: Sample, scores: Mapping[str, float | None]) -> bool | None:
        return self.task.solved(sample, scores)


@dataclass(frozen=True)
class _Unaided:
    """A baseline of the task without tools, which expects that task's environments."""

    policy: Policy

    def sample(self, queries: Any, n: int, sampling: Any) -> Any:
        return self.policy.sample([replace(q, env=q.env.env) for q in queries], n, sampling)


def questions_of(task: Task) -> QuestionTask:
    """Return the questions that a task asks, with tools or not. An environment has blank ones."""
    inner = task.task if isinstance(task, ToolTask) else task
    return inner if isinstance(inner, QuestionTask) else QuestionTask()


def _transcript_in(row: Mapping[str, Any]) -> list[Message]:
    """Return a row's messages that end with the assistant's answer, if it has any."""
    for column in named(row, _TRANSCRIPTS):
        messages = messages_in(row[column], f"The column {column}")
        if messages and messages[-1]["role"] == "assistant":
            return messages
    return []


def _after_question(messages: list[Message]) -> int:
    return max((i + 1 for i, m in enumerate(messages) if m["role"] == "user"), default=0)
