"""`python -m kit ask`."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from kit.cli.options import Backend, Json, Tools, given
from kit.types import KitError, Query, Reply, with_system

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy
    from kit.tasks.data.new_rows import Prompt
    from kit.tools.toolbox import Toolbox


def ask(
    run: Annotated[Path, Argument(help="A run folder.")],
    question: Annotated[str | None, Argument(help="One question, in quotes.")] = None,
    file: Annotated[Path | None, Option(help="A table with a question in each row.")] = None,
    out: Annotated[Path | None, Option(help="The .csv or .tsv file for rows and replies.")] = None,
    prompt: Annotated[
        str | None, Option(help='The file\'s column, or "{A} {B}". Default: as in training')
    ] = None,
    header: Annotated[bool | None, Option(help="Whether the file has a header.")] = None,
    sheet: Annotated[str | None, Option(help="The sheet of an xlsx file.")] = None,
    system: Annotated[str | None, Option(help="The system prompt. Default: the run's")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens in a reply. Default: the run's limit")
    ] = None,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    stage: Annotated[
        Literal["base", "sft", "grpo"] | None, Option(help="Default: the latest")
    ] = None,
    model: Annotated[str | None, Option(help="Needed if the model's folder moved.")] = None,
    tool: Tools = None,
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Ask a run's model a question, or add its reply to each row of a table."""
    from kit.evaluation.text import printable
    from kit.model.load import load_as_before
    from kit.runs import stages
    from kit.runs.folder import existing
    from kit.tasks.data import new_rows
    from kit.tasks.load import TOOL_OPTIONS
    from kit.tools.toolbox import Toolbox

    if bool(question and question.strip()) == bool(file) or bool(file) != bool(out):
        raise KitError("Give either a question in quotes, or --file ROWS with --out ANSWERS.csv.")
    opened = existing(run)
    task, chosen = opened.record.task, stage or stages.latest(opened.path)
    if not chosen:
        raise KitError(f"{run} hasn't trained yet. Train it, or give --stage base.")

    def replies_to(prompts: Sequence[Prompt | None]) -> list[str]:
        with redirect_stdout(sys.stderr):
            policy = load_as_before(opened, model, backend=backend)
            policy.follow(opened)
            policy.system = policy.system if system is None else system
            policy.max_new_tokens = max_new_tokens or policy.max_new_tokens
            options = (task.source.options if task.source else {}) | given(tools=tool or None)
            tooling = {name: options[name] for name in TOOL_OPTIONS if name in options}
            toolbox = Toolbox(**tooling) if options.get("tools") else None
            with policy.stage(opened, chosen):
                return _answer(policy, prompts, temperature, toolbox)

    if file and out:
        file, out = file.expanduser(), out.expanduser()
        new_rows.check_destination(out, [file, Path(task.source.source if task.source else "")])
        table, prompts = new_rows.read_prompts(task, file, prompt, header, sheet)
        for note in table.notes:
            print(note, file=sys.stderr)
        column = new_rows.write_replies(out, table.rows, replies_to(prompts))
        result = {"out": str(out), "rows": len(prompts), "column": column}
        said = f"Wrote {len(prompts):,} row(s) to {out}, with the replies in the column `{column}`."
    else:
        (said,) = replies_to([new_rows.question_prompt(task, str(question))])
        result = {"reply": said}
    print(json.dumps(result) if as_json else printable(said))


def _answer(
    policy: LoraPolicy,
    prompts: Sequence[Prompt | None],
    temperature: float,
    toolbox: Toolbox | None,
) -> list[str]:
    """Answer each prompt. One that is missing or too long gets an empty reply, if others fit."""
    fitting, skipped = {}, {}
    for number, prompt in enumerate(prompts, 1):
        try:
            if prompt is None:
                raise KitError("The prompt is empty.")
            query = Query(with_system(prompt, policy.system, policy.example_turns))
            policy.check_length(policy.chat.prompt(query), policy.max_new_tokens)
            fitting[number] = prompt
        except KitError as error:
            skipped[number] = error
    if not fitting:
        raise skipped[1]
    if skipped:
        first = min(skipped)
        print(f"{len(skipped):,} row(s) get no reply. The first is row {first}: {skipped[first]}")
    drawn = policy.answer(list(fitting.values()), temperature=temperature, toolbox=toolbox)
    if cut := sum(reply.truncated for reply in drawn):
        print(
            f"The limit of {policy.max_new_tokens} tokens cut off {cut:,} of {len(drawn):,} "
            "replies. --max-new-tokens raises it."
        )
    replies = dict(zip(fitting, drawn, strict=True))
    return [replies.get(number, Reply("")).text for number in range(1, len(prompts) + 1)]
