"""Scores GRPO's weights on problems that it doesn't train on, and keeps track of the best."""

from __future__ import annotations

from typing import Any

from kit.evaluation.measure import measure, plan_of
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.progress import FractionalBar
from kit.rewards.outage import MissingMarks
from kit.rubric import Rubric
from kit.runs.folder import Run
from kit.tasks import leaks
from kit.train.callbacks import Progress


class Validation:
    """`start` has the weights from before GRPO."""

    def __init__(
        self,
        policy: LoraPolicy,
        rubric: Rubric,
        run: Run,
        progress: Progress,
        start: adapter.Weights,
    ) -> None:
        self.policy, self.rubric, self.progress, self.start = policy, rubric, progress, start
        self.config, self.task = run.config, leaks.unseen(rubric.task, run.path, testing=False)
        wanted = self.config.validate_every and self.config.validation_episodes
        self.is_on = bool(wanted) and self.task.size("validation") != 0

    def is_due(self, ends: bool) -> bool:
        """Say whether the latest step is validated. Training `ends` there, if it stops early."""
        config, step = self.config, self.progress.step
        is_last = ends or step == config.steps
        return self.is_on and (step % config.validate_every == 0 or (is_last and config.keep_best))

    def begin(self) -> None:
        """Make the weights from before GRPO the ones to beat."""
        progress = self.progress
        if not self.is_on:
            return
        name = (
            f"{self.rubric.name} on {plan_of(self.task, self.config, 'validation').name(self.task)}"
        )
        if progress.validated_by != name:
            progress.validated_by, progress.best_step, progress.best_score = name, None, None
        if self.config.keep_best and progress.best_score is None:
            with adapter.swapped(self.policy.model, self.start):
                self._score(0)

    def of_step(self) -> dict[str, Any]:
        """Validate the latest step, and return what that adds to its row of the log."""
        score = self._score(self.progress.step)
        return {} if score is None else {"validation": score, "best_step": self.progress.best_step}

    def _score(self, step: int) -> float | None:
        progress, plan = self.progress, plan_of(self.task, self.config, "validation")
        rewards = self.rubric.rewards
        with FractionalBar(desc="Validating", total=plan.episodes, delay=20, leave=False) as bar:
            try:
                found = measure(
                    self.policy, self.task, plan, rewards, report=bar.reach, in_full=False
                )
            except MissingMarks as error:
                bar.write(f"Warning: step {step} has no validation score. {error}")
                return None
        if progress.best_score is None or found.mean > progress.best_score:
            progress.best_step, progress.best_score = step, found.mean
        return found.mean
