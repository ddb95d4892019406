"""The episodes that a Space replays, as the data that its script reads."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import Any

from kit.publishing.facts import Facts
from kit.publishing.formatting import number
from kit.templating import data_address, shortened
from kit.types import Task

_LONGEST_TEXT = 6000


def replay_of(facts: Facts) -> dict[str, Any] | None:
    """Line the stages' episodes up by problem, holding each picture once."""
    if not facts.episodes:
        return None
    pictures: dict[str, int] = {}

    def picture(svg: str | None) -> int | None:
        return pictures.setdefault(svg, len(pictures)) if svg else None

    def turn(saved: Mapping[str, Any]) -> dict[str, Any]:
        reward = float(saved["reward"] or 0)
        return {
            "prompt": shortened(saved["prompt"], _LONGEST_TEXT),
            "reply": shortened(saved["reply"], _LONGEST_TEXT),
            "reward": number(reward, "+") if reward else None,
            "sign": "up" if reward > 0 else "down",
            "valid": bool(saved.get("info", {}).get("valid", True)),
            "picture": picture(saved.get("picture")),
        }

    rows = list(zip(*facts.episodes.values(), strict=False))
    scores = [float(row[-1]["score"] or 0) for row in rows]
    median = statistics.median(facts.scores or scores)
    first = min(range(len(rows)), key=lambda index: abs(scores[index] - median))
    tags = {scores.index(min(scores)): "worst", scores.index(max(scores)): "best"}
    tags = {**(tags if len(tags) == 2 else {}), first: "typical"}
    problems = [
        {
            "tag": tags.get(index),
            "note": _critique(facts.task, row[0]),
            "episodes": {
                stage: {
                    "score": number(episode["score"]),
                    "picture": picture(episode.get("picture")),
                    "turns": [turn(saved) for saved in episode["turns"]],
                }
                for stage, episode in zip(facts.episodes, row, strict=True)
            },
        }
        for index, row in enumerate(rows)
    ]
    return {
        "stages": list(facts.episodes),
        "first": first,
        "problems": problems,
        "pictures": [data_address(svg) for svg in pictures],
    }


def _critique(task: Task | None, episode: Mapping[str, Any]) -> str:
    """Ask a built-in task what was most wrong when an episode began."""
    if task is None:
        return ""
    card = task.scorecard(task.start(task.problem("test", episode["level"], episode["index"])))
    return f"At the start: {card.critique}" if card and card.critique else ""
