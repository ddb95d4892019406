"""What a task says of each step of an episode, for the replays and the live app."""

from __future__ import annotations

from collections.abc import Iterable

from kit.rollout import State, started
from kit.types import Problem, Scorecard, Task


def scorecards(task: Task, problem: Problem, replies: Iterable[str]) -> list[Scorecard | None]:
    """Return the task's rating of the start, and of what follows each reply."""
    with started(task, State(problem)) as env:
        cards = [task.scorecard(env)]
        for reply in replies:
            env.step(reply)
            cards.append(task.scorecard(env))
    return cards
