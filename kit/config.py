"""One flat, frozen config for the notebook, the command line and Jobs."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from kit.types import KitError, Sampling, Task


@dataclass(frozen=True)
class Config:
    """Every setting of a run. The defaults are the `smoke` schedule; docs/settings.md has more."""

    schedule: Literal["smoke", "full"] = "smoke"
    seed: int = 0

    warm_start_steps: int = 36
    warm_start_batch: int = 3
    warm_start_learning_rate: float = 5e-4
    demonstrations: Literal["format", "expert"] = "format"

    steps: int = 120
    groups: int = 6
    group_size: int = 32
    learning_rate: float = 2e-4
    lr_schedule: Literal["constant", "linear"] = "constant"
    warmup_steps: int = 10
    beta: float = 0.0
    loss_type: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "batch"
    mask_truncated: bool = False

    max_new_tokens: int = 0  # 0: the task's own limit
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0

    levels: int = 1  # how many of the task's levels to use; 0: all
    states: int = 0  # the size of the training pool; 0: no limit
    curriculum: Literal["adaptive", "uniform"] = "uniform"
    redraws: int = 0

    eval_episodes: int = 64
    eval_seeds: int = 1
    eval_best_of: int = 1
    eval_temperature: float = 0.0
    validate_every: int = 40
    validation_episodes: int = 16

    batch_tokens: int = 0  # 0: chosen from the hardware
    gradient_checkpointing: bool = False
    save_every: int = 20
    save_minutes: float = 5.0
    keep_checkpoints: int = 2
    guards: bool = True
    mirror: str = ""
    mirror_private: bool = True
    report_to: str = "none"

    def __post_init__(self) -> None:
        for name, kind in _KINDS.items():
            _check(name, getattr(self, name), kind)

    def sampling(self, task: Task) -> Sampling:
        limit = self.max_new_tokens or task.max_new_tokens
        return Sampling(limit, self.temperature, self.top_p, self.top_k)

    def levels_of(self, task: Task) -> int:
        return min(self.levels or task.levels, task.levels)


_KINDS = get_type_hints(Config)
_AT_LEAST = {
    "group_size": 2,
    "groups": 1,
    "warm_start_batch": 1,
    "eval_seeds": 1,
    "eval_best_of": 1,
    "keep_checkpoints": 2,
    "temperature": 0.01,
    "top_p": 0.01,
}

SCHEDULES: Mapping[str, Mapping[str, Any]] = {
    "smoke": {},
    "full": {
        "warm_start_steps": 900,
        "warm_start_batch": 2,
        "warm_start_learning_rate": 4e-4,
        "demonstrations": "expert",
        "steps": 200,
        "groups": 4,
        "group_size": 16,
        "learning_rate": 1e-4,
        "lr_schedule": "linear",
        "levels": 0,
        "curriculum": "adaptive",
        "eval_episodes": 32,
        "eval_seeds": 3,
        "validate_every": 100,
    },
}

# These say how a run is kept, watched or measured, so changing one doesn't change what it learns.
FREE_TO_CHANGE = frozenset(
    {
        "steps",
        "eval_episodes",
        "eval_seeds",
        "eval_best_of",
        "eval_temperature",
        "validate_every",
        "batch_tokens",
        "gradient_checkpointing",
        "save_every",
        "save_minutes",
        "keep_checkpoints",
        "guards",
        "mirror",
        "mirror_private",
        "report_to",
    }
)


def configure(**settings: Any) -> Config:
    """Return a schedule's config with `settings` laid over it."""
    known = [field.name for field in fields(Config)]
    for name in settings:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            fix = f"Did you mean `{close[0]}`?" if close else f"The settings: {', '.join(known)}."
            raise KitError(f"There is no setting `{name}`. {fix}")
    return Config(**{**SCHEDULES.get(settings.get("schedule", "smoke"), {}), **settings})


def _check(name: str, value: Any, kind: Any) -> None:
    if get_origin(kind) is Literal:
        fits, wanted = value in get_args(kind), f"one of {', '.join(get_args(kind))}"
    elif kind in (int, float):
        least, most = _AT_LEAST.get(name, 0), 1 if name == "top_p" else math.inf
        fits = isinstance(value, int | kind) and math.isfinite(value) and least <= value <= most
        wanted = f"a {'whole ' * (kind is int)}number of at least {least}"
        wanted += f" and at most {most}" * (most < math.inf)
    else:
        fits, wanted = isinstance(value, kind), "True or False" if kind is bool else "text"
    if not fits:
        raise KitError(f"The setting `{name}` is {value!r}, but it must be {wanted}.")
