"""The GRPO stage: it starts the trainer, validates, watches for trouble and saves the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from transformers import TrainerCallback

from kit import ranks
from kit.diagnosis import guards
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.rubric import Rubric
from kit.runs import checkpoints
from kit.runs.files import append_rows, extend_last_row
from kit.runs.folder import Run
from kit.runs.stopping import optimism, reason_to_stop
from kit.train.callbacks import Checkpointing, Logging, Progress, train
from kit.train.experience import Experience, examples
from kit.train.exploration import Search
from kit.train.result import save_result
from kit.train.rollout import Rollout
from kit.train.stage_trainers import TaskTrainer, training
from kit.train.teachers import Teachers
from kit.train.validation import Validation
from kit.train.warm_start import starting_weights
from kit.types import KitError, Reward, Task


class Observer(Protocol):
    def update(self, row: Any, samples: Any, findings: Any) -> None: ...

    def close(self) -> None: ...


class Stopped(KitError):
    """A guard stopped the run."""


def grpo(
    policy: LoraPolicy,
    task: Task,
    run: Run,
    rewards: Sequence[Reward],
    on_save: Callable[[], object],
    observe: Callable[[], Observer | None],
    teachers: Teachers,
) -> None:
    config, reference = run.config, starting_weights(policy, run)
    adapter.assign(policy.model, reference)
    checkpointing = Checkpointing(policy, run, "grpo", on_save)
    progress = checkpointing.progress
    experience = Experience(Rubric(task, rewards), config)
    if progress.curriculum:
        experience.curriculum.restore(progress.curriculum)
    search = Search(progress.recalled, progress.needs_more, progress.extremes)
    rollout = Rollout(policy, config, experience, reference, search)
    validation = Validation(policy, experience.rubric, run, progress, reference)
    ranks.on_first(lambda: _validate_if_cut_short(validation, checkpointing))
    stopped = progress.step and reason_to_stop(config, run.record.plan, run.metrics())
    if progress.step < config.steps and not stopped:
        turns = task.max_turns if task.credit == "episode" else 1
        longest = config.sampling(task).max_new_tokens * turns
        observer = observe() if ranks.index() == 0 else None
        monitor = _Monitor(rollout, validation, checkpointing, observer)
        try:
            ranks.on_first(validation.begin)
            with training(policy):
                trainer = TaskTrainer(rollout, teachers, longest)
                trainer.entropy_control = progress.entropy_control
                train(trainer, monitor.logging, checkpointing, monitor)
        except Stopped as stop:
            best = _keep_best(policy, task, run, progress, reference)
            raise Stopped(
                f"{stop}\nThe policy and {run.path / 'adapter'} now hold step {best}, the best "
                "saved. To train on regardless, set guards=False."
            ) from None
        finally:
            if monitor.observer:
                monitor.observer.close()
    ranks.on_first(lambda: _finish(policy, task, run, progress, reference))
    adapter.assign(policy.model, adapter.read(run.path / "adapter"))


def _validate_if_cut_short(validation: Validation, checkpointing: Checkpointing) -> None:
    """A stop during a validation saves the step without it, so it is made up for on resuming."""
    run, step, rows = checkpointing.run, checkpointing.progress.step, checkpointing.run.metrics()
    if not rows or (rows[-1]["stage"], rows[-1]["step"]) != ("grpo", step):
        return
    ends = reason_to_stop(run.config, run.record.plan, rows)
    if "validation" not in rows[-1] and validation.is_due(bool(ends)):
        validation.begin()
        if found := validation.of_step():
            checkpointing.save_progress()
            extend_last_row(run.path / "metrics.jsonl", found)


def _finish(
    policy: LoraPolicy, task: Task, run: Run, progress: Progress, start: adapter.Weights
) -> None:
    """Save the last step as the result, unless the run keeps its best and another beat it."""
    last, best = progress.step, progress.best_score
    score = {row["step"]: row.get("validation") for row in run.metrics()}.get(last)
    if not run.config.keep_best or score is None or best is None or score >= best:
        save_result(policy, task, run, last, last)
    elif (kept := _keep_best(policy, task, run, progress, start)) != last:
        print(
            f"The result has the weights {f'of step {kept}' if kept else 'from before GRPO'}, "
            f"which validated best: {best:.3f}, against {score:.3f} at step {last}."
        )


def _keep_best(
    policy: LoraPolicy, task: Task, run: Run, progress: Progress, start: adapter.Weights
) -> int:
    """Make the best checkpoint, or failing that the last step, the run's result."""
    step = progress.step if progress.best_step is None else progress.best_step
    if step == 0:
        adapter.assign(policy.model, start)
    elif checkpoints.damage(folder := checkpoints.folder_of(run.path, step)):
        step = progress.step
    else:
        adapter.assign(policy.model, adapter.read(folder))
    save_result(policy, task, run, step, progress.step)
    return step


class _Monitor(TrainerCallback):  # type: ignore[misc]
    """Adds validation and example replies to the logs, and shows them to the guards."""

    def __init__(
        self,
        rollout: Rollout,
        validation: Validation,
        checkpointing: Checkpointing,
        observer: Observer | None,
    ) -> None:
        self.rollout, self.checkpointing, self.observer = rollout, checkpointing, observer
        self.run, self.validation = checkpointing.run, validation
        self.logging = Logging(self.run, "grpo", self._complete)
        self.history = [row for row in self.run.metrics() if row["stage"] == "grpo"]
        self.record = self.run.record
        self.examples: list[dict[str, Any]] = []
        self.warned: set[str] = set()

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        log, step = self.logging, self.logging.trainer.steps_taken + 1
        self.rollout.optimism = ranks.on_first(
            lambda: optimism(self.run.config, log.plan, log.rows, step)
        )

    def _complete(self, row: dict[str, Any]) -> None:
        experience, progress = self.rollout.experience, self.checkpointing.progress
        row["tokens_per_second"] = row["completions/tokens"] / row["step_time"]
        progress.curriculum = experience.curriculum.state()
        progress.entropy_control = self.logging.trainer.entropy_control
        vars(progress).update(vars(self.rollout.search))
        self.examples = examples(experience.task, self.rollout.drawn, progress.step)
        append_rows(self.run.path / "samples.jsonl", self.examples)
        if self.validation.is_due(ends=bool(self.logging.reason_to_stop(row))):
            with self.checkpointing.signals.released():
                row |= self.validation.of_step()

    def on_log(
        self, args: Any, state: Any, control: Any, logs: dict[str, Any], **parts: Any
    ) -> None:
        if "loss" in logs:
            ranks.on_first(self._watch)

    def _watch(self) -> None:
        self.history.append(row := self.logging.row)
        findings = guards.check(self.history, self.record)
        for finding in findings:
            if finding.code not in self.warned and not self.observer:
                self.logging.bar.write(f"Warning: {finding.message}")
            self.warned.add(finding.code)
        if self.observer:
            self.observer.update(row, self.examples, findings)
        if self.run.config.guards and (fatal := [f for f in findings if f.fatal]):
            raise Stopped(f"Training stopped at step {row['step']}. {fatal[0].message}")
