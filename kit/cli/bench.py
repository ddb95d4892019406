"""`python -m kit bench`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Exit, Option

from kit import hardware
from kit.bench.learning.suite import SHARED, TASKS
from kit.bench.workload import Workload
from kit.cli.options import Answer, Json, Precision, Prompt, given, progress_output
from kit.cli.settings import with_settings
from kit.types import KitError


@with_settings(*SHARED, "groups", "group_size", "learning_rate", "warmup_steps", "temperature")
def bench(
    model: Annotated[
        str | None,
        Option(help="A Hub name or a folder; offline: random-135m, random-0.5b or random-small."),
    ] = None,
    work: Annotated[
        list[str] | None,
        Option(help="PROMPTS,TOKENS,REPLIES,TOKENS, in place of the standard ones. Repeatable."),
    ] = None,
    alone: Annotated[bool, Option(help="Time the kit without its rivals.")] = False,
    steps: Annotated[int, Option(min=1, help="Timed steps, after one to warm up.")] = 3,
    as_json: Json = False,
    learning: Annotated[
        bool, Option("--learning", help="Compare what is learned. The options below are for this.")
    ] = False,
    task: Annotated[
        list[str] | None, Option(help=f"Any task. Repeatable. Default: {', '.join(TASKS)}")
    ] = None,
    table: Annotated[Path | None, Option(help="A labelled table, for the task `table`.")] = None,
    prompt: Prompt = None,
    answer: Answer = None,
    arm: Annotated[
        list[str] | None, Option(help="kit, off (exploration) or trl. Repeatable. Default: all")
    ] = None,
    minutes: Annotated[
        float | None, Option(min=0, max=10_000, help="For each arm; 0 only reports. Default: 20")
    ] = None,
    split: Annotated[
        Literal["test", "validation"] | None, Option(help="Tune on validation. Default: test")
    ] = None,
    precision: Precision = None,
    out: Annotated[Path | None, Option(help="Keeps the results. Default: runs/learning")] = None,
    **settings: Any,
) -> None:
    """Time whole GRPO steps beside stock TRL, or with --learning compare what each learns."""
    options = given(task=task, table=table, arm=arm, minutes=minutes, split=split, out=out)
    options |= given(prompt=prompt, answer=answer, precision=precision)
    settings = given(**settings)
    if not learning and (stray := [*options, *settings]):
        raise KitError(f"--{stray[0].replace('_', '-')} is an option of `bench --learning`.")
    if learning and (work or alone):
        raise KitError("--work and --alone are for timing steps. Leave them out with --learning.")
    with progress_output(as_json):
        if learning:
            report, text, failed = _learning(model, settings, **options)
        else:
            report, text, failed = _speed(model, work, steps, alone)
    print(json.dumps(report) if as_json else text)
    if failed:
        raise Exit(1)


def _speed(
    model: str | None, work: list[str] | None, steps: int, alone: bool
) -> tuple[dict[str, Any], str, bool]:
    from kit.bench.compare import failed, heats, race, table

    own = [(model or hardware.Hardware.default_model, Workload.parse(text)) for text in work or ()]
    found = hardware.detect()
    rows = race(found, own or heats(found, model), steps, alone)
    report = {"hardware": str(found), "versions": hardware.versions(), "rows": rows}
    return report, f"{found}\n{table(rows)}", failed(rows)


def _learning(
    model: str | None,
    settings: dict[str, Any],
    task: Sequence[str] = (),
    table: Path | None = None,
    arm: Sequence[str] = (),
    minutes: float = 20.0,
    split: str = "test",
    out: Path = Path("runs/learning"),
    precision: str | None = None,
    **columns: str,
) -> tuple[dict[str, Any], str, bool]:
    from kit.bench.learning import curves, report, suite

    folder, errors = out / f"seed-{settings.get('seed', 0)}", {}
    if minutes:
        model = model or hardware.Hardware.default_model
        sources = suite.sources_of(task, table, columns)
        errors = suite.train_missing(
            folder, model, sources, arm, minutes, split, settings, precision
        )
    failures = [f"{label} failed: {error}" for label, error in errors.items()]
    if not (results := curves.read_all(folder)):
        raise KitError("\n".join([f"There are no results in {folder}.", *failures]))
    report.draw(results, picture := folder / "curves.png")
    tasks, left_out = report.summary(results), [name for name in TASKS if name not in results]
    lines = [report.table(tasks), *failures]
    if left_out:
        hint = " The task `table` needs --table FILE." * ("table" in left_out)
        lines.append(f"Left out: {', '.join(left_out)}.{hint}")
    found = {"tasks": tasks, "left_out": left_out, "errors": errors, "picture": str(picture)}
    return found, "\n".join([*lines, f"The curves are in {picture}."]), bool(errors)
