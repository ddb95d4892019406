"""What keeps a stage's work safe: its log, its checkpoints, resuming and the stop button."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, set_seed

from kit import ranks
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.progress import Bar
from kit.runs import checkpoints
from kit.runs.files import append_rows, rewind_rows
from kit.runs.folder import Run
from kit.runs.stopping import reason_to_stop, seconds_trained
from kit.seeds import seed_of
from kit.train import optimizer_state
from kit.train.signals import Signals
from kit.types import KitError

_MOST_SKIPPED = 3  # steps in a row with a gradient that isn't finite, which stop a run
_LABELS = {"sft": "Warm start", "grpo": "GRPO"}


@dataclass
class Progress:
    """What a checkpoint's state.json holds. Every random stream is seeded by the step."""

    step: int = 0
    scheduler_step: int = 0
    curriculum: dict[str, Any] = field(default_factory=dict)
    recalled: list[Sequence[int]] = field(default_factory=list)
    needs_more: bool = False
    extremes: list[float] = field(default_factory=list)
    entropy_control: list[float] = field(default_factory=list)
    best_step: int | None = None
    best_score: float | None = None
    validated_by: str = ""  # the problems and the scoring that `best_score` is from

    @classmethod
    def read(cls, folder: Path) -> Progress:
        state = checkpoints.state_of(folder)
        return cls(**{name: state[name] for name in vars(cls()) if name in state})


def _resume_point(run: Run, stage: str) -> Path | None:
    """Return the newest whole checkpoint, and cut the logs back to it."""
    folders = checkpoints.completed(run.path, stage)
    while folders and (damage := checkpoints.damage(folders[-1])):
        folder = folders.pop()
        back = folders[-1].name if folders else "the start of the stage"
        print(f"Warning: {folder} can't be used ({damage}). Falling back to {back}.")
        (folder / checkpoints.MARKER).unlink()
    step = checkpoints.step_of(folders[-1]) if folders else 0
    rewind_rows(run.path / "metrics.jsonl", stage, step)
    if stage == "grpo":
        rewind_rows(run.path / "samples.jsonl", stage, step)
    return folders[-1] if folders else None


class Checkpointing(TrainerCallback):  # type: ignore[misc]
    """Puts the policy and the trainer at the stage's last checkpoint, and saves new ones."""

    def __init__(
        self, policy: LoraPolicy, run: Run, stage: str, on_save: Callable[[], object]
    ) -> None:
        self.policy, self.run, self.stage, self.on_save = policy, run, stage, on_save
        self.source = ranks.on_first(lambda: _resume_point(run, stage))
        self.progress = Progress.read(self.source) if self.source else Progress()
        self.saved_step, self.saved_at = self.progress.step, time.monotonic()
        self.signals = Signals(self.save_finished)
        self.updating = False  # whether the optimizer is part of the way through a step
        self.trainer: Any = None
        self.logging: Logging
        if self.source:
            adapter.assign(policy.model, adapter.read(self.source))

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not self.source:
            return
        self.trainer.resume_at(self.progress.step)
        optimizer, scheduler = parts["optimizer"], parts["lr_scheduler"]
        if (path := self.source / checkpoints.OPTIMIZER).exists():
            optimizer.load_state_dict(
                {**optimizer.state_dict(), "state": optimizer_state.read(path)}
            )
        elif self.progress.step != self.trainer.first_step:
            print(f"Warning: {self.source.name} has no optimizer state, so Adam starts afresh.")
        scheduler.last_epoch = self.progress.scheduler_step - 1
        scheduler.step()

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        seed = seed_of(self.stage, self.run.config.seed, state.global_step, ranks.index())
        set_seed(seed % 2**32)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.signals.hold()  # until the step is on record
        self.updating = True
        gradients = [p.grad for p in self.policy.scorer.parameters if p.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            self.policy.model.zero_grad()  # the optimizer leaves a parameter with no gradient alone

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step % self.trainer.updates_per_step == 0:
            self.progress.step, self.updating = self.trainer.steps_taken, False
            self.progress.scheduler_step = parts["lr_scheduler"].last_epoch

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        ranks.on_first(lambda: self._save_if_due(control.should_training_stop))
        self.signals.release()

    def _save_if_due(self, is_last: bool) -> None:
        config, step = self.run.config, self.progress.step
        on_count = config.save_every and step % config.save_every == 0
        on_clock = time.monotonic() - self.saved_at >= 60 * (config.save_minutes or math.inf)
        special = is_last or step == self.progress.best_step
        if step > self.saved_step and (on_count or on_clock or special):
            self.save()
            with self.signals.released():  # this calls the rewards, which may hang
                self.on_save()

    def save_finished(self) -> None:
        """Save the last finished step, when training is cut short. No user's code is called."""
        on_record = not self.updating and self.logging.row.get("step") == self.progress.step
        if on_record and self.progress.step > self.saved_step:
            with suppress(KitError):  # a full disk mustn't hide what stopped the run
                self.save()

    def save_progress(self) -> None:
        """Bring the state in the checkpoint that training resumed from up to date."""
        assert self.source
        state = {checkpoints.STATE: json.dumps(vars(self.progress)).encode()}
        checkpoints.write(self.source, checkpoints.read(self.source) | state)

    def save(self) -> None:
        model, step = self.policy.model, self.progress.step
        files = adapter.files(model, self.policy.loaded.name)
        files[checkpoints.OPTIMIZER] = optimizer_state.saved(
            self.trainer.optimizer.state_dict()["state"]
        )
        files[checkpoints.STATE] = json.dumps(vars(self.progress)).encode()
        checkpoints.write(checkpoints.folder_of(self.run.path, step, self.stage), files)
        keep = self.run.config.keep_checkpoints
        checkpoints.prune(self.run.path, keep, self.progress.best_step, self.stage)
        self.saved_step, self.saved_at = step, time.monotonic()


class Logging(TrainerCallback):  # type: ignore[misc]
    """Writes a row of metrics.jsonl for each step, moves the progress bar, and may end the stage.

    `complete` may add to a row first. If it fails or is interrupted, the row is still written.
    """

    def __init__(
        self, run: Run, stage: str, complete: Callable[[dict[str, Any]], None] = lambda row: None
    ) -> None:
        self.run, self.stage, self.complete = run, stage, complete
        self.row: dict[str, Any] = {}  # the last one written
        self.rows, self.plan = run.metrics(), run.record.plan
        self.zero = time.monotonic() - seconds_trained(self.rows)
        self.skipped, self.ended = 0, ""
        self.bar: Any = None
        self.trainer: Any = None

    def reason_to_stop(self, row: dict[str, Any]) -> str:
        if self.run.config.minutes:
            row["elapsed"] = time.monotonic() - self.zero
        return reason_to_stop(self.run.config, self.plan, [*self.rows, row])

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step % self.trainer.updates_per_step == 0:
            self.began = time.monotonic()

    def on_log(
        self, args: Any, state: Any, control: Any, logs: dict[str, Any], **parts: Any
    ) -> None:
        if "loss" in logs:
            row = {"stage": self.stage, "step": self.trainer.steps_taken}
            row |= {key: x for key, x in logs.items() if x is not None and key != "epoch"}
            if not math.isfinite(row.get("grad_norm", 0.0)):
                row["skipped"] = bool(row.pop("grad_norm"))
            row["step_time"] = time.monotonic() - self.began
            self.ended = ranks.on_first(lambda: self._write(row))
            control.should_training_stop |= bool(self.ended)

    def _write(self, row: dict[str, Any]) -> str:
        try:
            self.complete(row)
        finally:
            reason = self.reason_to_stop(row)
            append_rows(self.run.path / "metrics.jsonl", [row])
            self.row = row
            self.rows.append(row)
        shown = "reward" if "reward" in row else "loss"
        self.bar.set_postfix({shown: f"{row[shown]:.3f}"}, refresh=False)
        self.bar.update()
        self.skipped = self.skipped + 1 if row.get("skipped") else 0
        if self.skipped >= _MOST_SKIPPED:
            raise KitError(
                f"The gradient wasn't finite for {self.skipped} steps in a row, up to step "
                f"{row['step']}. None of them changed the weights. Lower the learning rate, or in "
                'fp16 load the model with precision="fp32".'
            )
        if self.skipped:
            self.bar.write(
                f"Warning: step {row['step']} had a non-finite gradient, and was skipped."
            )
        return reason


def train(trainer: Any, logging: Logging, checkpointing: Checkpointing, *others: Any) -> None:
    """Run a trainer from its checkpoint. Whatever stops it, the finished steps are saved."""
    checkpointing.trainer = logging.trainer = trainer
    checkpointing.logging = logging
    progress = checkpointing.progress
    for callback in (logging, checkpointing, *others):
        trainer.add_callback(callback)
    label, total = _LABELS[logging.stage], trainer.args.max_steps // trainer.updates_per_step
    if progress.step and ranks.index() == 0:
        print(f"Resuming {label} after step {progress.step} of {total}.")
    logging.bar = Bar(desc=label, total=total, initial=progress.step, disable=ranks.index() > 0)
    with checkpointing.signals:
        try:
            with logging.bar:
                trainer.train()
        except BaseException as error:
            checkpointing.signals.hold()
            checkpointing.save_finished()
            if isinstance(error, KeyboardInterrupt | SystemExit):
                print(f"{label} is saved up to step {checkpointing.saved_step}.")
            raise
    if logging.ended and progress.step < total and ranks.index() == 0:
        print(f"{label} stops after step {progress.step} of {total}, as {logging.ended}.")
