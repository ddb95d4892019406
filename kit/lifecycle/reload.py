"""Loads the task of a run as it was before, even if its file has moved."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from kit.runs import trust
from kit.runs.folder import Run
from kit.tasks.as_saved import as_saved
from kit.tasks.data.dataset import DatasetTask
from kit.tasks.load import DEFAULT_TASK, load_task, reload_task
from kit.types import KitError, Task


def task_for(run: Run, name: str | None = None, **options: Any) -> Task:
    """Load a run's task with the options that it had, or else the other task that is named."""
    saved = run.record.task.source
    if saved and (name in (None, saved.source) or _has_moved(saved.source, str(name))):
        unnamed = {key: value for key, value in saved.options.items() if key not in options}
        trust.require(run.record, trust.loaded_by("" if name else saved.source, unnamed))
        options = saved.options | options
        task = reload_task({"source": saved.source, "options": options}, name)
        task = as_saved(task, run.record.task)
        # A run from before label columns were recognised goes on without one, as it began.
        older = not run.record.task.columns and isinstance(task, DatasetTask)
        if older and task.fingerprint != run.record.task.fingerprint and "answer" not in options:
            bare = reload_task({"source": saved.source, "options": options | {"answer": ""}}, name)
            bare = as_saved(bare, run.record.task)
            return bare if bare.fingerprint == run.record.task.fingerprint else task
        return task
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
