"""Test a task against the contract that training relies on. No model is needed."""

from __future__ import annotations

import copy
import json
import math
import numbers
import random
import re
import reprlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from kit.rollout import State, messages_of, started, take_turn, text_of
from kit.tasks.load import load_task
from kit.tasks.mixture import Mixture
from kit.templating import render
from kit.types import SPLITS, Env, KitError, Message, Problem, Query, Reply, Task, Turn

ODD_REPLIES = ("", "I am not sure.", "-1.5e9", "²½ 你好 {x} <b>\n", "7 " * 300)
PLAYED = 3  # problems of each level that are played to the end, in each way

Player = Callable[[Env, random.Random], str]


@dataclass(frozen=True, repr=False)
class TaskCheck:
    """The report on a task that passed: what each check found."""

    task: str
    checks: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"  {name:<12} {found}" for name, found in self.checks.items()]
        return "\n".join([f"The task `{self.task}` passed.", *lines])

    def _repr_html_(self) -> str:
        summary = [f"The task {self.task} passed."]
        rows = [(f"✓ {name}", found) for name, found in self.checks.items()]
        return render(
            "tasks/templates/table.html", summary=summary, header=(), rows=rows, pictures=()
        )


def check_task(task: Any, problems: int = 100) -> TaskCheck:
    """Check that episodes replay exactly and end, and that the splits share no problem.

    `task` is anything that `load_task` takes. The splits are compared on the first `problems` of
    each level. A task that fails raises KitError, which lists each fault with its fix.
    """
    if problems < 1:
        raise KitError(f"`problems` is {problems}, but the check needs at least 1.")
    task = load_task(task)
    for name, part in task.parts.items() if isinstance(task, Mixture) else ():
        try:
            check_task(part, problems)
        except KitError as fault:
            raise KitError(f"In the part `{name}`: {fault}") from fault
    with _explaining_errors("making a problem"):
        _check_settings(task)
        sample = {split: _problems(task, split, problems) for split in SPLITS}
    played = [p for p in sample["train"] if p.index < PLAYED]
    episodes = [
        (problem, _play(task, problem, player, problem.seed))
        for problem in played
        for player in _players(task)
    ]
    checks: dict[str, Callable[[], str]] = {
        "determinism": lambda: _check_replays(task, episodes),
        "ending": lambda: _check_ending(task, played, episodes),
        "splits": lambda: _check_splits(task, sample),
    }
    turns = sum(len(turns) for _, turns in episodes)
    found, faults = {"replies": f"{turns} replies were taken, empty and odd ones among them."}, []
    for name, check in checks.items():
        try:
            with _explaining_errors("replaying a problem"):
                found[name] = check()
        except KitError as fault:
            faults.append(f"- {name}: {fault}")
    if faults:
        raise KitError("\n".join([f"The task `{task.name}` failed its check.", *faults]))
    return TaskCheck(task.name, found)


@contextmanager
def _explaining_errors(doing: str, fix: str = "Fix that line.") -> Iterator[None]:
    try:
        yield
    except KitError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise KitError(
            f"The task raised {type(error).__name__} while {doing}: {error}\n"
            f"  at {frame.filename}:{frame.lineno}: {frame.line}\n{fix}"
        ) from error


def _name(problem: Problem) -> str:
    return f"{problem.split} problem {problem.index} of level {problem.level}"


def _check_settings(task: Task) -> None:
    if task.credit not in ("state", "episode"):
        raise KitError(f'The task\'s `credit` is {task.credit!r}. Set it to "state" or "episode".')
    for name in ("levels", "max_turns", "max_new_tokens"):
        if not isinstance(value := getattr(task, name), int) or value < 1:
            raise KitError(f"The task's `{name}` is {value!r}. Set it to a whole number above 0.")


def _problems(task: Task, split: str, count: int) -> list[Problem]:
    size = task.size(split)
    if size == 0 and split != "validation":
        raise KitError(f"The task's {split} split is empty. Give it at least one problem.")
    problems = []
    for level in range(task.levels):
        for index in range(count if size is None else min(size, count)):
            problem = task.problem(split, level, index)
            if (
                not isinstance(problem, Problem)
                or problem.seed != Problem(split, level, index).seed
            ):
                raise KitError(
                    f"problem({split!r}, {level}, {index}) returned {reprlib.repr(problem)}. "
                    "Return kit.Problem(split, level, index, data), with those three unchanged."
                )
            try:
                json.dumps(dict(problem.data))
            except TypeError as error:
                raise KitError(
                    f"The data of {_name(problem)} isn't JSON: {error}. "
                    "Use text, numbers, lists and dicts."
                ) from None
            problems.append(problem)
    return problems


def _prompt(env: Env) -> list[Message]:
    prompt: object = env.prompt()
    is_chat = isinstance(prompt, list | tuple) and all(
        isinstance(message, dict)
        and "role" in message
        and isinstance(message.get("content"), str | list)
        for message in prompt
    )
    if not (isinstance(prompt, str) or is_chat) or not prompt:
        raise KitError(
            f"{type(env).__name__}.prompt returned {reprlib.repr(prompt)}. "
            'Return some text, or a list of {"role": ..., "content": ...} messages.'
        )
    return copy.deepcopy(messages_of(env))


def _players(task: Task) -> list[Player]:
    """Return the ways to play: the task's demonstrations, words from the prompt, odd replies."""

    def quote(env: Env, rng: random.Random) -> str:
        text = text_of(_prompt(env))
        numbers = re.findall(r"\d+", text) or [str(rng.randrange(10))]
        return str(rng.choice(rng.choice([numbers, re.findall(r"\w+", text) or numbers])))

    def show(expert: bool) -> Player:
        return lambda env, rng: task.demonstrate(env, rng, expert) or quote(env, rng)

    def say(reply: str) -> Player:
        return lambda env, rng: reply

    return [show(True), show(False), quote, *map(say, ODD_REPLIES)]


def _play(task: Task, problem: Problem, player: Player, seed: int) -> list[Turn]:
    rng = random.Random(seed)
    turns: list[Turn] = []
    with (
        _explaining_errors(f"playing {_name(problem)}"),
        started(task, State(copy.deepcopy(problem))) as env,
    ):
        while len(turns) < task.max_turns and not (turns and turns[-1].step.done):
            query, reply = Query(_prompt(env)), player(env, rng)
            fix = "A model may write anything: return a Step with a low reward for such a reply."
            with _explaining_errors(f"taking the reply {reprlib.repr(reply)}", fix):
                turn = take_turn(env, query, Reply(reply))
            reward: object = turn.step.reward
            if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
                raise KitError(
                    f"The reply {reprlib.repr(reply)} was paid {reward!r}. Pay a finite number."
                )
            turns.append(copy.deepcopy(turn))
    return turns


def _check_replays(task: Task, episodes: Sequence[tuple[Problem, list[Turn]]]) -> str:
    for problem, turns in episodes:
        again = task.problem(problem.split, problem.level, problem.index)
        if again != problem:
            raise KitError(
                f"Asked twice for {_name(problem)}, problem() gave different data. Draw from "
                "random.Random(kit.Problem(split, level, index).seed), and never change the data."
            )
        # Side by side on one problem, as in a group, so that shared state shows.
        state = State(copy.deepcopy(again))
        with started(task, state) as first, started(task, state) as second:
            for number, turn in enumerate(turns, 1):
                for env in (first, second):
                    replayed = take_turn(env, Query(_prompt(env)), turn.reply)
                    if replayed != turn:
                        part = "prompt" if replayed.prompt != turn.prompt else "step"
                        before, after = getattr(turn, part), getattr(replayed, part)
                        raise KitError(
                            f"With the same replies, turn {number} of {_name(problem)} gave "
                            f"{before!r:.200}, and then {after!r:.200}. "
                            "Draw from random.Random(problem.seed), change nothing in prompt(), "
                            "and keep each episode's state in its own environment."
                        )
    return f"{len(episodes)} episodes replayed exactly, two side by side."


def _check_ending(
    task: Task, played: Sequence[Problem], episodes: Sequence[tuple[Problem, list[Turn]]]
) -> str:
    for level in range(task.levels):
        if not any(turns[-1].step.done for problem, turns in episodes if problem.level == level):
            raise KitError(
                f"No episode of level {level} ended within max_turns = {task.max_turns}. Return "
                "Step(done=True) when the game is won or the turns run out, or raise `max_turns`."
            )
    for problem in played if task.credit == "state" else ():
        lead_in = task.lead_in(problem, random.Random(problem.seed))
        with started(task, State(problem)) as env:
            if len(lead_in) >= task.max_turns or any(env.step(reply).done for reply in lead_in):
                raise KitError(
                    f"The lead-in of {_name(problem)} leaves no turn to train on. Stop it earlier."
                )
    ended = sum(turns[-1].step.done for _, turns in episodes)
    rest = "; the limit cut the rest short" * (ended < len(episodes))
    return f"{ended} of {len(episodes)} episodes ended within {task.max_turns} turns{rest}."


def _check_splits(task: Task, sample: dict[str, list[Problem]]) -> str:
    """Call two problems the same if they open alike and answer the same players alike."""
    problems = [problem for split in SPLITS for problem in sample[split]]

    @cache
    def transcript(i: int) -> str:
        plays = [_play(task, problems[i], player, 0) for player in _players(task)[:3]]
        return repr([(t.prompt, t.reply.text, t.step.reward) for turns in plays for t in turns])

    openings: dict[str, list[int]] = {}
    for i, problem in enumerate(problems):
        with started(task, State(problem)) as env:
            opening = text_of(_prompt(env))
        for j in openings.setdefault(opening, []):
            if problems[j].split != problem.split and transcript(i) == transcript(j):
                if task.max_turns > 1 and problems[j].data != problem.data:
                    continue  # They may differ in a secret that these players didn't reach.
                raise KitError(
                    f"{_name(problem).capitalize()} plays the same as {_name(problems[j])}: "
                    f"{opening[-120:]!r}. Give each split its own share of the possible problems. "
                    "If the two differ in a secret, put it in the problem's data."
                )
        openings[opening].append(i)
    counts = ", ".join(f"{len(sample[split])} {split}" for split in SPLITS)
    return f"No problem is in two splits, among {counts}."
