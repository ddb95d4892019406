"""Tells a visitor when a reply is none of a task's labels."""

from __future__ import annotations

from collections.abc import Sequence

from kit.rewards.extract import final_answer, normalise


def flag(reply: str, labels: Sequence[str]) -> str:
    """Return words to put beside a reply, or "" if it gives a label or the task has none."""
    given = {normalise(text) for text in (reply, *(final_answer(reply) or ())[:1])}
    return "Not one of the labels." if labels and given.isdisjoint(map(normalise, labels)) else ""
