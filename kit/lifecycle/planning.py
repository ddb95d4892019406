"""When a run is planned, and how its plan is shown and saved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from kit.config import FREE_TO_CHANGE, Config
from kit.evaluation.named import recorded_rewards
from kit.lifecycle.lengths import check_prompts
from kit.restore import at_stage
from kit.rewards.scoring import as_rewards
from kit.runs import record, stages
from kit.runs.folder import Run
from kit.runs.record import Plan
from kit.types import Reward, Task, fingerprint_of

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy
    from kit.train.planning.planner import Planner


def settle(
    policy: LoraPolicy,
    task: Task,
    run: Run,
    rewards: Sequence[Reward],
    skips_warm_start: bool,
    began: float,
) -> bool:
    """Plan a run that has no plan, or whose plan rests on something else. Say whether it did.

    The settings of work that has begun never change, so a resumed run is the same run.
    """
    saved, config = run.record, run.config
    if (config.schedule != "auto" and not config.minutes) or stages.steps_taken(run.path):
        return False
    from kit.train.planning.planner import EVALUATION, PLANNED, WARM_START, Planner

    # A setting is the planner's for as long as the user has never given it.
    old, defaults = saved.plan, asdict(Config())
    own = (old.settings if old else defaults) if config.schedule == "auto" else {}
    chosen = [n for n in PLANNED if n not in run.given and own.get(n) == getattr(config, n)]
    given = {n: v for n, v in asdict(config).items() if n not in chosen and n not in FREE_TO_CHANGE}
    sizes = (config.minutes, "steps" in chosen or config.steps)
    basis = fingerprint_of(saved.id, task.fingerprint, task.system, given, sizes)
    warm_start_begun = stages.warm_start_begun(run.path)
    forgone = skips_warm_start and not warm_start_begun
    relies_on_it = forgone and "demonstrations" in chosen and config.demonstrations != "none"
    if old and old.basis == basis and _names(rewards) in ([], old.rewards) and not relies_on_it:
        return False

    fixed = (*WARM_START * warm_start_begun, *EVALUATION * bool(run.evaluations()))
    open = [name for name in chosen if name not in fixed]
    config = replace(config, **{name: defaults[name] for name in open})
    check_prompts(policy, task, config)
    rewards = rewards or recorded_rewards(run, task) or task.rewards
    rewards = as_rewards(rewards) if rewards else []
    planner = Planner(policy, task, rewards, config, open, began)
    warm = stages.reached(run.path, "sft")
    with at_stage(policy, run, "sft" if warm else "base"):
        planner.plan(warm_start=not (forgone or warm), warmed=warm)
    plan = Plan(
        text=_text(planner, [n for n in PLANNED if n not in chosen] if own else []),
        settings={name: getattr(planner.config, name) for name in chosen},
        basis=basis,
        rewards=_names(rewards),
        seconds=planner.seconds,
    )
    record.write(run.path, saved.model_copy(update={"config": planner.config, "plan": plan}))
    run.read_settings()
    print(plan)
    return True


def _names(rewards: Sequence[Reward]) -> list[str]:
    return [f"{reward.weight:g} {reward.name}" for reward in rewards]


def _text(planner: Planner, given: Sequence[str]) -> str:
    lines, seconds, config = dict(planner.lines), planner.seconds, planner.config
    warnings, total = list(planner.warnings), sum(seconds.values())
    if given:
        lines["Set by you"] = ", ".join(f"{name}={getattr(config, name)!r}" for name in given) + "."
    if planner.timed:
        parts = ", ".join(f"{name} {_duration(part)}" for name, part in seconds.items())
        sooner = ", or less if GRPO stops early" * bool(config.patience)
        lines["Time"] = f"about {_duration(total)}{sooner} ({parts})."
    if total > 1.1 * 60 * config.minutes > 0:
        warnings.append(f"That is over minutes={config.minutes:g}, so training will be cut short.")
    return "\n".join(
        [
            f"The plan for {planner.task.name}:",
            *(f"  {topic}: {text}" for topic, text in lines.items()),
            *(f"Warning: {warning}" for warning in warnings),
        ]
    )


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.1f} minutes" if seconds >= 60 else f"{seconds:.0f} seconds"
