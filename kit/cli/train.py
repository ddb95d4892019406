"""`python -m kit train`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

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
    Server,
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


@with_settings()
def train(
    task: Annotated[
        str | None, Option(help="A task's name or a data file. Default: layout")
    ] = None,
    prompt: Prompt = None,
    answer: Answer = None,
    accuracy: Accuracy = None,
    system: Annotated[str | None, Option(help="A system message for every problem.")] = None,
    model: Annotated[
        str | None, Option(help="A Hub name or a folder. Give it again if it moved.")
    ] = None,
    adapter: Annotated[
        str | None, Option(help="Your own PEFT adapter, to train on from its weights.")
    ] = None,
    backend: Backend = None,
    load_in_4bit: LoadIn4bit = None,
    precision: Precision = None,
    lora_rank: LoraRank = None,
    max_length: MaxLength = None,
    thinking: Thinking = None,
    chat_template: ChatTemplate = None,
    image: Annotated[
        str | None, Option(help='A table\'s column of pictures, or "" to use none.')
    ] = None,
    image_size: Annotated[
        int | None, Option(help="The longer side that pictures are shrunk to. Default: 512")
    ] = None,
    reward: Rewards = None,
    tool: Tools = None,
    teacher: Teachers = None,
    server: Server = None,
    shard: Shard = None,
    out: Annotated[Path | None, Option(help="The run folder. Default: runs/TASK")] = None,
    on_change: OnChange = "ask",
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Plan, evaluate, warm start, train with GRPO and compare. The same command again resumes.

    A run that exists keeps whatever you don't give again, apart from --reward, --teacher, --server
    and --shard. The defaults shown are the smoke schedule's; without --schedule, the kit plans many
    of them.
    """
    from kit import api, ranks
    from kit.lifecycle.comparing import compare
    from kit.lifecycle.reload import task_for
    from kit.model.backend import choose
    from kit.rewards.source import is_code
    from kit.runs.folder import Run
    from kit.tasks.load import DEFAULT_TASK

    out = out or Path("runs") / Path((task or DEFAULT_TASK).rpartition(":")[2]).stem
    teachers = [read_teacher(text) for text in teacher or ()]
    run = Run(out, on_change=on_change, **given(**settings))
    saved = run.record
    source = task or (saved.task.source.source if saved.task.source else "")
    options = saved.task.source.options if saved.task.source else {}
    columns = given(prompt=prompt, answer=answer, accuracy=accuracy, image=image)
    with progress_output(as_json):
        if reward or tool or is_code(source) or "tools" in options:
            # A user's file may import transformers, and Unsloth must be imported first.
            choose(backend or saved.environment.backend or None, bool(shard) and ranks.count() > 1)
        api.train(
            task_for(run, task, **columns, **given(system=system, tools=tool or None)),
            run,
            rewards=load_rewards(reward),
            teachers=teachers,
            model=model,
            backend=backend,
            load_in_4bit=load_in_4bit,
            precision=precision,
            lora_rank=lora_rank,
            thinking=thinking,
            chat_template=chat_template,
            adapter=adapter,
            image_size=image_size,
            max_length=max_length,
            server=server,
            shard=shard,
        )
    if ranks.index() > 0:
        return
    if as_json:
        print(json.dumps({"run": str(run.path), **run.evaluations()}))
        return
    if run.config.eval_episodes:
        print(f"\n{compare(run)}\n")
    print(f"The run is in {run.path}.")
