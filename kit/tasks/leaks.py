"""Keep the questions that a run has trained on out of its evaluations.

A dataset's splits move when its rows or `held_out` change, so a run that continues with such a
change could be tested on what it has seen. The run therefore keeps a hash of every question that
has ever been in its training split. Generated tasks need none of this: their splits never move.
"""

from __future__ import annotations

import copy
from pathlib import Path

from kit.runs.files import read_json, write_json
from kit.tasks.data.dataset import DatasetTask
from kit.tasks.data.splits import question_id
from kit.tasks.mixture import Mixture, parts_of
from kit.tasks.tools import ToolTask
from kit.types import KitError, Task, fingerprint_of

FILE = "trained.json"


def note_training(task: Task, run_path: Path) -> None:
    """Add the task's training questions to those that the run has trained on."""
    parts = [part.task if isinstance(part, ToolTask) else part for part in parts_of(task).values()]
    datasets = [part for part in parts if isinstance(part, DatasetTask)]
    questions = {question_id(record) for part in datasets for record in part.splits["train"]}
    known = set(read_json(run_path / FILE) or ())
    if not questions <= known:
        write_json(run_path / FILE, sorted(known | questions))


def unseen(task: Task, run_path: Path, testing: bool = True) -> Task:
    """Return the task without the held-out questions that the run has trained on.

    If it is for `testing`, and not only for validation, say how many test questions that leaves.
    """
    return _without(task, set(read_json(run_path / FILE) or ()), testing)


def _without(task: Task, trained: set[str], testing: bool) -> Task:
    if isinstance(task, Mixture):
        parts = {name: _without(part, trained, testing) for name, part in task.parts.items()}
        return task if parts == task.parts else Mixture(parts)
    inner = _without(task.task, trained, testing) if isinstance(task, ToolTask) else task
    if isinstance(task, ToolTask) and inner is not task.task:
        task = copy.copy(task)
        task.task, task.fingerprint = inner, fingerprint_of(task.fingerprint, inner.fingerprint)
    if not isinstance(task, DatasetTask):
        return task
    kept = {
        split: [record for record in task.splits[split] if question_id(record) not in trained]
        for split in ("validation", "test")
    }
    if all(len(records) == task.size(split) for split, records in kept.items()):
        return task
    if testing and (dropped := task.size("test") - len(kept["test"])):
        said = f"{dropped} of the {task.size('test')} held-out questions of {task.name}"
        if not kept["test"]:
            raise KitError(
                f"This run may have trained on {said}, so none is left to test it on. "
                "Go back to the earlier data and `held_out`, or start a new run."
            )
        print(f"This run may have trained on {said}, so the evaluation leaves them out.")
    smaller = copy.copy(task)
    smaller.splits = task.splits | kept
    smaller.fingerprint = fingerprint_of(task.fingerprint, kept)
    return smaller
