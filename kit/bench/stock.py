"""TRL's own GRPO trainer, or Unsloth's rewrite of it, with the kit's settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import trl
from datasets import Dataset
from torch import Tensor

from kit.config import Config
from kit.model.policy import LoraPolicy
from kit.train import arguments


class _TorchLogProbs:
    """Stands in on a CPU for the Triton kernel that TRL 1.15 always calls."""

    @staticmethod
    def apply(
        hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *rest: Any
    ) -> Any:
        temperature, _, softcap, scale, _ = rest
        logits = torch.nn.functional.linear(hidden, weight, bias).float()
        logits = logits if scale == 1 else logits * scale
        logits = torch.tanh(logits / softcap) * softcap if softcap else logits
        log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        with torch.no_grad():
            entropy = -torch.linalg.vecdot(log_probs.exp(), log_probs)
        return log_probs.gather(1, labels[:, None])[:, 0], entropy, None, None, None


def rows_that_fit(rows: int, length: int, tokens: float) -> int:
    """Return the largest micro-batch that divides a step's rows evenly and fits in `tokens`."""
    return max((n for n in range(1, rows + 1) if rows % n == 0 and n * length <= tokens), default=1)


def stock_trainer(
    policy: LoraPolicy,
    config: Config,
    prompts: Sequence[str],
    reward: Callable[..., Any],
    rows_at_once: int,
    rollout_func: Callable[..., Any] | None = None,
    **settings: Any,
) -> Any:
    """Generate a whole step's replies in one batch, and accumulate over `rows_at_once` rows."""
    if not (gpu := policy.loaded.hardware.gpu):
        trl.trainer.utils._ChunkedLogProbFunction = _TorchLogProbs
    parts = config.groups * config.group_size // rows_at_once
    settings |= {
        "per_device_train_batch_size": rows_at_once,
        "gradient_accumulation_steps": parts,
        "steps_per_generation": parts,
        "fp16": gpu and policy.loaded.precision == "fp16",
        "bf16": gpu and policy.loaded.precision == "bf16",
    }
    base = arguments.for_grpo(config, policy.loaded, config.max_new_tokens)
    trainer = trl.GRPOTrainer(
        model=policy.model,
        reward_funcs=[reward],
        args=trl.GRPOConfig(**base | settings),
        train_dataset=Dataset.from_dict({"prompt": list(prompts)}),
        processing_class=policy.tokenizer,
        rollout_func=rollout_func,
    )
    for parameter in policy.model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return trainer
