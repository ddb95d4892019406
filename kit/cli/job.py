"""`python -m kit job launch|status|logs|cancel|pull`."""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from kit.cli.options import (
    Accuracy,
    Answer,
    Backend,
    ChatTemplate,
    Json,
    LoadIn4bit,
    LoraRank,
    MaxLength,
    OnChange,
    Precision,
    Prompt,
    Rewards,
    Shard,
    Teachers,
    Thinking,
    Tools,
    given,
    load_rewards,
    progress_output,
    read_teacher,
)
from kit.cli.settings import with_settings
from kit.config import Config
from kit.tasks.load import DEFAULT_TASK
from kit.types import KitError

if TYPE_CHECKING:
    from kit.hub.jobs.handle import Job

job = Typer(no_args_is_help=True, help="Train on Hugging Face Jobs, and follow the job.")

Repo = Annotated[str, Argument(help="The repo that the job was launched with.")]


@job.command()
@with_settings(*(name for name in asdict(Config()) if not name.startswith("mirror")))
def launch(
    repo: Annotated[
        str | None, Option(help="The private Hub repo for the run. Default: grpo-kit-TASK")
    ] = None,
    task: Annotated[str, Option(help="A task's name or a data file.")] = DEFAULT_TASK,
    prompt: Prompt = None,
    answer: Answer = None,
    accuracy: Accuracy = None,
    model: Annotated[str | None, Option(help="The Hub name of a model, or of an adapter.")] = None,
    backend: Backend = None,
    load_in_4bit: LoadIn4bit = None,
    precision: Precision = None,
    lora_rank: LoraRank = None,
    max_length: MaxLength = None,
    thinking: Thinking = None,
    chat_template: ChatTemplate = None,
    reward: Rewards = None,
    tool: Tools = None,
    teacher: Teachers = None,
    server: Annotated[bool | None, Option(help="Sample with vLLM, on half of the GPUs.")] = None,
    shard: Shard = None,
    flavor: Annotated[str | None, Option(help="The machine. Default: l4x1")] = None,
    hours: Annotated[float | None, Option(help="The time-out. Default: sized to the run.")] = None,
    file: Annotated[list[Path] | None, Option(help="A further file to send. Repeatable.")] = None,
    package: Annotated[list[str] | None, Option(help="A further package. Repeatable.")] = None,
    secret: Annotated[
        list[str] | None, Option(help="A variable's name, to send as a secret. Repeatable.")
    ] = None,
    on_change: OnChange = "ask",
    yes: Annotated[bool, Option("--yes", help="Spend money. Without it, a dry run.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Spend nothing, even with --yes.")] = False,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Show the greatest cost and, with --yes, start the job.

    Unless you name a schedule, an environment gets full and a table is planned by the job. The
    defaults shown are the smoke schedule's.
    """
    from kit.hub.jobs.launch import plan_and_launch

    if not set(secret or ()) <= set(os.environ):
        raise KitError("--secret takes the name of an environment variable that is set.")
    with progress_output(as_json):
        options = {
            "task_options": given(
                prompt=prompt, answer=answer, accuracy=accuracy, tools=tool or None
            ),
            "rewards": load_rewards(reward),
            "model": model,
            "backend": backend,
            "load_in_4bit": load_in_4bit,
            "precision": precision,
            "lora_rank": lora_rank,
            "thinking": thinking,
            "chat_template": chat_template,
            "max_length": max_length,
            "teachers": [read_teacher(text) for text in teacher or ()],
            "server": server,
            "shard": shard,
            "flavor": flavor,
            "hours": hours,
            "files": file,
            "packages": package,
            "secrets": {name: os.environ[name] for name in secret or ()},
            "on_change": on_change,
        }
        plan, started = plan_and_launch(
            task, repo or _default_repo(task), yes and not dry_run, given(**options, **settings)
        )
    if as_json:
        print(json.dumps({**plan.summary(), "dry_run": started is None}))
    elif started:
        print(f"Follow it with: python -m kit job logs {started.repo} --follow")


def _default_repo(task: str) -> str:
    words = re.findall(r"[a-z0-9]+", Path(task).stem.lower())
    return "-".join(["grpo-kit", *words])[:64].rstrip("-")


def _job(repo: str) -> Job:
    from kit.hub.jobs.handle import Job

    return Job(repo)


@job.command()
def status(repo: Repo, as_json: Json = False) -> None:
    """Show the job's stage, and the last step that it has mirrored."""
    found = _job(repo).status()
    print(json.dumps(asdict(found)) if as_json else found)


@job.command()
def logs(
    repo: Repo,
    follow: Annotated[bool, Option("--follow", help="Go on until the job ends.")] = False,
    tail: Annotated[int | None, Option(min=1, help="Only the last lines.")] = None,
) -> None:
    """Print the job's output."""
    _job(repo).logs(follow, tail)


@job.command()
def cancel(repo: Repo) -> None:
    """Stop the job and its billing."""
    _job(repo).cancel()


@job.command()
def pull(
    repo: Repo,
    out: Annotated[Path | None, Option(help="The run folder. Default: runs/NAME")] = None,
    as_json: Json = False,
) -> None:
    """Copy the run here, as far as it has come."""
    run = _job(repo).pull(out)
    print(json.dumps({"run": str(run.path)}) if as_json else f"The run is in {run.path}.")
