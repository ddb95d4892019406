"""Scores the weights on problems that they don't train on, and keeps track of GRPO's best."""

from __future__ import annotations

from typing import Any

from kit.evaluation.measure import measure, plan_of
from kit.evaluation.results import Evaluation
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.progress import FractionalBar
from kit.rewards.outage import MissingMarks
from kit.rubric import Rubric
from kit.runs.folder import Run
from kit.tasks import leaks
from kit.train.callbacks import Progress


class Validator:
    def __init__(self, policy: LoraPolicy, rubric: Rubric, run: Run) -> None:
        self.policy, self.rubric, self.config = policy, rubric, run.config
        self.task = leaks.unseen(rubric.task, run.path, testing=False)
        self.has_problems = bool(self.config.validation_episodes) and (
            self.task.size("validation") != 0
        )

    def measure(self, step: int) -> Evaluation | None:
        """Return None if there are no problems, or if a reward couldn't give its marks."""
        if not self.has_problems:
            return None
        plan, rewards = plan_of(self.task, self.config, "validation"), self.rubric.rewards
        with FractionalBar(desc="Validating", total=plan.episodes, delay=20, leave=False) as bar:
            try:
                return measure(
                    self.policy, self.task, plan, rewards, report=bar.reach, in_full=False
                )
            except MissingMarks as error:
                bar.write(f"Warning: step {step} has no validation score. {error}")
                return None


class Validation(Validator):
    """GRPO's validations. `start` has the weights from before GRPO."""

    def __init__(
        self,
        policy: LoraPolicy,
        rubric: Rubric,
        run: Run,
        progress: Progress,
        start: adapter.Weights,
    ) -> None:
        super().__init__(policy, rubric, run)
        self.progress, self.start = progress, start
        self.is_on = bool(self.config.validate_every) and self.has_problems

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
        progress = self.progress
        if not (found := self.measure(step)):
            return None
        if progress.best_score is None or found.mean > progress.best_score:
            progress.best_step, progress.best_score = step, found.mean
        return found.mean
