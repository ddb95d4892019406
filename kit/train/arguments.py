"""TRL's settings. Defaults change between versions, so each one that matters is spelled out."""

from __future__ import annotations

import tempfile
from typing import Any

from kit.config import Config
from kit.model.policy import Loaded
from kit.train import ranks


def groups_each(config: Config) -> int:
    """The groups that one process draws a step, rounded up so that all processes draw alike."""
    return -(-config.groups // ranks.count())


def _common(config: Config, loaded: Loaded) -> dict[str, Any]:
    return {
        "output_dir": tempfile.gettempdir(),  # the kit saves its own checkpoints
        "save_strategy": "no",
        "seed": config.seed % 2**32,
        "data_seed": config.seed % 2**32,
        "use_cpu": not loaded.hardware.gpu,
        "bf16": False,  # the engine does its own casting
        "optim": "adamw_torch_fused",
        "adam_beta1": 0.9,
        "adam_beta2": 0.99,
        "adam_epsilon": 1e-8,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "warmup_steps": 0,
        "gradient_accumulation_steps": 1,  # the kit accumulates within a step, by tokens
        "gradient_checkpointing": config.gradient_checkpointing,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "torch_empty_cache_steps": None,
        "auto_find_batch_size": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "dataloader_num_workers": 0,
        "remove_unused_columns": False,
        "ddp_find_unused_parameters": False,
        "report_to": config.report_to.replace(",", " ").split() or "none",
    }


def for_warm_start(config: Config, loaded: Loaded, batch_size: int) -> dict[str, Any]:
    return _common(config, loaded) | {
        "max_steps": config.warm_start_steps,
        "learning_rate": config.warm_start_learning_rate,
        "lr_scheduler_type": "linear",
        "warmup_steps": min(8, config.warm_start_steps // 8) * (config.warm_start_lora_plus > 1),
        "per_device_train_batch_size": batch_size,
        "train_sampling_strategy": "sequential",
        "dataset_kwargs": {"skip_prepare_dataset": True},
        "max_length": None,
        "packing": False,
        "padding_free": False,
        "report_to": "none",
    }


def for_grpo(config: Config, loaded: Loaded, max_completion_length: int) -> dict[str, Any]:
    own = {
        "max_steps": config.steps,
        "learning_rate": config.learning_rate,
        "lr_scheduler_type": config.lr_schedule.replace("constant", "constant_with_warmup"),
        "warmup_steps": config.warmup_steps,
        "per_device_train_batch_size": groups_each(config) * config.group_size,
        "num_generations": config.group_size,
        "steps_per_generation": 1,
        "num_iterations": 1,
        "max_completion_length": max_completion_length,
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "beta": config.beta,
        "use_bias_correction_kl": True,
        "loss_type": config.loss_type,
        "scale_rewards": config.scale_rewards,
        "importance_sampling_level": "token",
        "epsilon": 0.2,
        "epsilon_high": 0.2,
        "mask_truncated_completions": config.mask_truncated,
        "shuffle_dataset": False,
        "disable_dropout": True,
        "use_vllm": False,
        "log_completions": False,
    }
    return _common(config, loaded) | own | config.trl
