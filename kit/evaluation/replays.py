"""Held-out episodes as they are saved, and which labels their replies confuse."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from kit.evaluation.behaviour import digest
from kit.pictures import as_svg, pictures_in
from kit.rewards.answers import gold
from kit.rewards.extract import as_text, final_answer, normalise
from kit.rollout import State, pictures_of, shown_text
from kit.rubric import Mark
from kit.tasks.data.dataset import DatasetTask
from kit.tasks.mixture import Mixture, parts_of
from kit.tasks.tools import questions_of
from kit.types import Episode, Problem, Task

IN_FULL = 12  # Later episodes keep every reply, but not the bulk that replaying them would give.
NO_LABEL = "(no label)"

Replay = dict[str, Any]


def _id_of(task: Task, problem: Problem, asked: Sequence[str]) -> str:
    """Return what is the same for a problem in any run. A table's row may be worded in any way."""
    part = parts_of(task)[problem.data["task"]] if isinstance(task, Mixture) else task
    if isinstance(table := questions_of(part), DatasetTask):
        return table.row_of(problem.data)
    return digest([task.name, problem.split, problem.level, problem.index, problem.data, asked])


def replay_of(task: Task, episode: Episode, mark: Mark, in_full: bool) -> Replay:
    problem, first = episode.problem, episode.turns[0]
    pictures: list[str | None] = [None] * (len(episode.turns) + 1)
    if in_full:
        pictures = pictures_of(task, State(problem), episode.turns)
    else:  # a comparison may show any question whose reply has changed
        pictures[0] = as_svg(pictures_in(first.prompt), 96)
    turns: list[dict[str, Any]] = [
        {
            "prompt": shown_text(turn.prompt) if in_full or turn is first else "",
            "reply": turn.reply.text,
            "reward": turn.step.reward,
            "truncated": turn.reply.truncated,
            "info": turn.step.info if in_full else {},
            "picture": picture,
        }
        for turn, picture in zip(episode.turns, pictures[1:], strict=True)
    ]
    for saved, scores in zip(turns, mark.turns, strict=False):
        saved["rewards"] = scores
    asked = [shown_text([message]) for message in first.prompt if message["role"] == "user"]
    answer = problem.data.get("answer")
    return {
        "index": problem.index,
        "level": problem.level,
        "problem": _id_of(task, problem, asked[-1:]),
        "score": mark.total,
        "rewards": mark.scores,
        "question": asked[-1] if asked and "prompt" in problem.data else None,
        "answer": None if answer is None else as_text(answer),
        "picture": pictures[0],
        "turns": turns,
    }


def confusions(labels: Sequence[str], failures: Sequence[Episode]) -> list[dict[str, Any]]:
    """Count how often each label was taken for another, with the commonest mistake first.

    The other label is spelled as the model most often wrote it.
    """
    known = {normalise(label): label for label in labels}
    spellings: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for episode in failures if known else ():
        answer = gold(episode.problem.data.get("answer"))
        found = final_answer(episode.turns[-1].reply.text)
        given = found[0] if found and normalise(found[0]) in known else NO_LABEL
        if answer and normalise(given) != normalise(answer):
            spellings[known.get(normalise(answer), answer), normalise(given)][given] += 1
    return [
        {"expected": expected, "given": seen.most_common(1)[0][0], "count": seen.total()}
        for (expected, _), seen in sorted(spellings.items(), key=lambda item: -item[1].total())
    ]
