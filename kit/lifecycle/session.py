"""One run being worked on: its policy, task and rewards, and which of its stages comes next."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from kit import ranks
from kit.config import Config
from kit.display import in_notebook, setting_here
from kit.evaluation import behaviour
from kit.evaluation.named import recorded_rewards
from kit.evaluation.record import evaluate_stage
from kit.evaluation.results import Evaluation
from kit.lifecycle import keeping, planning
from kit.lifecycle.describe import describe, with_rewards
from kit.lifecycle.lengths import check_prompts
from kit.restore import at_stage, follow
from kit.rewards.scoring import RewardError, as_rewards
from kit.rubric import Rubric
from kit.runs import changes, checkpoints, record, stages, trust
from kit.runs.folder import Run, why_finished
from kit.runs.record import Probe
from kit.runs.register import register
from kit.tasks import leaks
from kit.tasks.as_saved import as_saved, rewards_as_saved
from kit.types import Reward, Task

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy
    from kit.train.teachers import Teachers

# What a session is opened for. `baseline` evaluates a stage from before GRPO.
Purpose = Literal["plan", "baseline", "warm start", "grpo", "result"]

# For a stage that a run skips: its name, and the name and stage of the weights that stand for it.
_IN_PLACE_OF = {"sft": ("warm start", "base model", "base"), "grpo": ("GRPO", "warm start", "sft")}
_NEW_PROBES = 4  # how many of the policy's replies are added to the probes at a checkpoint


@dataclass
class Session:
    """`given` has the rewards that the caller named, if any. Only GRPO has `teachers`.

    Use it inside `opened`, which compares all that the run is made of with the saved run, once.
    """

    policy: LoraPolicy
    task: Task
    run: Run
    given: Sequence[Reward] = ()
    teachers: Teachers | None = None
    began: float = field(default_factory=time.monotonic)  # what the run's minutes count from

    def __post_init__(self) -> None:
        self._push: Callable[[], object] = lambda: None  # starts copying the run to its mirror
        self._keeps_scores = False  # whether the rewards are other than the saved scores' own
        self._is_ready = False

    @property
    def rewards(self) -> Sequence[Reward]:
        """The rewards to plan and evaluate by. If there are none, those are the task's own."""
        return self.given or recorded_rewards(self.run, self.task) or ()

    # Opening

    @contextmanager
    def opened(self, purpose: Purpose) -> Iterator[Session]:
        """Be the run's only writer, and keep it safe afterwards."""
        policy, run = self.policy, self.run

        def begin() -> tuple[Config, record.RunRecord]:
            waits = purpose in ("grpo", "result")
            self._push = stack.enter_context(keeping.kept(run, policy.loaded.name, waits))
            self._register(purpose)
            return run.config, run.record

        with ExitStack() as stack:
            run.config, saved = ranks.on_first(begin)  # the mirror or the record may settle it
            self._take_as_saved(saved.task)
            policy.budget.tokens = run.config.batch_tokens or policy.budget.tokens
            follow(policy, run)
            self._remember_rewards(saved.id)
            try:
                yield self
            except RewardError:  # a later evaluation shouldn't fall back on broken rewards
                run.rewards = policy.rewards_by_run[saved.id] = ()
                raise

    def _take_as_saved(self, saved: record.TaskRecord) -> None:
        self.task, self.given = as_saved(self.task, saved), rewards_as_saved(self.given, saved)

    def _remember_rewards(self, run_id: str) -> None:
        """A function from a notebook's cell can't be saved, so the run and the policy hold it."""
        known = self.policy.rewards_by_run
        if self.given and not self._keeps_scores:
            # Rewards that come with a task aren't kept, as it may be edited and loaded again.
            is_new = Rubric(self.task, self.given).rewards != Rubric(self.task).rewards
            known[run_id] = self.given if is_new else ()
        self.run.rewards = known.get(run_id, self.run.rewards)

    def _register(self, purpose: Purpose) -> None:
        policy, run, saved = self.policy, self.run, self.run.record
        self._take_as_saved(saved.task)
        task = self.task
        if not task.exploration:
            run.given["exploration"] = "off"
            run.read_settings()
        if run.config.trl or run.config.report_to != "none":
            from kit.train import arguments

            arguments.check(run.config, policy.loaded)

        # Rewards are a part of the run from GRPO on. An evaluation may score by others.
        compared = purpose == "grpo" or (purpose != "result" and stages.steps_taken(run.path))
        rewards = self.given if compared else ()
        parts = describe(policy, task, saved)
        if purpose == "baseline" and rewards and run.on_change != "restart":
            trial = saved.model_copy(update=parts | with_rewards(task, rewards, saved))
            self._keeps_scores = run.on_change == "ask" and bool(changes.of_rewards(saved, trial))
            rewards = ()
        parts |= with_rewards(task, rewards, saved)
        if self.teachers:
            parts["teachers"] = self.teachers.records()
        teaches_more = purpose != "result" and planning.has_more_to_teach(run, task)
        register(run, teaches_more, **parts)

        now, start = run.record, stages.base_folder(run.path)
        if policy.loaded.adapter and checkpoints.damage(start):
            with at_stage(policy, run, "base"):  # so that the run doesn't depend on the original
                checkpoints.write(start, policy.files([]))
        sources = trust.loaded_by(**task.source) if task.source else ()
        named = [*trust.uploads(run.config).values(), *(r.source for r in rewards), *sources]
        trust.note(now, filter(None, named))
        if now.id == saved.id and stages.latest(run.path):
            _remark_on_resuming(saved, now, task, run)

    # The stages, in order

    def plan(self, skips_warm_start: bool = False) -> bool:
        """Choose the settings that are still open, and say whether there were any."""
        policy, run, rewards = self.policy, self.run, self.rewards
        planned = ranks.on_first(
            lambda: planning.settle(
                policy, self.task, run, rewards, bool(self.given), skips_warm_start, self.began
            )
        )
        run.config = ranks.on_first(lambda: run.config)
        follow(policy, run)
        return planned

    def evaluate(self, stage: str | None, split: str = "test") -> Evaluation:
        run = self.run

        def work() -> Evaluation:
            name = stage or stages.latest(run.path) or "base"
            if self._skips(name):
                skipped, before, name = _IN_PLACE_OF[name]
                print(f"The run has no {skipped}, so this is the {before}'s score.")
            task, saves = leaks.unseen(self.task, run.path), not self._keeps_scores
            return evaluate_stage(self.policy, task, run, name, split, self.rewards, saves)

        result = ranks.on_first(work)
        self._push()
        return result

    def warm_start(self) -> None:
        from kit.train.warm_start import warm_start

        if stages.reached(self.run.path, "grpo"):
            done = stages.reached(self.run.path, "sft")
            self._keep_result(
                "The warm start is already done" if done else "GRPO ran with no warm start"
            )
            return
        self.get_ready()
        ranks.on_first(lambda: record.want(self.run.path, "warm start"))
        warm_start(self.policy, Rubric(self.task, self.rewards), self.run, self._on_save)
        self._push()

    def grpo(self) -> None:
        from kit.train.grpo import grpo

        assert self.teachers
        if reason := why_finished(self.run):
            self._keep_result(reason)
            return
        if self._skips("grpo"):
            say(f"The run has no GRPO steps. Give {setting_here('steps')} to train on rewards too.")
            self.warm_start()  # the policy gets its weights
            return
        self.get_ready()
        rewards = as_rewards(self.given)
        grpo(self.policy, self.task, self.run, rewards, self._on_save, self._watcher, self.teachers)
        self._push()

    def catch_up(self) -> None:
        """Do what the run wants before GRPO, and a stop or a restart has left undone."""
        run = self.run
        for step in ranks.on_first(lambda: stages.to_do(run.path, run.record.wanted)):
            if step == "warm start":
                self.warm_start()
            elif run.config.eval_episodes and step not in run.evaluations().get("policies", ()):
                self.evaluate(step)

    def get_ready(self) -> None:
        """Check the prompts, and secure the work that training is about to build on."""

        def work() -> None:
            check_prompts(self.policy, self.task, self.run.config)
            stages.protect_result(self.run.path)
            if self.run.record.task.fingerprint == self.task.fingerprint:
                leaks.note_training(self.task, self.run.path)

        if not self._is_ready:
            ranks.on_first(work)
        self._is_ready = True

    def _skips(self, stage: str) -> bool:
        """Whether the run gets past a stage with the weights of the one before."""
        path = self.run.path
        if stage == "sft":
            return stages.skipped_warm_start(path)
        return stage == "grpo" and not self.run.config.steps and stages.latest(path) == "sft"

    def _keep_result(self, reason: str) -> None:
        from kit.model import adapter

        say(f"{reason}. The policy keeps GRPO's weights.")
        adapter.assign(self.policy.model, adapter.read(stages.weights_of(self.run.path, "grpo")))

    def _on_save(self) -> None:
        """After a checkpoint, see how the latest replies are scored, and mirror the run."""
        saved = self.run.record
        rewards = self.given if saved.rewards else ()
        has_room = rewards and len(saved.behaviour.probes) < behaviour.MOST_PROBES
        latest = self.run.samples()[-_NEW_PROBES:] if has_room else []
        probes = [Probe(index=0, replies=[sample["reply"]]) for sample in latest]
        seen = behaviour.extend(self.task, rewards, saved.behaviour, probes)
        if seen != saved.behaviour:
            record.write(self.run.path, saved.model_copy(update={"behaviour": seen}))
        self._push()

    def _watcher(self) -> Any:
        """Return the live view of the run in a notebook, and None anywhere else."""
        if not in_notebook():
            return None
        from kit.notebook.dashboard import Dashboard

        return Dashboard(self.run)


def _remark_on_resuming(
    saved: record.RunRecord, now: record.RunRecord, task: Task, run: Run
) -> None:
    was, precision = saved.environment.precision, now.environment.precision
    if was not in ("", precision):
        print(f"The run was last used in {was}, and the model is now loaded in {precision}.")
    other_data = saved.task.fingerprint != task.fingerprint and task.size("test") is not None
    if other_data and not (run.path / leaks.FILE).exists():
        print("Warning: the held-out questions may include some that this run has trained on.")


def say(text: str) -> None:
    if ranks.index() == 0:
        print(text)
