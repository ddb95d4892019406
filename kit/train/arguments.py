"""A run's settings as TRL's arguments. What isn't named here has TRL's default."""

from __future__ import annotations

import difflib
import tempfile
from dataclasses import fields
from typing import Any

import torch
from transformers import get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from kit import ranks
from kit.config import Config
from kit.model.policy import Loaded
from kit.train import trl
from kit.types import KitError


def common(config: Config, loaded: Loaded) -> dict[str, Any]:
    return {
        "output_dir": tempfile.gettempdir(),
        "save_strategy": "no",  # the run has its own checkpoints, log and progress bar
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "seed": config.seed % 2**32,
        "use_cpu": not loaded.hardware.gpu,
        "bf16": False,  # the engine casts, and scales an fp16 gradient
        "optim": "adamw_torch_fused",
        "adam_beta2": 0.99,
        "gradient_checkpointing": config.gradient_checkpointing,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
        "router_aux_loss_coef": 0.0,  # a router isn't trained
    }


def _made(kind: Any, config: Config, loaded: Loaded, own: dict[str, Any]) -> Any:
    args = kind(**common(config, loaded) | own)
    args.mixed_precision = "no"  # whatever Accelerate's own configuration says
    return args


def for_warm_start(config: Config, loaded: Loaded, batch_size: int) -> Any:
    own = {
        "max_steps": config.warm_start_steps,
        "logging_steps": 1,
        "learning_rate": config.warm_start_learning_rate,
        "warmup_steps": min(8, config.warm_start_steps // 8) * (config.warm_start_lora_plus > 1),
        "per_device_train_batch_size": batch_size,
        "train_sampling_strategy": "sequential",
        "dataset_kwargs": {"skip_prepare_dataset": True},
        "max_length": None,
        "report_to": "none",
    }
    return _made(trl.SFTConfig, config, loaded, own)


def of_grpo(config: Config, max_completion_length: int) -> dict[str, Any]:
    """A step is one batch of samples, from which TRL may take several updates."""
    rows = -(-config.groups // ranks.count()) * config.group_size  # all processes draw alike
    given: dict[str, Any] = config.trl
    parts, passes = given.get("steps_per_generation", 1), given.get("num_iterations", 1)
    if not all(type(count) is int and count > 0 for count in (parts, passes)) or rows % parts:
        raise ValueError(
            "num_iterations and steps_per_generation must be whole numbers above 0, and the "
            f"second must divide a step's {rows} replies"
        )
    return {
        "max_steps": config.steps * parts * passes,
        "warmup_steps": config.warmup_steps * parts * passes,
        "logging_steps": parts * passes,
        "learning_rate": config.learning_rate,
        "lr_scheduler_type": config.lr_schedule.replace("constant", "constant_with_warmup"),
        "per_device_train_batch_size": rows // parts,
        "num_generations": config.group_size,
        "max_completion_length": max_completion_length,
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "beta": config.beta,
        "loss_type": config.loss_type,
        "scale_rewards": config.scale_rewards,
        "mask_truncated_completions": config.mask_truncated,
        "shuffle_dataset": False,
        "disable_dropout": True,
        "report_to": config.report_to.replace(",", " ").split() or "none",
    } | given


def for_grpo(config: Config, loaded: Loaded, max_completion_length: int) -> Any:
    return _made(trl.GRPOConfig, config, loaded, of_grpo(config, max_completion_length))


def check(config: Config, loaded: Loaded) -> None:
    """Have TRL refuse what it can't use of `trl` and `report_to`, before any work is done."""
    known = [field.name for field in fields(trl.GRPOConfig)]
    for name in config.trl.keys() - {*known}:
        close = "".join(f" Did you mean `{x}`?" for x in difflib.get_close_matches(name, known, 1))
        raise KitError(f"The setting `trl` has `{name}`, which TRL's GRPOConfig doesn't.{close}")
    try:
        args = for_grpo(config, loaded, 1)
        kind, options = trl.GRPOTrainer.get_optimizer_cls_and_kwargs(args)
        optimizer = kind([torch.zeros(1, requires_grad=True)], **options)
        schedule = get_scheduler(args.lr_scheduler_type, optimizer, 0, 1, args.lr_scheduler_kwargs)
        if not hasattr(schedule, "lr_lambdas"):
            raise ValueError("that schedule needs TRL's own evaluation")
    except (ValueError, TypeError, ImportError) as error:
        raise KitError(f"TRL can't use trl={config.trl}: {error}") from error
    try:
        for logger in get_reporting_integration_callbacks(args.report_to):
            logger()
    except (ValueError, RuntimeError) as error:
        raise KitError(f"report_to can't be used: {error}") from error
