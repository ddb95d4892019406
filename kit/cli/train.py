"""`python -m kit train`."""

from __future__ import annotations

import json
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from kit.cli.settings import given, with_settings
from kit.types import KitError, Teacher

_TEACHER_OPTIONS = {"mode": str, "weight": float, "fade": int, "task": str, "floor": float}


def _teacher(text: str) -> Teacher:
    source, *parts = re.split(r",\s*(?=\w+=)", text)
    try:
        pairs = (part.split("=", 1) for part in parts)
        return Teacher(source, **{key: _TEACHER_OPTIONS[key](value) for key, value in pairs})
    except (KeyError, ValueError):
        raise KitError(
            f"Can't read --teacher {text}. After the source, give any of mode, weight, fade, floor "
            "and task, as in runs/small,mode=shift,weight=0.5,fade=40."
        ) from None


@with_settings()
def train(
    task: Annotated[
        str | None, Option(help="A task's name or a data file. Default: layout")
    ] = None,
    prompt: Annotated[str | None, Option(help='For data: a column, or "{A} {B}".')] = None,
    answer: Annotated[str | None, Option(help="For data: the answer's column.")] = None,
    model: Annotated[
        str | None, Option(help="A Hub name or a folder. Give it again if it moved.")
    ] = None,
    backend: Annotated[
        Literal["unsloth", "transformers"] | None, Option(help="The library that loads the model.")
    ] = None,
    load_in_4bit: Annotated[bool | None, Option(help="Default: when memory needs it.")] = None,
    precision: Annotated[
        Literal["fp32", "fp16", "bf16"] | None, Option(help="Default: the best for this machine.")
    ] = None,
    lora_rank: Annotated[int | None, Option(help="The size of the adapter. Default: 16")] = None,
    reward: Annotated[
        list[str] | None, Option(help="FILE.py:FUNCTION, in place of the task's. Repeatable.")
    ] = None,
    teacher: Annotated[
        list[str] | None,
        Option(help="A run, adapter or model, as in RUN,mode=shift,weight=0.5. Repeatable."),
    ] = None,
    out: Annotated[Path | None, Option(help="The run folder. Default: runs/TASK")] = None,
    on_change: Annotated[
        Literal["ask", "continue", "restart"], Option(help="What to do if the run was different.")
    ] = "ask",
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    **settings: Any,
) -> None:
    """Evaluate, warm start, train with GRPO and compare. The same command again resumes.

    A run that exists keeps whatever you don't give again, apart from --reward and --teacher. The
    defaults shown are the smoke schedule's.
    """
    from kit import api
    from kit.evaluation.results import compare
    from kit.lifecycle.reload import task_for
    from kit.model.backend import choose
    from kit.rewards.source import load_reward
    from kit.runs.folder import Run
    from kit.tasks.load import DEFAULT_TASK
    from kit.train import ranks

    out = out or Path("runs") / Path((task or DEFAULT_TASK).rpartition(":")[2]).stem
    teachers = [_teacher(text) for text in teacher or ()]
    run = Run(out, on_change=on_change, **given(settings))
    saved = run.record
    source = task or (saved.task.source.source if saved.task.source else "")
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        if reward or ".py:" in source:
            # A user's file may import transformers, and Unsloth must be imported first.
            choose(backend or saved.environment.backend or None)
        api.train(
            task_for(run, task, **given({"prompt": prompt, "answer": answer})),
            run,
            rewards=[load_reward(name) for name in reward] if reward else None,
            teachers=teachers,
            model=model,
            backend=backend,
            load_in_4bit=load_in_4bit,
            precision=precision,
            lora_rank=lora_rank,
        )
    if ranks.index() > 0:
        return
    if as_json:
        print(json.dumps({"run": str(run.path), **run.evaluations()}))
        return
    if run.config.eval_episodes:
        print(f"\n{compare(run)}\n")
    print(f"The run is in {run.path}.")
