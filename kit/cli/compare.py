"""`python -m kit compare`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kit.cli.options import Backend, Json, load_rewards, progress_output


def compare(
    runs: Annotated[list[Path], Argument(help="Run folders. One alone shows its stages.")],
    baseline: Annotated[
        str | None, Option(help="A model to test on the same problems, with worked examples.")
    ] = None,
    shots: Annotated[int, Option(min=0, help="How many examples the baseline is shown.")] = 8,
    task: Annotated[str | None, Option(help="For the baseline, if the task's file moved.")] = None,
    reward: Annotated[
        list[str] | None, Option(help="For the baseline. Default: the first run's. Repeatable.")
    ] = None,
    backend: Backend = None,
    plot: Annotated[
        Path | None, Option(help="Where to draw the curves. Default: compare.png in the first run")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare runs on the problems that all of them held out."""
    from kit.lifecycle import comparing

    with progress_output(as_json):
        comparison = comparing.compare(*runs)
        if baseline:
            from kit import api
            from kit.evaluation.named import recorded_rewards
            from kit.lifecycle.reload import task_for
            from kit.restore import load_model
            from kit.runs.folder import existing

            policy, first = load_model(baseline, backend=backend), existing(runs[0])
            loaded = task_for(first, task)
            rewards = load_rewards(reward) or recorded_rewards(first, loaded)
            result = api.evaluate(policy, loaded, rewards=rewards, shots=shots, like=first)
            comparison = comparing.compare(
                *runs, **{f"{Path(baseline).name}, {shots}-shot": result}
            )
    if as_json:
        policies = {name: result.to_json() for name, result in comparison.policies.items()}
        found = {"policies": policies, "differences": comparison.differences}
        print(json.dumps(found | {"settings": getattr(comparison, "settings", {})}))
    else:
        print(comparison)
    if isinstance(comparison, comparing.RunComparison):
        if comparison.trained:
            comparison.plot(plot := plot or runs[0] / "compare.png")
            with progress_output(as_json):
                print(f"\nThe curves are in {plot}.")
    elif plot:
        from kit import plots

        plots.plot(*runs, save=plot)
