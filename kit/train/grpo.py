"""The GRPO stage: it repeats `GrpoStep`, validates, watches for trouble and saves the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, Protocol

from transformers import TrainerCallback

from kit.diagnosis import guards
from kit.evaluation.measure import measure, plan_of
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.runs import checkpoints
from kit.runs.files import append_rows
from kit.runs.folder import Run
from kit.train import ranks
from kit.train.callbacks import Checkpointing, Logging, Progress, train
from kit.train.experience import Experience, examples
from kit.train.result import save_result
from kit.train.step import GrpoStep
from kit.train.teachers import Teachers
from kit.train.trl import Trainer, lent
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
    if progress.step < config.steps:
        experience = Experience(policy, task, rewards, config)
        if progress.curriculum:
            experience.curriculum.restore(progress.curriculum)
        step = GrpoStep(policy, config, experience, reference, teachers)
        turns = task.max_turns if task.credit == "episode" else 1
        longest = config.sampling(task).max_new_tokens * turns
        monitor = _Monitor(step, checkpointing, observe() if ranks.index() == 0 else None)
        try:
            with lent(policy):
                train(
                    Trainer(policy, config, step, longest), monitor.logging, checkpointing, monitor
                )
        except Stopped as stop:
            best = _keep_best(policy, task, run, progress)
            raise Stopped(
                f"{stop}\nThe policy and {run.path / 'adapter'} now hold step {best}, the best "
                "saved. To train on regardless, set guards=False."
            ) from None
        finally:
            if monitor.observer:
                monitor.observer.close()
    ranks.on_first(lambda: save_result(policy, task, run, progress.step, progress.step))


def _keep_best(policy: LoraPolicy, task: Task, run: Run, progress: Progress) -> int:
    """Make the best checkpoint, or failing that the last step, the run's result."""
    step = progress.best_step or progress.step
    if checkpoints.damage(folder := checkpoints.folder_of(run.path, step)):
        step = progress.step
    else:
        adapter.assign(policy.model, adapter.read(folder))
    save_result(policy, task, run, step, progress.step)
    return step


class _Monitor(TrainerCallback):  # type: ignore[misc]
    """Adds validation and example replies to the logs, and shows them to the guards."""

    def __init__(
        self, step: GrpoStep, checkpointing: Checkpointing, observer: Observer | None
    ) -> None:
        self.step, self.checkpointing, self.observer = step, checkpointing, observer
        self.run = checkpointing.run
        self.logging = Logging(self.run, "grpo", self._complete)
        self.history = [row for row in self.run.metrics() if row["stage"] == "grpo"]
        self.record = self.run.record
        self.examples: list[dict[str, Any]] = []
        self.warned: set[str] = set()

    def _complete(self, row: dict[str, Any]) -> None:
        experience, progress = self.step.experience, self.checkpointing.progress
        config, task = self.run.config, experience.task
        row["tokens_per_second"] = row["completions/tokens"] / row["step_time"]
        progress.curriculum = experience.curriculum.state()
        self.examples = examples(task, self.step.drawn, progress.step)
        append_rows(self.run.path / "samples.jsonl", self.examples)
        due = config.validate_every and progress.step % config.validate_every == 0
        if due and config.validation_episodes and task.size("validation") != 0:
            plan = plan_of(task, config, "validation")
            with self.checkpointing.signals.released():
                scores = measure(self.step.policy, task, plan, experience.rewards).scores
            row["validation"] = score = fmean(scores)
            if progress.best_score is None or score > progress.best_score:
                progress.best_step, progress.best_score = progress.step, score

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
