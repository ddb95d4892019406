"""TRL's own GRPO trainer, or Unsloth's rewrite of it, with the kit's settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import trl
from datasets import Dataset

from kit.config import Config
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.train import arguments


def rows_that_fit(rows: int, length: int, tokens: float) -> int:
    """Return the largest micro-batch that divides a step's rows evenly and fits in `tokens`."""
    return max((n for n in range(1, rows + 1) if rows % n == 0 and n * length <= tokens), default=1)


def stock_trainer(
    policy: LoraPolicy,
    config: Config,
    prompts: Sequence[str] | Dataset,
    reward: Callable[..., Any],
    rows_at_once: int,
    rollout_func: Callable[..., Any] | None = None,
    **settings: Any,
) -> Any:
    """Generate a whole step's replies in one batch, and accumulate over `rows_at_once` rows.

    On a CPU, train it inside `kit.train.trl.scoring_on`.
    """
    vision = policy.renderer.vision
    trainer = trl.GRPOTrainer(
        model=policy.model,
        reward_funcs=[reward],
        args=script_arguments(policy, config, rows_at_once, **settings),
        train_dataset=prompts
        if isinstance(prompts, Dataset)
        else Dataset.from_dict({"prompt": [*prompts]}),
        processing_class=vision.processor if vision else policy.tokenizer,
        rollout_func=rollout_func,
    )
    adapter.keep_in_fp32(policy.model)
    return trainer


def script_arguments(policy: LoraPolicy, config: Config, rows_at_once: int, **settings: Any) -> Any:
    """Return the GRPOConfig with which a TRL script would train as a run does."""
    gpu, parts = policy.loaded.hardware.gpu, config.groups * config.group_size // rows_at_once
    settings |= {
        "per_device_train_batch_size": rows_at_once,
        "gradient_accumulation_steps": parts,
        "steps_per_generation": parts,
        "fp16": gpu and policy.loaded.precision == "fp16",
        "bf16": gpu and policy.loaded.precision == "bf16",
    }
    run = arguments.common(config, policy.loaded) | arguments.of_grpo(config, config.max_new_tokens)
    return trl.GRPOConfig(**run | settings)
