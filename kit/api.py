"""The stages of a run, in order: plan, evaluate, warm start, GRPO, and evaluate again.

Each holds the run (kit/lifecycle) and hands the work to kit/evaluation or kit/train. kit/train is
imported late, because it loads TRL and Unsloth must be imported before that.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, cast

from kit.config import Config
from kit.display import in_notebook
from kit.evaluation.measure import plan_of
from kit.evaluation.named import naming
from kit.evaluation.record import evaluate_policy, evaluate_stage
from kit.evaluation.results import Evaluation
from kit.lifecycle.hold import check_order, hold, stopping_quietly
from kit.restore import load_as_before
from kit.rewards.scoring import as_rewards
from kit.runs import stages
from kit.runs.folder import Run, why_finished
from kit.tasks import leaks
from kit.tasks.mixture import parts_of
from kit.train import ranks
from kit.types import KitError, Policy, Reward, Task, Teacher

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy
    from kit.train.teachers import Teachers

Rewards = Iterable[Reward | Callable[..., Any]]
TeacherList = Iterable[Teacher | str | os.PathLike[str]]


def plan(policy: LoraPolicy, task: Task, run: Run, *, rewards: Rewards | None = None) -> None:
    """Choose the settings that the run wasn't given, and print them with a time estimate.

    Whichever stage comes first does this by itself, so call it only to see the plan beforehand.
    """
    given = _rewards_for(task, rewards) if rewards else []
    with hold(policy, task, run) as held, _naming(run, held.task, given):
        if not held.plan(given):
            _say(str(run.record.plan or f"The run follows the {run.config.schedule} schedule."))


def evaluate(
    policy: Policy,
    task: Task,
    run: Run | None = None,
    stage: str | None = None,
    *,
    split: str = "test",
    rewards: Rewards | None = None,
) -> Evaluation:
    """Play whole episodes on held-out problems.

    With a run, evaluate its `stage` ("base", "sft" or "grpo"; by default the latest reached) and
    the task's baselines, and save the results. Without one, evaluate the policy as it is.
    The score is the total of `rewards`, by default those that the run was last given. It is the
    task's own score if there are none, or if the task's own rewards outweigh the others.
    """
    given = _rewards_for(task, rewards) if rewards else []
    if run is None:
        if stage:
            raise KitError(f"To evaluate the {stage} stage, pass its run too.")
        with stopping_quietly():
            return evaluate_policy(policy, task, plan_of(task, Config(), split), given)

    model = cast("LoraPolicy", policy)
    with (
        hold(model, task, run, last=stage not in ("base", "sft")) as held,
        _naming(run, held.task, given),
    ):
        held.plan(given)
        name = stage or stages.latest(run.path) or "base"
        return ranks.on_first(
            lambda: evaluate_stage(
                model, leaks.unseen(held.task, run.path), run, name, split, given
            )
        )


def warm_start(policy: LoraPolicy, task: Task, run: Run, *, rewards: Rewards | None = None) -> None:
    """Teach the base model the task's demonstrations with SFT, if the run's plan calls for that.

    Give the `rewards` that GRPO will have, so that nothing is taught which they don't pay for.
    """
    from kit.train import warm_start as training

    given = _rewards_for(task, rewards) if rewards else []
    with hold(policy, task, run, trains=True) as held, _naming(run, held.task, given):
        if stages.reached(run.path, "grpo"):
            done = stages.reached(run.path, "sft")
            reason = "The warm start is already done" if done else "GRPO ran with no warm start"
            _keep_result(policy, run, reason)
            return
        held.plan(given)
        held.before_training()
        training.warm_start(policy, held.task, run, held.on_save)


def grpo(
    policy: LoraPolicy,
    task: Task,
    run: Run,
    *,
    rewards: Rewards | None = None,
    teachers: TeacherList = (),
) -> None:
    """Train with GRPO from the run's warm start, or carry on from its last checkpoint."""
    from kit.train import grpo as training

    check_order(task, run)
    rewards, teaching = _rewards_for(task, rewards), _teachers_for(policy, task, run, teachers)
    was_warm, evaluated = stages.reached(run.path, "sft"), _evaluated(run)

    with (
        hold(
            policy, task, run, trains=True, last=True, rewards=rewards, teachers=teaching.entries()
        ) as held,
        naming(run, held.task, rewards),
    ):
        if reason := why_finished(run):
            _keep_result(policy, run, reason)
            return
        held.plan(rewards, skips_warm_start=not was_warm)
        held.before_training()

        # on_change="restart" may just have set the earlier stages aside, so they are done again.
        if was_warm and not stages.reached(run.path, "sft"):
            warm_start(policy, task, run)
        for stage in sorted(evaluated - _evaluated(run)) if run.config.eval_episodes else ():
            evaluate(policy, task, run, stage, rewards=rewards)

        training.grpo(
            policy, held.task, run, rewards, held.on_save, lambda: _dashboard(run), teaching
        )


def train(
    task: Task,
    run: Run,
    *,
    rewards: Rewards | None = None,
    teachers: TeacherList = (),
    model: str | None = None,
    **loading: Any,
) -> LoraPolicy:
    """Load the model and run every stage, as the `train` command does."""
    began, rewards = time.monotonic(), _rewards_for(task, rewards)
    policy = load_as_before(run, model, **loading)
    teaching = _teachers_for(policy, task, run, teachers)
    _say(f"Training {policy} on {policy.loaded.hardware.name}.")

    def report(stage: str) -> None:
        if run.config.eval_episodes and (stage == "base" or stages.reached(run.path, stage)):
            _say(f"{stage}: {evaluate(policy, task, run, stage, rewards=rewards)}")

    # Holding the run throughout names a changed reward or a long prompt before any work is done.
    with hold(
        policy, task, run, trains=True, last=True, rewards=rewards, teachers=teaching.entries()
    ) as held:
        if not why_finished(run):
            if not held.plan(rewards, began=began) and run.record.plan:
                _say(str(run.record.plan))
            held.before_training()
        report("base")
        warm_start(policy, task, run)
        report("sft")
        if run.config.steps:
            grpo(policy, task, run, rewards=rewards, teachers=teaching.teachers)
            report("grpo")
    return policy


def _rewards_for(task: Task, rewards: Rewards | None) -> list[Reward]:
    chosen = as_rewards(task.rewards if rewards is None else rewards)
    for reward in chosen:
        if reward.task and reward.task not in parts_of(task):
            raise KitError(
                f"Reward `{reward.name}` scores only the task `{reward.task}`, which isn't a part "
                f"of `{task.name}`. Name a part of a mixture, or leave `task` out."
            )
    return chosen


def _naming(run: Run, task: Task, given: list[Reward]) -> AbstractContextManager[None]:
    return naming(run, task, given) if given else nullcontext()


def _teachers_for(policy: LoraPolicy, task: Task, run: Run, teachers: TeacherList) -> Teachers:
    from kit.train.teachers import Teachers

    if isinstance(teachers, str) or not isinstance(teachers, Iterable):
        raise KitError('Give the teachers as a list, such as teachers=["runs/small"].')
    # A bare source takes the values that did best (docs/results.md), unless the run has its own.
    had = [(old.weight, old.floor) for old in run.record.teachers]
    chosen = [
        given if isinstance(given, Teacher) else Teacher(given, weight=weight, floor=floor)
        for given, (weight, floor) in zip(teachers, chain(had, repeat((2, 0))), strict=False)
    ]
    return Teachers(chosen, policy, task)


def _evaluated(run: Run) -> set[str]:
    """Return the stages before GRPO that have been evaluated."""
    return {"base", "sft"} & set(run.evaluations().get("policies", ()))


def _keep_result(policy: LoraPolicy, run: Run, reason: str) -> None:
    from kit.model import adapter

    _say(f"{reason}. The policy keeps GRPO's weights.")
    adapter.assign(policy.model, adapter.read(stages.weights_of(run.path, "grpo")))


def _dashboard(run: Run) -> Any:
    """Return the live view of a run in a notebook, and None anywhere else."""
    if not in_notebook():
        return None
    from kit.notebook.dashboard import Dashboard

    return Dashboard(run)


def _say(text: str) -> None:
    if ranks.index() == 0:
        print(text)
