"""Records what a run is made of, and starts it anew if that has changed."""

from __future__ import annotations

import json
import uuid
from itertools import count
from pathlib import Path
from typing import Any

from kit.config import FREE_TO_CHANGE, configure
from kit.display import setting_here
from kit.runs import changes, checkpoints, record, stages
from kit.runs.files import read_json, read_rows, saving, write_bytes, write_json
from kit.runs.folder import Run, why_finished
from kit.runs.record import Change, RunRecord
from kit.types import KitError

# What training and evaluation write, and what else a restart sets aside.
_WRITTEN = (
    *("checkpoints", "adapter", "episodes", "metrics.jsonl", "samples.jsonl"),
    *("eval.json", "eval-*.json", "trained.json"),
)
_PUBLISHED = ("space", "model", "merged", "gguf", "Blog.md")


def register(run: Run, teaches_more: bool = False, **parts: Any) -> None:
    """Record the parts that a stage is about to use, unless that mixes two experiments unasked.

    If the run `teaches_more`, it starts anew from the end of its finished warm start.
    """
    if not run.started and (theirs := [path for x in _WRITTEN for path in run.path.glob(x)]):
        raise KitError(
            f"{run.path} holds no run, but it has {theirs[0].name}, which a run would replace. "
            f"Give the run a folder of its own, such as {run.path / 'run'}."
        )
    saved, parts = run.record, parts | {"config": run.config}
    parts["plan"] = saved.plan if saved.config.schedule == run.config.schedule else None
    new, done = saved.model_copy(update=parts), stages.steps_taken(run.path)
    warmed = stages.warm_start_begun(run.path)
    changed = changes.between(saved, new, warmed=warmed, trained=done > 0) if run.started else []
    if changed and run.on_change == "ask":
        raise KitError(
            f"{run.path} was started differently:\n"
            + "".join(f"  - {change}\n" for change in changed)
            + 'Set on_change to "restart" to start anew, which sets the old run aside, or to '
            '"continue" to take further steps with these changes. It is an argument of kit.Run, '
            "the flag --on-change, and in a notebook the field ON_CHANGE; then choose Run all."
        )
    if changed and run.on_change == "restart":
        aside = _restart(run, RunRecord(**parts))
        print(f"Starting anew. The earlier run is now in {aside}.")
    elif other_model := changes.of_model(saved.model, new.model):
        raise KitError(
            f"{run.path} can't continue on another model: {'; '.join(other_model)}. "
            'Choose another folder, or pass on_change="restart".'
        )
    elif teaches_more:
        steps = stages.warm_start_steps(run.path)
        noted = [Change(step=0, changes=changed)] * bool(changed)
        aside = _restart(run, RunRecord(**parts, changes=noted, inherited_steps=steps))
        again = ", and GRPO then starts again" * bool(done)
        print(f"The warm start goes on from step {steps}{again}. The run as it was is in {aside}.")
    elif changed and _is_over(run, done):
        print(
            f"The run has taken its {done} steps, so it stays as it was trained, without these "
            f"changes: {'; '.join(changed)}. Raise {setting_here('steps')}, or set "
            f'{setting_here("on_change").replace("`", "")} to "restart".'
        )
        free = {name: getattr(run.config, name) for name in FREE_TO_CHANGE}
        run.config = configure(saved.config, **free)
    elif changed:
        print(f"Continuing with changes: {'; '.join(changed)}.")
        noted = [*new.changes, Change(step=done, changes=changed)]
        record.write(run.path, new.model_copy(update={"changes": noted}))
    elif new != saved or not saved.id:
        record.write(run.path, new.model_copy(update={"id": new.id or uuid.uuid4().hex}))


def _is_over(run: Run, done: int) -> bool:
    if not done or ((plan := run.record.plan) and plan.is_outgrown_by(run.config.minutes)):
        return False
    return 0 < run.config.steps <= done or bool(why_finished(run))


def _aside(run: Path, number: int) -> Path:
    here = run.resolve()
    return here.with_name(f"{here.name}-old{number}")


def _is_free(aside: Path, run_id: str) -> bool:
    """A restart that was stopped before it was committed has left only a copy of the record."""
    if not aside.exists():
        return True
    only_record = aside.is_dir() and all(record.FILE in path.name for path in aside.iterdir())
    return only_record and (read_json(aside / record.FILE) or {}).get("id", run_id) == run_id


def _restart(run: Run, new: RunRecord) -> Path:
    """Writing the new record commits to the restart. It also says what is still to be moved."""
    saved = run.record
    number = next(n for n in count(1) if _is_free(_aside(run.path, n), saved.id))
    write_json(_aside(run.path, number) / record.FILE, run.info)
    had = {*saved.wanted, *run.evaluations().get("policies", ())}
    had |= {"warm start"} if stages.warm_start_steps(run.path) else set()
    fresh = {
        "id": uuid.uuid4().hex,
        "replaces": [*saved.replaces, saved.id],
        "wanted": [step for step in stages.BEFORE_GRPO if step in had],
        "moving_to": number,
    }
    record.write(run.path, new.model_copy(update=fresh))
    finish_restart(run.path)
    return _aside(run.path, number)


def finish_restart(run: Path) -> None:
    """Move the earlier run's files aside. After a kill, this goes on from where it was."""
    if not ((saved := record.read(run)) and saved.moving_to):
        return
    aside = _aside(run, saved.moving_to)
    with saving(aside):
        aside.mkdir(exist_ok=True)
        for path in [path for pattern in (*_WRITTEN, *_PUBLISHED) for path in run.glob(pattern)]:
            if not (aside / path.name).exists():  # otherwise it is a copy from below
                path.rename(aside / path.name)
    if steps := saved.inherited_steps:
        if start := checkpoints.read(stages.base_folder(aside)):
            checkpoints.write(stages.base_folder(run), start)
        files = checkpoints.read(stages.warm_start_folder(aside))
        files[checkpoints.STATE] = json.dumps({"step": steps}).encode()
        checkpoints.write(checkpoints.folder_of(run, steps, "sft"), files)
        rows = [row for row in read_rows(aside / "metrics.jsonl") if row["stage"] == "sft"]
        for row in rows:  # the warm start is judged afresh, perhaps on other rows
            row.pop("validation", None)
        write_bytes(run / "metrics.jsonl", "".join(f"{json.dumps(r)}\n" for r in rows).encode())
        if trained := read_json(aside / "trained.json"):
            write_json(run / "trained.json", trained)
    record.write(run, saved.model_copy(update={"moving_to": 0}))
