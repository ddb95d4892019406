"""A look at a task before training, and at what each stage did with it afterwards."""

from __future__ import annotations

import os
from typing import Any

from kit.evaluation.text import paid
from kit.notebook.html import render, show
from kit.rollout import State, messages_of, picture_of, shown_text, started
from kit.runs.folder import existing
from kit.runs.stages import reached
from kit.templating import shortened
from kit.types import KitError, Task

STAGES = {"base": "Base", "sft": "SFT", "grpo": "GRPO"}


def preview(task: Task, problems: int = 3, level: int = 0) -> None:
    """Show the first training problems: each one's picture, and the prompt the model gets."""
    if not isinstance(task, Task):
        raise KitError(f"{task!r} isn't a task. Make one with kit.load_task(...).")
    if not 0 <= level < task.levels:
        raise KitError(f"There is no level {level}: {task.name} has 0 to {task.levels - 1}.")
    shown: list[dict[str, Any]] = []
    for index in range(min(problems, task.size("train") or problems)):
        problem = task.problem("train", level, index)
        with started(task, State(problem)) as env:
            answer = problem.data.get("answer")
            shown.append(
                {
                    "prompt": shown_text(messages_of(env)),
                    "picture": picture_of(task, env),
                    "aside": "" if answer is None else f"answer: {str(answer)[-30:]}",
                }
            )
    text = "\n\n".join(f"Problem {n}\n{p['prompt']}" for n, p in enumerate(shown, 1))
    show(render("preview", problems=shown), text)


def replay(run: str | os.PathLike[str], episodes: int = 4) -> None:
    """Show the first held-out problems, and what each evaluated stage made of them.

    Episodes that were played by weights which have since been trained further aren't shown.
    """
    run = existing(run)
    stages = {label: saved for name, label in STAGES.items() if (saved := run.episodes(name))}
    if not stages:
        raise KitError(f"{run.path} has no evaluated episodes. Call kit.evaluate first.")
    for name, label in STAGES.items():
        if name != "base" and label not in stages and reached(run.path, name):
            print(f"{label} is left out: call kit.evaluate to measure its present weights.")
    count = min(episodes, *map(len, stages.values()))
    rows = [{label: saved[index] for label, saved in stages.items()} for index in range(count)]
    score_name = run.evaluations().get("score", "score")
    lines = []
    for number, row in enumerate(rows, 1):
        lines.append(f"Held-out problem {number}")
        for label, episode in row.items():
            replies = " | ".join(shortened(turn["reply"], 200) for turn in episode["turns"])
            lines.append(f"  {label:<5}{score_name} {float(episode['score']):.3f}  {replies!r}")
            lines += [f"       {said}" for said in [paid(episode.get("rewards"))] if said]
    show(render("replay", rows=rows, score_name=score_name, paid=paid), "\n".join(lines))
