"""`python -m kit audit`."""

from __future__ import annotations

import contextlib
import json
import sys
from typing import Annotated

import typer

from kit.tasks.load import DEFAULT_TASK


def audit(
    task: Annotated[
        str, typer.Option(help="A task's name, a data file or FILE.py:NAME.")
    ] = DEFAULT_TASK,
    reward: Annotated[
        list[str] | None, typer.Option(help="FILE.py:FUNCTION, in place of the task's rewards.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help='A data column, or "{A} {B}".')] = None,
    answer: Annotated[str | None, typer.Option(help="The answer's column.")] = None,
    model: Annotated[str | None, typer.Option(help="Also measure this model's replies.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Try rewards on right, wrong and cheating replies. Exits with 1 if it finds a problem."""
    import kit
    from kit.rewards.source import load_reward

    options = {k: v for k, v in {"prompt": prompt, "answer": answer}.items() if v is not None}
    # Rewards often print.
    with contextlib.redirect_stdout(sys.stderr):
        policy = kit.load_model(model) if model else None
        rewards = [load_reward(source) for source in reward] if reward else None
        result = kit.audit(kit.load_task(task, **options), rewards, policy)
    print(json.dumps(result.to_json()) if as_json else result)
    raise typer.Exit(0 if result.ok else 1)
