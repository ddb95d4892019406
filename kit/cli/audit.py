"""`python -m kit audit`."""

from __future__ import annotations

import contextlib
import json
import sys
from typing import Annotated

import typer

from kit.cli.options import Accuracy, Answer, Json, Prompt, Rewards, given, load_rewards
from kit.tasks.load import DEFAULT_TASK


def audit(
    task: Annotated[
        str, typer.Option(help="A task's name, a data file or FILE.py:NAME.")
    ] = DEFAULT_TASK,
    reward: Rewards = None,
    prompt: Prompt = None,
    answer: Answer = None,
    accuracy: Accuracy = None,
    model: Annotated[str | None, typer.Option(help="Also measure this model's replies.")] = None,
    example: Annotated[
        list[str] | None, typer.Option(help="A reply of your own to try. Repeatable.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Try rewards on right, wrong and cheating replies. Exits with 1 if it finds a problem."""
    import kit

    options = given(prompt=prompt, answer=answer, accuracy=accuracy)
    # Rewards often print, and that mustn't end up in the result.
    with contextlib.redirect_stdout(sys.stderr):
        policy = kit.load_model(model) if model else None
        rewards = load_rewards(reward)
        result = kit.audit(kit.load_task(task, **options), rewards, policy, examples=example or ())
    print(json.dumps(result.to_json()) if as_json else result)
    raise typer.Exit(0 if result.ok else 1)
