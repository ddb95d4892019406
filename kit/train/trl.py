"""TRL's own trainers, whether or not Unsloth has been imported, and what they need on a CPU."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import trl.trainer.utils
from torch import Tensor


def _module(name: str) -> Any:
    """Importing Unsloth rewrites the classes in TRL's modules, so then a fresh copy is made."""
    if "unsloth" not in sys.modules:
        return importlib.import_module(f"trl.trainer.{name}")
    spec = importlib.util.find_spec(f"trl.trainer.{name}")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _trainer_and_config(method: str) -> tuple[Any, Any]:
    config = getattr(_module(f"{method.lower()}_config"), f"{method}Config")
    module = _module(f"{method.lower()}_trainer")
    setattr(module, f"{method}Config", config)
    return getattr(module, f"{method}Trainer"), config


GRPOTrainer, GRPOConfig = _trainer_and_config("GRPO")
SFTTrainer, SFTConfig = _trainer_and_config("SFT")


def use_one_card(args: Any) -> None:
    """With two cards in view of one process, as on Kaggle, TRL would refuse to train."""
    args._n_gpu = min(args.n_gpu, 1)


@dataclass(frozen=True)
class _TorchLogProbs:
    entropy_gradient: bool

    def apply(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *rest: Any
    ) -> Any:
        temperature, _, softcap, scale, _ = rest
        logits = torch.nn.functional.linear(hidden, weight, bias).float()
        logits = logits if scale == 1 else logits * scale
        logits = torch.tanh(logits / softcap) * softcap if softcap else logits
        log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        with torch.set_grad_enabled(self.entropy_gradient and torch.is_grad_enabled()):
            entropy = -torch.linalg.vecdot(log_probs.exp(), log_probs).float()
        return log_probs.gather(1, labels[:, None])[:, 0], entropy, None, None, None


@contextmanager
def scoring_on(device: torch.device, entropy_gradient: bool = False) -> Iterator[None]:
    """Let TRL score replies on a CPU, where the Triton kernel that it always calls can't run."""
    kernel = trl.trainer.utils._ChunkedLogProbFunction
    if device.type == "cpu":
        trl.trainer.utils._ChunkedLogProbFunction = _TorchLogProbs(entropy_gradient)
    try:
        yield
    finally:
        trl.trainer.utils._ChunkedLogProbFunction = kernel
