"""`python -m kit bench`."""

from __future__ import annotations

import json
from typing import Annotated

from typer import Exit, Option

from kit import hardware
from kit.bench.workload import STANDARD, Workload


def bench(
    model: Annotated[
        str | None,
        Option(help="A Hub name or a folder; offline: random-135m, random-0.5b or random-small."),
    ] = None,
    work: Annotated[
        list[str] | None,
        Option(help="PROMPTS,TOKENS,REPLIES,TOKENS, in place of the standard three. Repeatable."),
    ] = None,
    alone: Annotated[bool, Option(help="Time the kit without its rivals.")] = False,
    steps: Annotated[int, Option(min=1, help="Timed steps, after one to warm up.")] = 3,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Time whole GRPO steps beside stock TRL, and on a GPU beside Unsloth's trainer."""
    from kit.bench.compare import race, table

    works = [Workload.parse(text) for text in work] if work else STANDARD
    found = hardware.detect()
    model = model or found.default_model
    rows = race(found, model, works, steps, alone)
    report = {"model": model, "hardware": str(found), "versions": hardware.versions(), "rows": rows}
    print(json.dumps(report) if as_json else f"{model} on {found}\n{table(rows)}")
    if any("error" in row["trainers"]["kit"] for row in rows):
        raise Exit(1)
