"""The episodes that a Space replays, as the data that its script reads."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from kit.evaluation.scale import number
from kit.publishing.facts import Facts, score_of
from kit.publishing.space.labels import flag
from kit.publishing.space.steps import remarks, scorecards
from kit.templating import data_address, shortened
from kit.types import Scorecard

_LONGEST_TEXT = 6000


def replay_of(facts: Facts) -> dict[str, Any] | None:
    """Line the stages' episodes up by problem, holding each picture once."""
    if not facts.episodes:
        return None
    pictures: dict[str, int] = {}
    rows = list(zip(*facts.episodes.values(), strict=False))
    scores = [score_of(row[-1]) for row in rows]
    median = statistics.median(facts.scores or scores)
    first = min(range(len(rows)), key=lambda index: abs(scores[index] - median))
    tags = {scores.index(min(scores)): "worst", scores.index(max(scores)): "best"}
    tags = {**(tags if len(tags) == 2 else {}), first: "typical"}
    has_levels = any(row[0]["level"] for row in rows)
    problems = [
        {
            "tag": tags.get(index),
            "level": f"Level {row[0]['level']}, where 0 is the easiest." if has_levels else "",
            "question": shortened(facts.question(row[0]), _LONGEST_TEXT),
            "picture": data_address(svg) if (svg := _asked_about(row[0])) else None,
            "answer": shortened(facts.answer(row[-1]), _LONGEST_TEXT),
            "episodes": {
                stage: {
                    "result": facts.scale.mark(score_of(episode)),
                    "steps": _steps(facts, episode, pictures),
                    "turns": [_turn(saved) for saved in episode["turns"]],
                    "flag": flag(episode["turns"][-1]["reply"], facts.label_replies),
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


def saved_scorecards(facts: Facts, episode: Mapping[str, Any]) -> list[Scorecard | None]:
    """Play a saved episode again to rate its steps. Only a built-in task is at hand for that."""
    replies = [turn["reply"] for turn in episode["turns"]]
    if facts.task is None:
        return [None] * (len(replies) + 1)
    problem = facts.task.problem("test", episode["level"], episode["index"])
    return scorecards(facts.task, problem, replies)


def reply_of(turn: Mapping[str, Any]) -> str:
    """Return a saved turn's reply, as a visitor should read it."""
    text = turn["reply"].strip() or "(empty)"
    return f"{text} [cut off]" if turn.get("truncated") else text


def _asked_about(episode: Mapping[str, Any]) -> str | None:
    """Return the picture of a problem that has only the one, in its question."""
    is_only = not any(turn.get("picture") for turn in episode["turns"])
    return episode.get("picture") if is_only else None


def _steps(
    facts: Facts, episode: Mapping[str, Any], pictures: dict[str, int]
) -> list[dict[str, Any]]:
    """Describe the start and what follows each reply. New pictures are added to `pictures`."""
    turns, cards = episode["turns"], saved_scorecards(facts, episode)
    said = remarks(cards, turns[0]["prompt"])
    drawn = [moment.get("picture") for moment in (episode, *turns)]
    drawn[0] = None if _asked_about(episode) else drawn[0]
    paid = list(accumulate((float(turn["reward"] or 0) for turn in turns), initial=0.0))
    is_paid = len(turns) > 1 and any(paid)
    so_far = [f"Reward so far {number(total)}" if is_paid else "" for total in paid]
    return [
        {
            "picture": pictures.setdefault(svg, len(pictures)) if svg else None,
            "score": f"Quality {number(card.quality)}" if card else reward,
            "critique": remark,
        }
        for svg, reward, card, remark in zip(drawn, so_far, cards, said, strict=True)
    ]


def _turn(saved: Mapping[str, Any]) -> dict[str, Any]:
    reward = float(saved["reward"] or 0)
    return {
        "prompt": shortened(saved["prompt"], _LONGEST_TEXT),
        "reply": shortened(reply_of(saved), _LONGEST_TEXT),
        "reward": number(reward, "+") if reward else None,
        "sign": "up" if reward > 0 else "down",
        "valid": bool(saved.get("info", {}).get("valid", True)),
    }
