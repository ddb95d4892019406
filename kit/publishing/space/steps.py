"""What a task says of each step of an episode, for the replays and the live app."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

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


def remarks(cards: Sequence[Scorecard | None], first_prompt: str) -> list[str]:
    """Say of each step why its reply was refused, if it was, and what is most wrong after it."""
    is_told = cards[0] is not None and cards[0].critique in first_prompt
    critic = "Critic" if is_told else "Critic (hidden from the model)"

    def remark(card: Scorecard) -> str:
        refusal = card.refusal and f"Refused: {card.refusal}. "
        return refusal + (card.critique and f"{critic}: {card.critique}")

    return [remark(card) if card else "" for card in cards]
