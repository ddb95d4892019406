"""The stages that a notebook calls. Each holds the run, checks it, does its work and mirrors it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit import hardware
from kit.config import Config
from kit.evaluation.measure import plan_of
from kit.evaluation.record import record, with_progress
from kit.evaluation.results import Evaluation
from kit.model.load import load_model
from kit.rewards.scoring import as_rewards
from kit.rewards.source import fingerprint
from kit.runs import stages
from kit.runs.folder import Run, locked, register
from kit.tasks.load import identify
from kit.train import ranks
from kit.types import KitError, Policy, Reward, Task, Teacher

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy
    from kit.train.teaching import Faculty

Rewards = Iterable[Reward | Callable[..., Any]]
Teachers = Iterable[Teacher | str | os.PathLike[str]]


def _described(policy: LoraPolicy, task: Task) -> dict[str, Any]:
    loaded, lora = policy.loaded, policy.model.peft_config["default"]
    return {
        "model": {
            "name": loaded.name,
            "lora_rank": lora.r,
            "lora_alpha": lora.lora_alpha,
            "load_in_4bit": loaded.load_in_4bit,
        },
        "task": {
            "name": task.name,
            "source": task.source,
            "fingerprint": task.fingerprint,
            "system": getattr(task, "system", ""),
            "max_new_tokens": task.max_new_tokens,
        },
        "environment": {
            "versions": hardware.versions(),
            "hardware": str(loaded.hardware),
            "backend": loaded.backend,
            "precision": loaded.precision,
            "fallbacks": list(getattr(loaded, "fallbacks", ())),
        },
    }


def _check_order(task: object, run: object) -> None:
    if not isinstance(run, Run) or not isinstance(task, Task):
        raise KitError("Pass the policy, then a task from kit.load_task, then a kit.Run.")


@contextmanager
def _session(
    policy: LoraPolicy, task: Task, run: Run, last: bool = False, **entries: Any
) -> Iterator[Callable[[], None]]:
    """Hold a run for one stage. Yield the function that mirrors what has been saved.

    Only a `last` stage, or one that fails, waits for its upload.
    """
    _check_order(task, run)
    identify(task)
    if run.config.batch_tokens:
        policy.budget.tokens = run.config.batch_tokens
    pushes: list[Callable[[], object]] = []

    def push() -> None:
        for each in pushes:
            each()

    with ExitStack() as stack:

        def begin() -> None:
            stack.enter_context(locked(run))
            if run.config.mirror:
                from kit.hub.mirror.sync import mirror_of

                mirror = mirror_of(run.path, run.config.mirror, run.config.mirror_private)

                @stack.push
                def wait(failure: object, *_: object) -> None:
                    if last or failure:
                        mirror.close()

                mirror.restore()
                pushes.append(mirror.push)
            register(run, **_described(policy, task), **entries)
            stack.callback(push)

        ranks.on_first(begin)
        yield push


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
    `rewards` give the score only for a task that has none of its own.
    """
    fallback = as_rewards(rewards) if rewards else []
    if run is None:
        identify(task)
        if stage:
            raise KitError(f"To evaluate the {stage} stage, pass its run too.")
        return with_progress("the policy", policy, task, plan_of(task, Config(), split), fallback)[
            0
        ]
    model: Any = policy

    def work() -> Evaluation:
        name = stage or stages.latest(run.path) or "base"
        plan = plan_of(task, run.config, split)
        n = 1 if name == "base" else run.config.eval_best_of
        weights = stages.identity(run.path, name)
        for label, baseline in task.baselines().items():
            record(run, label, baseline, task, plan, fallback)
        return record(
            run, name, policy, task, plan, fallback, n, weights, lambda: model.stage(run, name)
        )

    with _session(model, task, run, last=stage not in ("base", "sft")):
        return ranks.on_first(work)


def warm_start(policy: LoraPolicy, task: Task, run: Run) -> None:
    """Teach the base model the task's demonstrations with SFT, unless the run has done so."""
    with _session(policy, task, run) as push:
        from kit.train import warm_start as stage

        stage.warm_start(policy, task, run, push)


def _chosen(rewards: Rewards | None, task: Task) -> list[Reward]:
    chosen = as_rewards(task.rewards if rewards is None else rewards)
    for reward in chosen:
        if reward.task and reward.task not in getattr(task, "parts", ()):
            raise KitError(
                f"Reward `{reward.name}` scores only the task `{reward.task}`, which isn't a part "
                f"of `{task.name}`. Name a part of a mixture, or leave `task` out."
            )
    return chosen


def _faculty(teachers: Teachers, policy: LoraPolicy, task: Task) -> Faculty:
    from kit.train.teaching import Faculty

    if isinstance(teachers, str) or not isinstance(teachers, Iterable):
        raise KitError('Give the teachers as a list, such as teachers=["runs/small"].')
    return Faculty([t if isinstance(t, Teacher) else Teacher(t) for t in teachers], policy, task)


def _entries(rewards: list[Reward], faculty: Faculty) -> dict[str, Any]:
    named = [{"name": r.name, "weight": r.weight, "fingerprint": fingerprint(r)} for r in rewards]
    return {"rewards": named, "teachers": faculty.entries()}


def grpo(
    policy: LoraPolicy,
    task: Task,
    run: Run,
    *,
    rewards: Rewards | None = None,
    teachers: Teachers = (),
) -> None:
    """Train with GRPO from the run's warm start, or carry on from its last checkpoint."""
    _check_order(task, run)
    chosen = _chosen(rewards, task)
    faculty = _faculty(teachers, policy, task)

    def observe() -> Any:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if not hasattr(shell, "kernel"):
            return None
        from kit.notebook.dashboard import Dashboard

        return Dashboard(run)

    warmed, evaluated = stages.reached(run.path, "sft"), run.evaluations().get("policies", {})
    with _session(policy, task, run, last=True, **_entries(chosen, faculty)) as push:
        from kit.train import grpo as stage
        from kit.train import warm_start as first_stage

        if warmed and not stages.reached(run.path, "sft"):  # on_change="restart" set it aside
            first_stage.warm_start(policy, task, run, push)
        for name in ("base", "sft"):
            lost = name in evaluated and name not in run.evaluations().get("policies", {})
            if lost and run.config.eval_episodes:
                evaluate(policy, task, run, name, rewards=chosen)
        stage.grpo(policy, task, run, chosen, push, observe, faculty)


def train(
    task: Task,
    run: Run,
    *,
    rewards: Rewards | None = None,
    teachers: Teachers = (),
    model: str | None = None,
    backend: str | None = None,
    **loading: Any,
) -> LoraPolicy:
    """Run every stage, as the `train` command does. A run keeps the model it began with."""
    chosen = _chosen(rewards, task)
    if model and Path(model, "run.json").is_file():
        raise KitError(
            f"{model} is a run, and a new run starts from a whole model. Pass it as --teacher, or "
            f"make it a model with `python -m kit publish {model} --merged`."
        )
    if saved := run.info.get("model"):
        model = model or saved["name"]
        loading = {key: value for key, value in saved.items() if key != "name"} | loading
    policy = load_model(model, backend=backend, **loading)
    faculty = _faculty(teachers, policy, task)
    if ranks.index() == 0:
        print(f"Training {policy} on {policy.loaded.hardware.name}.")

    def measure(stage: str) -> None:
        if run.config.eval_episodes and (stage == "base" or stages.reached(run.path, stage)):
            result = evaluate(policy, task, run, stage, rewards=chosen)
            if ranks.index() == 0:
                print(f"{stage}: {result}")

    # Holding the run throughout also names changed rewards before any work, not after some.
    with _session(policy, task, run, last=True, **_entries(chosen, faculty)):
        measure("base")
        warm_start(policy, task, run)
        measure("sft")
        if run.config.steps:
            grpo(policy, task, run, rewards=chosen, teachers=faculty.teachers)
            measure("grpo")
    return policy
