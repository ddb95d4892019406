"""Chooses the tasks and arms to train, and skips those that are done."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kit import hardware
from kit.bench.learning import curves
from kit.bench.worker import call
from kit.config import Config
from kit.progress import Bar
from kit.tasks.load import load_task
from kit.types import KitError

TASKS = ("layout", "lookup", "guess", "sql", "table")
# These settings make a task's shared start and its evaluation. The others may differ between arms.
SHARED = ("seed", "warm_start_steps", "levels", "max_new_tokens", "eval_episodes")
_OF_ARM: Mapping[str, Mapping[str, Any]] = {
    "kit": {"exploration": "on"},
    "off": {"exploration": "off"},
    # TRL runs a prompt again for each reply. With the kit's large groups, it would take too few
    # steps to learn, so it gets its own default group size.
    "trl": {"groups": 4, "group_size": 8},
}


def sources_of(tasks: Sequence[str], table: Path | None, columns: Any) -> dict[str, Any]:
    """Map the name of each task's folder to the arguments of `load_task`."""
    if "table" in tasks and not table:
        raise KitError("The task `table` needs a labelled table. Give it with --table FILE.")
    names = tasks or [name for name in TASKS if name != "table"]
    sources = {re.sub(r"\W+", "-", name).strip("-"): {"source": name} for name in names}
    if table and ("table" in tasks or not tasks):
        sources["table"] = {"source": str(table), **columns}
    return sources


def train_missing(
    folder: Path,
    model: str,
    sources: Mapping[str, Any],
    arms: Sequence[str],
    minutes: float,
    split: str,
    settings: Mapping[str, Any],
    precision: str | None = None,
) -> dict[str, str]:
    """Train each arm that has had less than `minutes`, and return the error of any that fails."""
    if unknown := [arm for arm in arms if arm not in curves.ARMS]:
        raise KitError(f"There is no arm `{unknown[0]}`. The arms are {', '.join(curves.ARMS)}.")
    if not (config := Config(**settings)).eval_episodes:
        raise KitError("The benchmark scores every arm, so --eval-episodes must be at least 1.")
    others = {name: value for name, value in settings.items() if name not in SHARED}
    marks = [*(2.0**power for power in range(16) if 2**power < 0.75 * minutes), minutes]
    precision = precision or hardware.detect().precision
    jobs = {}
    for name, source in sources.items():
        if not (task := load_task(**source)).rewards:
            raise KitError(f"{task.name} has no labels to reward. Name their column with --answer.")
        shared = {setting: getattr(config, setting) for setting in SHARED}
        if task.demonstrates not in ("moves", "labels") and "warm_start_steps" not in settings:
            shared["warm_start_steps"] = 0  # it would show the true replies to other problems
        setup = {"model": model, "split": split, "data": task.fingerprint, "settings": shared}
        setup["precision"] = precision
        _saved(folder / name / curves.START, setup)
        for arm in arms or curves.ARMS:
            own = {**_OF_ARM[arm], **others}
            if _saved(folder / name / arm, own).minutes < minutes:
                job = {"folder": str(folder / name), "source": source, "setup": setup}
                jobs[f"{name}, {arm}"] = job | {"arm": arm, "marks": marks, "settings": own}
    errors = {}
    for label in (bar := Bar(jobs, desc="Benchmark", unit="arm", disable=not jobs)):
        bar.set_postfix_str(label)
        if error := call("kit.bench.learning.arms:train_arm", **jobs[label]).get("error"):
            errors[label] = error
    return errors


def _saved(folder: Path, settings: dict[str, Any]) -> curves.Curve:
    curve = curves.read(folder) or curves.Curve(settings=settings)
    if curve.settings != settings:
        raise KitError(
            f"{folder} was measured with {curve.settings}, and now it would have {settings}. Give "
            "the same options as before, or another --out. --minutes 0 reports what is there."
        )
    return curve
