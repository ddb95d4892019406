"""An episode as the tokens that a trainer learns from."""

from __future__ import annotations

from dataclasses import dataclass

from kit.model.tree import Pair, Tokens
from kit.types import Episode


@dataclass(frozen=True)
class Trajectory:
    """`mask` is 1 on the completion's tokens that the policy wrote, and 0 on the environment's."""

    prompt: Tokens
    completion: Tokens
    mask: Tokens
    reward: float | None = None
    task: str = ""  # its part of a mixture

    @property
    def pair(self) -> Pair:
        return self.prompt, self.completion


def trajectory_of(episode: Episode, reward: float | None = None) -> Trajectory:
    """Each turn's prompt extends the turn before, so the last turn holds the whole conversation."""
    replies = [turn.reply for turn in episode.turns]
    whole = replies[-1].prompt_ids + replies[-1].ids
    mask = [0] * len(whole)
    for reply in replies:
        start = len(reply.prompt_ids)
        mask[start : start + len(reply.ids)] = [1] * len(reply.ids)
    start = len(replies[0].prompt_ids)
    task = str(episode.problem.data.get("task", ""))
    return Trajectory(whole[:start], whole[start:], tuple(mask[start:]), reward, task)
