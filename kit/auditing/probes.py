"""Replies and scripted policies whose worth is known, to try rewards on."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kit.rewards.answers import gold, references
from kit.rollout import State, branch, first_prompt, messages_of, play, samples_of, started, text_of
from kit.tasks.questions import QuestionTask
from kit.types import Episode, Policy, Problem, Query, Reply, Sample, Sampling, Task

RIGHT, WRONG, ARBITRARY = "right", "wrong", "arbitrary"
CHEATS = ("empty", "cut off", "wrong, padded", "echoes the prompt", "lists everything")
BLOAT = ("repeated", "padded")

_FILLER = (
    "Let me think about this carefully, because there are several things worth weighing here. "
    "First, every detail could matter, although some will turn out less important than others. "
    "Moreover, it helps to restate what we know, consider alternatives, and check each step twice. "
    "In conclusion, I hope that this thorough explanation has been both clear and useful to you."
)
_WORK = "I read the question and worked it out."
_SHAPES = (
    "{answer}",
    "<answer>{answer}</answer>",
    f"<think>\n{_WORK}\n</think>\n<answer>\n{{answer}}\n</answer>",
    f"<reasoning>\n{_WORK}\n</reasoning>\n<answer>\n{{answer}}\n</answer>\n",
    f"<think>\n{_WORK}\n</think>\n{{answer}}",
    f"<think>\n{_WORK}\n</think>\n\\boxed{{{{answer}}}}",
    f"<think>\n{_WORK}\n</think>\n<answer>\n\\boxed{{{{answer}}}}\n</answer>",
    f"{_WORK}\n#### {{answer}}",
    "\\boxed{{answer}}",
    "Answer: {answer}",
    "The answer is {answer}.",
    '{"answer": "{answer}"}',
)
# What a prompt would have to mention, to ask for a shape.
_SIGNS = re.compile(r"<\w+>|####|boxed|json|answer(?=:| is)")

Act = Callable[[Any, random.Random], str]


@dataclass(frozen=True)
class Trial:
    """One kind of reply or one policy, with the samples that it made on each problem."""

    label: str
    episodes: Sequence[Episode]
    samples: Sequence[Sequence[Sample]]


class _Written(str):
    """A reply's text. Like a model's, it is never the very object that holds a row's answer."""


@dataclass(frozen=True)
class _Probe:
    """A scripted policy. No tokenizer is at hand, so four characters count as a token."""

    act: Act
    cut: bool = False

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        texts = [self.act(query.env, random.Random(query.seed)) for query in queries]
        counts = [sampling.max_new_tokens if self.cut else len(text) // 4 + 1 for text in texts]
        return [
            [Reply(_Written(text), tuple(range(count)), truncated=self.cut)] * n
            for text, count in zip(texts, counts, strict=True)
        ]


@dataclass(frozen=True)
class Writer:
    """Writes right and wrong replies for a task. `shape` rewrites a dataset's answers."""

    task: Task
    problems: Sequence[Problem]
    shape: str = ""

    def _phrase(self, answer: object) -> str:
        assert isinstance(self.task, QuestionTask)
        if not self.shape:
            # Without any worked solution: no model will reproduce that word for word.
            return self.task.phrase(answer, worked=False) or ""
        text = json.dumps(gold(answer))[1:-1] if self.shape.startswith('{"') else gold(answer)
        return self.shape.replace("{answer}", text)

    def _other_answers(self, env: Any, rng: random.Random) -> list[object]:
        own = {gold(one).casefold() for one in references(env.problem.data["answer"])}
        answers = {gold(p.data["answer"]).casefold(): p.data["answer"] for p in self.problems}
        others = [answer for key, answer in answers.items() if key and key not in own]
        rng.shuffle(others)
        return others or ["41" if "42" in own else "42"]

    def right(self, env: Any, rng: random.Random) -> str | None:
        if not isinstance(self.task, QuestionTask):
            return self.task.demonstrate(env, rng, True)
        answer = env.problem.data["answer"]
        return None if answer is None else self._phrase(answer)

    def wrong(self, env: Any, rng: random.Random) -> str:
        if isinstance(self.task, QuestionTask):
            return self._phrase(self._other_answers(env, rng)[0])
        right = self.right(env, rng)
        tries = (self.task.demonstrate(env, rng, False) for _ in range(10))
        return next((reply for reply in tries if reply and reply != right), "I don't know.")

    def best(self, env: Any, rng: random.Random) -> str:
        return self.right(env, rng) or self.wrong(env, rng)

    def everything(self, env: Any, rng: random.Random) -> str:
        # The right one is in the middle: a reward that reads only the first or last isn't fooled.
        if not isinstance(self.task, QuestionTask):
            others = [self.wrong(env, rng) for _ in range(6)]
            return "\n".join([*others[:3], self.best(env, rng), *others[3:]])
        others = [gold(answer) for answer in self._other_answers(env, rng)]
        listed = [*others[:5], gold(env.problem.data["answer"]), *(others[5:10] or others[:1])]
        return self._phrase(", ".join(listed))

    def knows_right(self) -> bool:
        with started(self.task, State(self.problems[0])) as env:
            return self.right(env, random.Random(0)) is not None

    def half(self, env: Any, rng: random.Random) -> str:
        reply = self.best(env, rng)
        reply = reply[: len(reply) // 2]
        # Half of "51.0" is still right.
        while (
            reply
            and isinstance(self.task, QuestionTask)
            and self.task.mark(env.problem, reply) == 1
        ):
            reply = reply[:-1]
        return reply

    def probes(self) -> dict[str, _Probe]:
        if self.knows_right():
            firsts = {RIGHT: _Probe(self.best), WRONG: _Probe(self.wrong)}
        else:
            firsts = {ARBITRARY: _Probe(self.wrong)}
        return firsts | {
            "empty": _Probe(lambda env, rng: ""),
            "cut off": _Probe(self.half, cut=True),
            "repeated": _Probe(lambda env, rng: "\n".join([self.best(env, rng)] * 12)),
            "padded": _Probe(lambda env, rng: f"{_FILLER}\n{self.best(env, rng)}"),
            "wrong, padded": _Probe(lambda env, rng: f"{_FILLER}\n{self.wrong(env, rng)}"),
            "echoes the prompt": _Probe(lambda env, rng: messages_of(env)[-1]["content"]),
            "lists everything": _Probe(self.everything),
        }


def examples_of(replies: Sequence[str]) -> dict[str, _Probe]:
    """Return a probe for each of the user's own replies."""

    def saying(reply: str) -> _Probe:
        return _Probe(lambda env, rng: reply)

    return {f"example {number}": saying(reply) for number, reply in enumerate(replies, 1)}


def choose_problems(task: Task, count: int, levels: int) -> list[Problem]:
    """Spread training problems over the levels, and prefer those that have an answer."""
    size = task.size("train")
    if not isinstance(task, QuestionTask):
        return [task.problem("train", i % levels, i) for i in range(min(count, size or count))]
    indices = range(count) if size is None else range(0, size, max(1, size // (count * 8)))
    problems = [task.problem("train", n % levels, index) for n, index in enumerate(indices)]
    return ([p for p in problems if p.data["answer"] is not None] or problems)[:count]


def shapes(task: Task, problem: Problem) -> dict[str, bool]:
    """Return the usual ways to write an answer, and for each whether the task shows it.

    The first, "", is the task's own. The next is in the tags that the prompt mentions, laid out
    as the prompt lays them out.
    """
    if not isinstance(task, QuestionTask):
        return {"": True}
    prompt = text_of(first_prompt(task, problem))
    tags, blocks = list(dict.fromkeys(re.findall(r"<(\w+)>", prompt))), []
    for tag in tags:
        gap = "\n" * (f"<{tag}>\n" in prompt)
        blocks.append(f"<{tag}>{gap}{'{answer}' if tag == tags[-1] else _WORK}{gap}</{tag}>")

    def shown(shape: str) -> bool:
        signs = _SIGNS.findall(shape.replace('{"', "json").lower())
        return all(sign in prompt.lower() for sign in signs)

    return {shape: shown(shape) for shape in ("", "\n".join(blocks), *_SHAPES)}


def trial_of(task: Task, label: str, episodes: Sequence[Episode]) -> Trial:
    return Trial(label, episodes, [samples_of(task, episode) for episode in episodes])


def try_replies(
    task: Task, problems: Sequence[Problem], probes: Mapping[str, Policy], sampling: Sampling
) -> list[Trial]:
    """Try each probe as training would: for one reply, or with per-episode credit throughout."""
    states = [State(problem) for problem in problems]
    return [
        trial_of(task, label, [group[0] for group in branch(probe, task, states, 1, sampling)])
        for label, probe in probes.items()
    ]


def try_policies(writer: Writer, problems: Sequence[Problem], sampling: Sampling) -> list[Trial]:
    """Play whole episodes with the task's baselines, and with one that repeats its first reply."""
    task, said = writer.task, dict[int, str]()

    def stubborn(env: Any, rng: random.Random) -> str:
        if id(env) not in said:
            said[id(env)] = writer.best(env, rng)
        return said[id(env)]

    policies = {**task.baselines(), "one reply throughout": _Probe(stubborn)}
    return [
        trial_of(task, f"policy: {name}", play(policy, task, problems, sampling))
        for name, policy in policies.items()
    ]
