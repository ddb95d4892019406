"""A run's model: loading it as it was loaded before, and putting a stage's weights in it."""

from __future__ import annotations

import functools
import os
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.hardware import default_backend, detect
from kit.model import load
from kit.model.cache import resolved
from kit.runs import changes, checkpoints, stages
from kit.runs.files import read_json
from kit.runs.folder import Run
from kit.types import KitError

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy

_OF_ONE_MODEL = ("max_length", "thinking", "chat_template", "adapter", "image_size")


def _is_run(name: str | os.PathLike[str] | None) -> bool:
    return bool(name and Path(name, "run.json").is_file())


@functools.wraps(load.load_model, assigned=("__doc__",))
def load_model(name: Any = None, **options: Any) -> LoraPolicy:
    if not _is_run(name):
        return load.load_model(name, **options)
    if options.get("adapter"):
        raise KitError(f"{name} is a run, which has its adapter already. Leave out `adapter`.")
    fixed = (
        "load_in_4bit",
        "lora_rank",
        "lora_alpha",
        "lora_layers",
    )  # the run's weights need its own
    policy = load_as_before(
        run := Run(name), **{k: v for k, v in options.items() if k not in fixed}
    )
    from kit.model import adapter

    if stage := stages.latest(run.path):
        adapter.assign(policy.model, adapter.read(stages.weights_of(run.path, stage)))
    follow(policy, run)
    return policy


def load_as_before(run: Run, name: str | None = None, **loading: Any) -> LoraPolicy:
    """Load a run's base model as it was loaded before, apart from what is given here."""
    saved, before = run.record.model, run.record.environment
    if _is_run(name):
        raise KitError(
            f"{name} is a run, and a new run starts from a whole model. Pass it as --teacher, or "
            f"make it a model with `python -m kit publish {name} --merged`."
        )
    if name and resolved(name) == saved.adapter:
        name = None
    if not name and changes.is_lost(saved):
        raise KitError(
            f"The run's model was in {saved.name}, which is gone. Give its new place with --model."
        )
    kept = saved.options() if saved.name else {}
    if name and resolved(name) != saved.name and not changes.is_lost(saved):
        kept = {key: value for key, value in kept.items() if key not in _OF_ONE_MODEL}
    elif stage := stages.latest(run.path):  # its weights need their own layers
        lora = read_json(stages.weights_of(run.path, stage) / "adapter_config.json") or {}
        kept["lora_layers"] = lora.get("target_modules")
    start = stages.base_folder(run.path)  # a copy of the user's adapter, which may have changed
    if has_copy := "adapter" in kept and checkpoints.damage(start) is None:
        kept["adapter"] = start
    if before.backend and default_backend() == "unsloth":  # or else there is no choice
        kept["backend"] = before.backend
    # Half precision gives way on a machine that lacks it, as when a job's run comes to a T4.
    if before.precision in detect().precisions:
        kept["precision"] = before.precision
    given = {key: value for key, value in loading.items() if value is not None}
    policy = load.load_model(name or saved.name or None, **kept | given)
    if has_copy and "adapter" not in given:
        policy.loaded = replace(policy.loaded, adapter=saved.adapter)
    return policy


def follow(policy: LoraPolicy, run: Run) -> None:
    """Have calls of the policy default to the run's system prompt, examples and reply limit."""
    from kit.model.policy import Defaults

    config, task = (saved := run.record).config, saved.task
    limit = config.max_new_tokens or task.max_new_tokens or Defaults.max_new_tokens
    policy.defaults = Defaults(task.system or "", task.example_turns, limit, task.tools)


def at_stage(policy: LoraPolicy, run: Run, stage: str) -> AbstractContextManager[None]:
    """Give the policy the run's `base`, `sft` or `grpo` weights for a while."""
    from kit.model import adapter

    folder = None if stage == "base" else stages.weights_of(run.path, stage)
    weights = adapter.read(folder) if folder else adapter.fresh(policy.model, 0)
    return adapter.swapped(policy.model, weights)
