"""The GRPO stage: experience, validation, guards and the result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, Protocol

from kit.diagnosis import guards
from kit.evaluation.measure import measure, plan_of
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.runs import checkpoints
from kit.runs.files import append_rows
from kit.runs.folder import Run
from kit.train import ranks
from kit.train.experience import Experience
from kit.train.keeper import Keeper
from kit.train.result import save_result
from kit.train.rows import Row
from kit.train.teaching import Faculty
from kit.train.trainers import Trainer, borrowed
from kit.train.warm_start import starting_weights
from kit.types import KitError, Reward, Task


class Observer(Protocol):
    def update(self, row: Any, samples: Any, findings: Any) -> None: ...

    def close(self) -> None: ...


class Stopped(KitError):
    """A guard stopped the run."""


class _Grpo(Keeper):
    def __init__(
        self,
        policy: LoraPolicy,
        task: Task,
        run: Run,
        rewards: Sequence[Reward],
        on_save: Callable[[], object],
    ) -> None:
        super().__init__(policy, run, "grpo", on_save)
        self.task, self.rewards = task, rewards
        self.experience = Experience(policy, task, rewards, run.config)
        if self.progress.curriculum:
            self.experience.curriculum.restore(self.progress.curriculum)
        # Rewards from before a change may be on another scale, which would look like a collapse.
        since = max((change["step"] for change in run.info.get("changes", ())), default=0)
        self.history = [r for r in run.metrics() if r["stage"] == "grpo" and r["step"] > since]
        self.examples: list[dict[str, Any]] = []
        self.warned: set[str] = set()
        self.observer: Observer | None = None

    def draw(self, trainer: Trainer) -> tuple[list[Row], Mapping[str, float]]:
        rows = self.experience.draw(self.progress.step + 1, **trainer.reward_arguments())
        return rows, self.experience.metrics()

    def complete(self, row: dict[str, Any]) -> None:
        config, progress = self.run.config, self.progress
        row["tokens_per_second"] = row["completions/tokens"] / row["step_time"]
        progress.curriculum = self.experience.curriculum.state()
        due = config.validate_every and progress.step % config.validate_every == 0
        if due and config.validation_episodes and self.task.size("validation") != 0:
            plan = plan_of(self.task, config, "validation")
            score = fmean(measure(self.policy, self.task, plan, self.rewards).scores)
            row["validation"] = score
            if progress.best_score is None or score > progress.best_score:
                progress.best_step, progress.best_score = progress.step, score
        self.examples = self.experience.examples(progress.step)
        append_rows(self.run.path / "samples.jsonl", self.examples)

    def recorded(self, row: dict[str, Any]) -> None:
        self.history.append(row)
        findings = guards.check(self.history)
        for finding in findings:
            if finding.code not in self.warned and not self.observer:
                self.bar.write(f"Warning: {finding.message}")
            self.warned.add(finding.code)
        if self.observer:
            self.observer.update(row, self.examples, findings)
        if self.run.config.guards and (fatal := [f for f in findings if f.fatal]):
            raise Stopped(f"Training stopped at step {row['step']}. {fatal[0].message}")

    def keep_best(self) -> int:
        """Make the best checkpoint, or failing that the last, the run's result."""
        step = self.progress.best_step or self.progress.step
        if checkpoints.damage(folder := checkpoints.folder_of(self.run.path, step)):
            step = self.progress.step
        else:
            adapter.assign(self.policy.model, adapter.read(folder))
        save_result(self.policy, self.task, self.run, step)
        return step


def grpo(
    policy: LoraPolicy,
    task: Task,
    run: Run,
    rewards: Sequence[Reward],
    on_save: Callable[[], object],
    observe: Callable[[], Observer | None],
    faculty: Faculty | None = None,
) -> None:
    config, result = run.config, run.path / "adapter"
    reference = starting_weights(policy, run)
    adapter.assign(policy.model, reference)
    stage = _Grpo(policy, task, run, rewards, on_save)
    if stage.progress.step >= config.steps:
        print(f"GRPO has taken its {stage.progress.step} steps. Raise `steps` to train further.")
        if ranks.on_first(lambda: checkpoints.damage(result)) is None:
            adapter.assign(policy.model, adapter.read(result))
            return
    else:
        ranks.on_first(lambda: checkpoints.remove(result))
        stage.observer = observe() if ranks.index() == 0 else None
        turns = task.max_turns if task.credit == "episode" else 1
        longest = config.sampling(task).max_new_tokens * turns
        try:
            with borrowed(policy, config):
                trainer = Trainer(policy, config, stage.draw, longest, reference, faculty)
                stage.train(trainer, "GRPO")
        except Stopped as stop:
            raise Stopped(
                f"{stop}\nThe policy and {result} now hold step {stage.keep_best()}, the best "
                "saved. To train on regardless, set guards=False."
            ) from None
        finally:
            if stage.observer:
                stage.observer.close()
    ranks.on_first(lambda: save_result(policy, task, run, stage.progress.step))
