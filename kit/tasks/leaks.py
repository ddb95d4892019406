"""Keep the questions that a run has trained on out of its evaluations.

A dataset's splits move when its rows or `held_out` change, so a run that continues with such a
change could be tested on what it has seen. The run therefore keeps a hash of every question that
has ever been in its training split. Generated tasks need none of this: their splits never move.
"""

from __future__ import annotations

import copy
from pathlib import Path

from kit.runs.files import read_json, write_json
from kit.seeds import fingerprint_of
from kit.tasks.data.dataset import DatasetTask
from kit.tasks.load import with_tables
from kit.types import KitError, Task

FILE = "trained.json"


def note_training(task: Task, run_path: Path) -> None:
    """Add the task's training questions to those that the run has trained on."""
    known = set(read_json(run_path / FILE) or ())
    count = len(known)

    def note(table: DatasetTask) -> DatasetTask:
        known.update(*map(table.ids_of, table.splits["train"]))
        return table

    with_tables(task, note)
    if len(known) > count:
        write_json(run_path / FILE, sorted(known))


def unseen(task: Task, run_path: Path, testing: bool = True) -> Task:
    """Return the task without the held-out questions that the run has trained on.

    If it is for `testing`, and not only for validation, say how many test questions that leaves.
    """
    trained = set(read_json(run_path / FILE) or ())
    return with_tables(task, lambda table: _without(table, trained, testing))


def _without(task: DatasetTask, trained: set[str], testing: bool) -> DatasetTask:
    kept = {
        split: [record for record in task.splits[split] if trained.isdisjoint(task.ids_of(record))]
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
