"""The stages of a run, in order: plan, evaluate, warm start, GRPO, and evaluate again.

Each opens a `Session` on the run. kit/train is imported late, because it loads TRL and Unsloth must
be imported before that.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from kit.config import Config
from kit.display import stopping_quietly
from kit.evaluation.few_shot import few_shot
from kit.evaluation.measure import plan_of
from kit.evaluation.named import recorded_rewards
from kit.evaluation.record import evaluate_policy
from kit.evaluation.results import Evaluation
from kit.lifecycle.session import Purpose, Session, say
from kit.restore import load_as_before
from kit.rewards.scoring import as_rewards
from kit.runs import stages
from kit.runs.folder import Run, existing, why_finished
from kit.tasks import leaks
from kit.tasks.as_saved import as_saved
from kit.tasks.load import default_model
from kit.tasks.mixture import parts_of
from kit.teacher import Teacher
from kit.types import KitError, Policy, Reward, Task

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy

Rewards = Iterable[Reward | Callable[..., Any]]
TeacherList = Iterable[Teacher | str | os.PathLike[str]]


def plan(policy: LoraPolicy, task: Task, run: Run, *, rewards: Rewards | None = None) -> None:
    """Choose the settings that the run wasn't given, and print them with a time estimate.

    Whichever stage comes first does this by itself, so call it only to see the plan beforehand.
    """
    with _session("plan", policy, task, run, rewards) as session:
        if not session.plan():
            say(str(run.record.plan or f"The run follows the {run.config.schedule} schedule."))


def evaluate(
    policy: Policy,
    task: Task,
    run: Run | None = None,
    stage: str | None = None,
    *,
    split: str = "test",
    rewards: Rewards | None = None,
    shots: int = 0,
    like: Run | str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Play whole episodes on held-out problems.

    With a run, evaluate its `stage` ("base", "sft" or "grpo"; by default the latest reached) and
    the task's baselines, and save the results. Without one, evaluate the policy as it is, with
    `shots` worked examples before each problem, and perhaps `like` a run: on that run's problems.
    The score is the total of `rewards`, by default those that the run was last given. It is the
    task's own score if there are none, or if the task's own rewards outweigh the others.
    """
    if run is None:
        if stage:
            raise KitError(f"To evaluate the {stage} stage, pass its run too.")
        config = Config()
        if like is not None:
            like = existing(like)
            config, task = like.config, leaks.unseen(as_saved(task, like.record.task), like.path)
            rewards = rewards or recorded_rewards(like, task)
        with stopping_quietly():
            shown = few_shot(policy, task, shots) if shots else policy
            given = _checked(task, rewards) if rewards else []
            result = evaluate_policy(shown, task, plan_of(task, config, split), given)
        aid = (
            f"Each prompt had {shots} worked example{'s' * (shots > 1)} from the training problems."
        )
        return replace(result, aids=[aid] * bool(shots))
    if shots or like is not None:
        raise KitError("`shots` and `like` are for a baseline, so leave out the run and its stage.")
    purpose: Purpose = "baseline" if stage in ("base", "sft") else "result"
    with _session(purpose, cast("LoraPolicy", policy), task, run, rewards) as session:
        session.plan()
        return session.evaluate(stage, split)


def warm_start(policy: LoraPolicy, task: Task, run: Run, *, rewards: Rewards | None = None) -> None:
    """Teach the base model the task's demonstrations with SFT, if the run's plan calls for that.

    Give the `rewards` that GRPO will have, so that nothing is taught which they don't pay for.
    """
    with _session("warm start", policy, task, run, rewards) as session:
        session.plan()
        session.warm_start()


def grpo(
    policy: LoraPolicy,
    task: Task,
    run: Run,
    *,
    rewards: Rewards | None = None,
    teachers: TeacherList = (),
) -> None:
    """Train with GRPO from the run's warm start, or carry on from its last checkpoint."""
    with _session("grpo", policy, task, run, rewards, teachers) as session:
        session.plan(skips_warm_start="warm start" not in run.record.wanted)
        session.catch_up()
        session.grpo()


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
    began, rewards = time.monotonic(), _checked(task, rewards)
    if not (model or run.record.model.name or loading.get("adapter")):
        model = default_model(task)
    policy = load_as_before(run, model, **loading)
    say(f"Training {policy} on {policy.loaded.hardware.name}.")

    def report(stage: str) -> None:
        if run.config.eval_episodes and (stage == "base" or stages.reached(run.path, stage)):
            say(f"{stage}: {session.evaluate(stage)}")

    with _session("grpo", policy, task, run, rewards, teachers) as session:
        session.began = began
        planned = session.plan()
        if not why_finished(run):
            if not planned and run.record.plan:
                say(str(run.record.plan))
            session.get_ready()  # names a prompt that is too long before any work is done
        report("base")
        session.warm_start()
        report("sft")
        if run.config.steps:
            session.grpo()
            report("grpo")
    return policy


@contextmanager
def _session(
    purpose: Purpose,
    policy: LoraPolicy,
    task: Task,
    run: Run,
    rewards: Rewards | None,
    teachers: TeacherList = (),
) -> Iterator[Session]:
    """Check a stage's arguments, and open a session with them."""
    if not isinstance(run, Run) or not isinstance(task, Task):
        raise KitError("Pass the policy, then a task from kit.load_task, then a kit.Run.")
    session = Session(policy, task, run)
    if rewards or purpose == "grpo":
        session.given = _checked(task, rewards)
    if purpose == "grpo":
        from kit.train.teachers import Teachers

        session.teachers = Teachers(teachers, policy, task, run.record.teachers)
    with stopping_quietly(), session.opened(purpose):
        yield session


def _checked(task: Task, rewards: Rewards | None) -> list[Reward]:
    chosen = as_rewards(task.rewards if rewards is None else rewards)
    for reward in chosen:
        if reward.task and reward.task not in parts_of(task):
            raise KitError(
                f"Reward `{reward.name}` scores only the task `{reward.task}`, which isn't a part "
                f"of `{task.name}`. Name a part of a mixture, or leave `task` out."
            )
    return chosen
