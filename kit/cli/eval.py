"""`python -m kit eval`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kit.cli.options import Backend, Json, Server, given, load_rewards, progress_output
from kit.cli.settings import with_settings
from kit.config import Config, configure
from kit.types import KitError


@with_settings("eval_episodes", "eval_seeds", "eval_best_of", "eval_temperature")
def eval(
    run: Annotated[Path, Argument(help="A run folder.")],
    task: Annotated[
        str | None, Option(help="Needed if the task's file moved, or it was defined in a cell.")
    ] = None,
    model: Annotated[str | None, Option(help="Needed if the model's folder moved.")] = None,
    split: Annotated[str, Option(help="test, validation, or a split of the task's own.")] = "test",
    backend: Backend = None,
    server: Server = None,
    reward: Annotated[
        list[str] | None,
        Option(help="FILE.py:FUNCTION to score by. Repeatable. Default: those it was trained with"),
    ] = None,
    changes: Annotated[
        int, Option(min=0, help="How many fixed and broken problems to show, of each.")
    ] = 3,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Evaluate each stage of a run on held-out problems, and compare them."""
    from kit import api
    from kit.evaluation.comparison import Comparison
    from kit.evaluation.results import paired, saved_results
    from kit.lifecycle.reload import task_for
    from kit.restore import load_as_before
    from kit.runs import stages
    from kit.runs.folder import existing

    opened = existing(run)
    if not split.isidentifier():
        raise KitError(f"There is no split {split!r}. Try test or validation.")
    episodes = opened.config.eval_episodes or Config().eval_episodes
    opened.config = configure(opened.config, **{"eval_episodes": episodes} | given(**settings))
    with progress_output(as_json):
        policy = load_as_before(opened, model, backend=backend, server=server)
        loaded, rewards = task_for(opened, task), load_rewards(reward)
        for stage in reversed(stages.STAGES):  # the last may set another score for them all
            if stage == "base" or stages.reached(opened.path, stage):
                api.evaluate(policy, loaded, opened, stage, split=split, rewards=rewards)
    if as_json:
        print(json.dumps(opened.evaluations(split)))
        return
    comparison = Comparison(paired(saved_results(opened, split)))
    print(comparison)
    if changes and split == "test" and stages.latest(opened.path):
        print(f"\n{comparison.changes(limit=changes).details}".rstrip())
