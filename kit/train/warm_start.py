"""The SFT warm start, on a task's demonstrations."""

from __future__ import annotations

import json
from collections.abc import Callable

from kit import ranks
from kit.config import Config
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.progress import Bar
from kit.rubric import Rubric
from kit.runs import checkpoints, stages
from kit.runs.folder import Run
from kit.runs.stopping import warm_start_end
from kit.train.callbacks import Checkpointing, Logging, train
from kit.train.demonstrations import demonstrations
from kit.train.hand_over import HandOver
from kit.train.result import save_result
from kit.train.stage_trainers import WarmStartTrainer, training
from kit.train.trajectory import Trajectory, trajectory_of
from kit.train.validation import Validator
from kit.types import KitError, Task


def _save(policy: LoraPolicy, run: Run, steps: int) -> None:
    files = adapter.files(policy.model, policy.loaded.name)
    files[checkpoints.STATE] = json.dumps({"step": steps}).encode()
    checkpoints.write(stages.warm_start_folder(run.path), files)
    for folder in checkpoints.completed(run.path, "sft"):
        checkpoints.remove(folder)


def is_done(run: Run) -> bool:
    damage = checkpoints.damage(stages.warm_start_folder(run.path))
    if damage and checkpoints.completed(run.path):
        raise KitError(
            f"GRPO in {run.path} rests on a warm start that can't be read: {damage}. Restore "
            f"{stages.warm_start_folder(run.path)}, or train in another folder."
        )
    return damage is None


def starting_weights(policy: LoraPolicy, run: Run) -> adapter.Weights:
    """Return what GRPO starts from and is held to: the warm start, or else the base model."""
    if not ranks.on_first(lambda: is_done(run)):
        adapter.assign(policy.model, adapter.fresh(policy.model, run.config.seed))
        ranks.on_first(lambda: _save(policy, run, 0))
    return adapter.read(stages.warm_start_folder(run.path))


def _examples(policy: LoraPolicy, task: Task, config: Config) -> list[Trajectory]:
    """Return the examples of the whole warm start, rounded up so that all processes get alike."""
    count = config.warm_start_steps * -(-config.warm_start_batch // ranks.count()) * ranks.count()
    found = demonstrations(policy, task, config, count)
    shown = Bar(found, desc="Writing demonstrations", total=count, delay=2, disable=ranks.index())
    examples = [trajectory_of(episode) for group in shown for episode in group]
    if count and not examples and config.demonstrations != "none":
        print(f"No warm start: `{task.name}` has no {config.demonstrations} demonstrations.")
    if examples and config.demonstrations == "format" and task.max_turns == 1:
        print(
            'Warning: demonstrations="format" teaches replies that may be wrong. For true ones, '
            'leave it and the schedule out, or give demonstrations="expert".'
        )
    return examples


def warm_start(policy: LoraPolicy, rubric: Rubric, run: Run, on_save: Callable[[], object]) -> None:
    if ranks.on_first(lambda: is_done(run) and stages.reached(run.path, "sft")):
        print("The warm start is already done.")
        adapter.assign(policy.model, starting_weights(policy, run))
    else:
        _train(policy, rubric, run, on_save)
    ranks.on_first(lambda: _publishable(policy, rubric.task, run))


def _publishable(policy: LoraPolicy, task: Task, run: Run) -> None:
    """Make the warm start the run's result, until GRPO has one."""
    if stages.reached(run.path, "sft") and not stages.result_is_current(run.path):
        save_result(policy, task, run, 0, 0, "sft")


def _train(policy: LoraPolicy, rubric: Rubric, run: Run, on_save: Callable[[], object]) -> None:
    config = run.config
    adapter.assign(policy.model, adapter.fresh(policy.model, config.seed))
    examples = _examples(policy, rubric.task, config)
    if examples:  # an earlier call that had none has left the base model's weights here
        ranks.on_first(lambda: checkpoints.remove(stages.warm_start_folder(run.path)))
    checkpointing = Checkpointing(policy, run, "sft", on_save)
    progress = checkpointing.progress

    if examples and progress.step < warm_start_end(config, run.record.plan, run.metrics()):
        start = progress.step * len(examples) // config.warm_start_steps
        with training(policy):
            trainer = WarmStartTrainer(policy, config, examples, start)
            trainer.first_step, logging = run.record.inherited_steps, Logging(run, "sft")
            validator = Validator(policy, rubric, run)
            trainer.add_callback(HandOver(validator, logging, trainer.first_step))
            train(trainer, logging, checkpointing)
    ranks.on_first(lambda: _save(policy, run, progress.step))
