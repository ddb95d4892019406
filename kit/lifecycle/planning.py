"""When a run is planned, and how its plan is saved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from kit.config import FREE_TO_CHANGE, Config
from kit.lifecycle.lengths import check_prompts
from kit.restore import at_stage
from kit.rewards.scoring import as_rewards
from kit.runs import record, stages
from kit.runs.folder import Run
from kit.runs.record import Plan
from kit.runs.stopping import has_stalled, reason_to_stop, seconds_trained
from kit.seeds import fingerprint_of
from kit.types import Reward, Task

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy


def has_more_to_teach(run: Run, task: Task) -> bool:
    """Say whether a finished warm start should go on, as it has more steps, time or rows now."""
    if not stages.reached(run.path, "sft"):
        return False
    may_grow = _planner_may_extend(run, task)
    has_more_rows = 0 < run.record.task.rows < (task.size("train") or 0)
    return _has_more_steps(run) or _has_more_time(run, may_grow) or (may_grow and has_more_rows)


def _has_more_steps(run: Run) -> bool:
    """Either the user asks for more, or some were left and nothing stands in their way now."""
    if run.given.get("warm_start_steps", 0) > run.record.config.warm_start_steps:
        return True
    return (
        stages.warm_start_steps(run.path) < run.config.warm_start_steps
        and not stages.steps_taken(run.path)
        and not reason_to_stop(run.config, run.record.plan, run.metrics())
    )


def _has_more_time(run: Run, may_grow: bool) -> bool:
    """The budget has risen, and the old one ended a warm start that was still gaining."""
    old, plan = run.record.config, run.record.plan
    if not (plan and plan.is_outgrown_by(run.config.minutes)) or has_stalled(old, run.metrics()):
        return False
    return stages.warm_start_steps(run.path) < old.warm_start_steps or (may_grow and plan.is_short)


def _planner_may_extend(run: Run, task: Task) -> bool:
    """GRPO's work is given up only on labels, or if the warm start had first call on a budget."""
    if not ((plan := run.record.plan) and _chosen(run, ["warm_start_steps"])):
        return False
    came_first = bool(run.record.config.warm_start_validate_every and plan.minutes)
    return came_first or task.demonstrates == "labels" or not stages.steps_taken(run.path)


def _chosen(run: Run, names: Sequence[str]) -> list[str]:
    """A setting is the planner's for as long as the user has never given it."""
    old, config = run.record.plan, run.config
    own = (old.settings if old else asdict(Config())) if config.schedule == "auto" else {}
    return [n for n in names if n not in run.given and own.get(n) == getattr(config, n)]


def settle(
    policy: LoraPolicy,
    task: Task,
    run: Run,
    rewards: Sequence[Reward],
    are_given: bool,
    skips_warm_start: bool,
    began: float,
) -> bool:
    """Plan a run that has no plan, or whose plan rests on something else. Say whether it did.

    Work that has begun keeps its settings, so a resumed run is the same run. It can only grow.
    """
    saved, config, old = run.record, run.config, run.record.plan
    steps, more_time = stages.steps_taken(run.path), old and old.is_outgrown_by(config.minutes)
    if (config.schedule != "auto" and not (config.minutes or more_time)) or (
        steps and not more_time
    ):
        return False
    from kit.train.planning import wording
    from kit.train.planning.planner import EVALUATION, PLANNED, WARM_START, Done, Planner

    chosen = _chosen(run, PLANNED)
    given = {n: v for n, v in asdict(config).items() if n not in chosen and n not in FREE_TO_CHANGE}
    sizes = [config.minutes, "steps" in chosen or config.steps]
    sizes += [config.eval_best_of] * (config.eval_best_of > 1)
    basis = fingerprint_of(saved.id, task.fingerprint, task.system, given, sizes)
    begun, warm = stages.warm_start_begun(run.path), stages.reached(run.path, "sft")
    forgone = skips_warm_start and not begun
    relies_on_it = forgone and "demonstrations" in chosen and config.demonstrations != "none"
    other_rewards = old and are_given and _names(rewards) != old.rewards
    if old and old.basis == basis and not (relies_on_it or other_rewards):
        return False

    done = Done(stages.warm_start_steps(run.path), steps, seconds_trained(run.metrics()))
    fixed = {*WARM_START * begun, *EVALUATION * bool(run.evaluations())}
    if not warm and (more_time or done.warm_start == saved.inherited_steps):
        fixed -= {"warm_start_steps", "warm_start_validate_every"}
    open = [name for name in chosen if (name == "steps" if steps else name not in fixed)]
    config = replace(config, **{name: getattr(Config(), name) for name in open})
    check_prompts(policy, task, config)
    rewards = as_rewards(rewards or task.rewards) if rewards or task.rewards else []
    planner = Planner(policy, task, rewards, config, open, began, done)
    with at_stage(policy, run, stages.latest(run.path) or "base"):
        planner.plan(warm_start=not (forgone or warm or steps), warmed=warm)
    by_user = [name for name in PLANNED if name not in chosen and config.schedule == "auto"]
    plan = Plan(
        text=wording.text(planner, by_user),
        settings={name: getattr(planner.config, name) for name in chosen},
        basis=basis,
        rewards=_names(rewards),
        seconds=planner.seconds,
        minutes=config.minutes,
        is_short=old.is_short if old and warm else planner.is_short,
    )
    record.write(run.path, saved.model_copy(update={"config": planner.config, "plan": plan}))
    run.read_settings()
    print(plan)
    return True


def _names(rewards: Sequence[Reward]) -> list[str]:
    return [f"{reward.weight:g} {reward.name}" for reward in rewards]
