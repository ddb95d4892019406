"""Loads the model and the task of a run as they were before, even if their files have moved."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit import hardware
from kit.model.load import load_model
from kit.runs import changes
from kit.runs.folder import Run
from kit.tasks.load import DEFAULT_TASK, load_task, reload_task
from kit.types import KitError, Task

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy

_SUPPORTED = {"fp32": ["fp32"], "fp16": ["fp32", "fp16"], "bf16": ["fp32", "fp16", "bf16"]}


def load_for(run: Run, model: str | None = None, **loading: Any) -> LoraPolicy:
    """Load a run's base model as it was loaded before, apart from what is given here."""
    saved, before = run.record.model, run.record.environment
    if model and Path(model, "run.json").is_file():
        raise KitError(
            f"{model} is a run, and a new run starts from a whole model. Pass it as --teacher, or "
            f"make it a model with `python -m kit publish {model} --merged`."
        )
    if not model and changes.is_lost(saved):
        raise KitError(
            f"The run's model was in {saved.name}, which is gone. Give its new place with --model."
        )
    kept = saved.model_dump(exclude={"name", "fingerprint"}) if saved.name else {}
    if model and model != saved.name and not changes.is_lost(saved):
        kept.pop("max_length", None)  # it may have been the old model's own limit
    if before.backend:
        kept["backend"] = before.backend
    # Half precision gives way on a machine that lacks it, as when a job's run comes to a T4.
    if before.precision in _SUPPORTED[hardware.detect().precision]:
        kept["precision"] = before.precision
    given = {name: value for name, value in loading.items() if value is not None}
    return load_model(model or saved.name or None, **kept | given)


def task_for(run: Run, name: str | None = None, **options: Any) -> Task:
    """Load a run's task with the options that it had, or else the other task that is named."""
    saved = run.record.task.source
    if saved and (name in (None, saved.source) or _has_moved(saved.source, str(name))):
        return reload_task({"source": saved.source, "options": saved.options | options}, name)
    if not name and run.record.task.name:
        raise KitError(
            f"The task of {run.path} was made in code, so the run can't make it again. Name it "
            "with --task FILE.py:NAME, or use the run from Python beside that code."
        )
    return load_task(name or DEFAULT_TASK, **options)


def _has_moved(old: str, new: str) -> bool:
    """Whether a source looks like an old one's file in another place, or under another name."""
    before, after = (Path(re.sub(r"(?<=\.py):\w+$", "", source)) for source in (old, new))
    alike = before.name == after.name or not before.exists()
    return after.is_file() and before.suffix == after.suffix != "" and alike
