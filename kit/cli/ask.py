"""`python -m kit ask`."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from kit.cli.options import Backend, Json, Tools, given
from kit.messages import with_system
from kit.progress import Bar
from kit.seeds import fingerprint_of
from kit.types import KitError, Query, TooLong

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy
    from kit.tasks.data.new_rows import Prompt
    from kit.tasks.data.replies_file import RepliesFile
    from kit.tools.toolbox import Toolbox

_BATCH = 128  # rows that are answered between writes


def ask(
    run: Annotated[Path, Argument(help="A run folder.")],
    question: Annotated[str | None, Argument(help="One question, in quotes.")] = None,
    image: Annotated[list[Path] | None, Option(help="A picture to ask about. Repeatable.")] = None,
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
    from kit.pictures import Picture
    from kit.restore import at_stage, follow, load_as_before
    from kit.runs import stages, trust
    from kit.runs.folder import existing
    from kit.tasks.data import new_rows
    from kit.tasks.data.replies_file import RepliesFile
    from kit.tasks.load import TOOL_OPTIONS
    from kit.tools.toolbox import Toolbox

    question = question if question and question.strip() else ""
    if bool(question or image) == bool(file) or bool(file) != bool(out):
        raise KitError("Give either a question in quotes, or --file ROWS with --out ANSWERS.csv.")
    opened = existing(run)
    task, chosen = opened.record.task, stage or stages.latest(opened.path)
    if not chosen:
        raise KitError(f"{run} hasn't trained yet. Train it, or give --stage base.")

    options = task.source.options if task.source else {}
    if not tool:
        trust.require(opened.record, trust.loaded_by("", options))
    options = options | given(tools=tool or None)

    @contextmanager
    def asking() -> Iterator[_Asker]:
        with redirect_stdout(sys.stderr):
            policy = load_as_before(opened, model, backend=backend)
            follow(policy, opened)
            chosen_here = given(system=system, max_new_tokens=max_new_tokens or None)
            policy.defaults = replace(policy.defaults, **chosen_here)
            tooling = {name: options[name] for name in TOOL_OPTIONS if name in options}
            toolbox = Toolbox(**tooling) if options.get("tools") else None
            with at_stage(policy, opened, chosen):
                yield (asker := _Asker(policy, temperature, toolbox))
            asker.report()

    if file and out:
        file, out = file.expanduser(), out.expanduser()
        written = RepliesFile(out, [file, Path(task.source.source if task.source else "")])
        table, prompts = new_rows.read_prompts(task, file, prompt, header, sheet)
        for note in table.notes:
            print(note, file=sys.stderr)
        weights = (opened.record.id, stages.identity(opened.path, chosen))
        how = (weights, options, system, max_new_tokens, temperature)
        done = written.begin(table.rows, fingerprint_of(how, str(table.rows), str(prompts)))
        with asking() as asker:
            asker.fill(written, prompts, done)
        column = written.column
        result = {"out": str(out), "rows": len(prompts), "column": column}
        said = f"Wrote {len(prompts):,} row(s) to {out}, with the replies in the column `{column}`."
    else:
        asked = new_rows.question_prompt(task, question, [*map(Picture.of, image or ())])
        with asking() as asker:
            (said,) = asker.answer({1: asked}).values()
            if asker.skipped:
                raise asker.skipped[1]
        result = {"reply": said}
    print(json.dumps(result) if as_json else printable(said))


@dataclass
class _Asker:
    """Answers numbered prompts. One that is missing or too long gets an empty reply."""

    policy: LoraPolicy
    temperature: float
    toolbox: Toolbox | None
    skipped: dict[int, KitError] = field(default_factory=dict)
    truncated: list[bool] = field(default_factory=list)

    def fill(self, written: RepliesFile, prompts: Sequence[Prompt | KitError], done: int) -> None:
        """Write the replies to the rows after the first `done`, unless none can be answered."""
        if done:
            print(f"Resuming after row {done:,} of {len(prompts):,}.")
        waiting: list[str] = []
        for start in Bar(range(done, len(prompts), _BATCH), desc="Rows", unit="batch", delay=3):
            batch = dict(enumerate(prompts[start : start + _BATCH], start + 1))
            waiting += self.answer(batch).values()
            if done or self.truncated:
                written.add(waiting)
                waiting = []
        if waiting:
            raise self.skipped[1]

    def answer(self, prompts: Mapping[int, Prompt | KitError]) -> dict[int, str]:
        usable = []
        for number, prompt in prompts.items():
            try:
                usable.append((number, self._checked(prompt)))
            except KitError as error:
                self.skipped[number] = error
        return dict.fromkeys(prompts, "") | self._replies(usable)

    def _checked(self, prompt: Prompt | KitError) -> Prompt:
        if isinstance(prompt, KitError):
            raise prompt
        policy = self.policy
        messages = with_system(prompt, policy.defaults.system, policy.defaults.example_turns)
        query = Query(self.toolbox.offered_in(messages) if self.toolbox else messages)
        policy.check_length(policy.renderer.prompt(query), policy.defaults.max_new_tokens)
        return prompt

    def _replies(self, prompts: Sequence[tuple[int, Prompt]]) -> dict[int, str]:
        """A tool's result can make a row too long at any turn, so halve a batch to find it."""
        numbers, texts = [n for n, _ in prompts], [prompt for _, prompt in prompts]
        try:
            drawn = self.policy.answer(texts, temperature=self.temperature, toolbox=self.toolbox)
        except TooLong as error:
            if half := len(prompts) // 2:
                return self._replies(prompts[:half]) | self._replies(prompts[half:])
            self.skipped[numbers[0]] = error
            return {}
        self.truncated += [reply.truncated for reply in drawn]
        return {number: reply.text for number, reply in zip(numbers, drawn, strict=True)}

    def report(self) -> None:
        if skipped := self.skipped:
            first = min(skipped)
            print(
                f"{len(skipped):,} row(s) get no reply. The first is row {first}: {skipped[first]}"
            )
        if cut := sum(self.truncated):
            print(
                f"The limit of {self.policy.defaults.max_new_tokens} tokens cut off {cut:,} of "
                f"{len(self.truncated):,} replies. --max-new-tokens raises it."
            )
