"""What every one-question task shares: a row is an episode that ends after one reply."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kit.messages import with_system
from kit.rewards import accuracy
from kit.rewards.answers import gold, references
from kit.seeds import seed_of
from kit.types import Demonstrates, Episode, KitError, Message, Problem, Reward, Sample, Step, Task

_SPLIT_BY_HASH = ("train", "train", "train", "validation", "test")


def owns(split: str, question: str) -> bool:
    """Say whether a generated question belongs to a split. Seeds alone could give it to two."""
    home = _SPLIT_BY_HASH[seed_of(question) % len(_SPLIT_BY_HASH)]
    return home == (split if split in _SPLIT_BY_HASH else "test")


@dataclass(frozen=True)
class Question:
    task: QuestionTask
    problem: Problem

    def prompt(self) -> list[Message]:
        return with_system(self.problem.data["prompt"], self.task.system, self.task.example_turns)

    def step(self, reply: str) -> Step:
        return Step(done=True)


class QuestionTask(Task):
    """A task whose problems have a `prompt` and an `answer`. Its held-out score is accuracy.

    `reply` is the shape of a demonstration, such as "<answer>{answer}</answer>".
    """

    credit: Literal["state", "episode"] = "state"
    max_turns = 1
    score_name = "accuracy"
    rewards: Sequence[Reward] = (Reward(accuracy),)
    demonstrates: Demonstrates = "answers"
    reply = ""
    example_turns: Sequence[Message] = ()  # questions and replies that come before each question
    answer_labels: Sequence[str] = ()  # every possible `answer`, if they are a small closed set
    guessed_max_new_tokens: int = 0  # the planner may replace a limit that was only a guess

    def start(self, problem: Problem) -> Question:
        return Question(self, problem)

    def mark(self, problem: Problem, reply: str) -> float | None:
        """Return a reply's accuracy, or None if the problem has no answer."""
        own = self.own_rewards
        check: Callable[..., float | None] = own[0].function if own else accuracy
        return check(reply, problem.data["answer"])

    def score(self, episode: Episode) -> float | None:
        return self.mark(episode.problem, episode.turns[-1].reply.text)

    def solved(self, sample: Sample, scores: Mapping[str, float | None]) -> bool | None:
        mark = self.mark(Problem("train", 0, 0, sample.columns), sample.reply.text)
        return None if mark is None else mark >= 0.99

    def demonstrate(self, env: Any, rng: random.Random, expert: bool) -> str | None:
        """Return the row's answer if `expert`, or else the answer of a random training row."""
        answer = env.problem.data["answer"]
        if expert or answer is None:
            return self.phrase(answer, worked=True)
        for _ in range(20):
            index = rng.randrange(self.size("train") or 10**6)
            other = self.problem("train", env.problem.level, index).data["answer"]
            if other is not None:
                return self.phrase(other, worked=False)
        return None

    def phrase(self, answer: object, worked: bool) -> str | None:
        """Write an answer as a reply. `worked` keeps a solution that leads up to `####`."""
        if not (accepted := references(answer)):
            return None
        text = accepted[0]
        if self.reply and not (worked and "####" in text and "####" in self.reply):
            return self.reply.replace("{answer}", gold(text))
        if worked:
            return text
        return f"#### {gold(text)}" if "####" in text else gold(text)


def check_reply(reply: str) -> str:
    if reply and "{answer}" not in reply:
        raise KitError(f'reply={reply!r} needs "{{answer}}" in it, to show where the answer goes.')
    return reply
