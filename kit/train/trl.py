"""Thin subclasses of TRL's trainers. Every touch of a private TRL name is here.

tests/train/test_exactness.py holds their updates to stock TRL's.
"""

from __future__ import annotations

import copy
import importlib.util
import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from peft.optimizers import create_loraplus_optimizer
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback, default_data_collator

from kit.config import Config
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.train import arguments, ranks
from kit.train.trajectory import Trajectory
from kit.types import KitError

os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")  # about rollout_func, which tests hold

# A reward may say None, and TRL's warning about it would show only a placeholder prompt.
logging.getLogger("trl.trainer.grpo_trainer").addFilter(
    lambda record: "{'total': None" not in record.getMessage()
)

Batch = dict[str, Any]
Metrics = dict[str, Any]


def _fresh(name: str) -> Any:
    spec = importlib.util.find_spec(f"trl.trainer.{name}")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _trls_own(method: str) -> tuple[Any, Any]:
    """Return a trainer and its config from fresh copies of their modules.

    Importing Unsloth replaces the classes in TRL's own modules with rewritten ones.
    """
    config = getattr(_fresh(f"{method.lower()}_config"), f"{method}Config")
    module = _fresh(f"{method.lower()}_trainer")
    setattr(module, f"{method}Config", config)
    return getattr(module, f"{method}Trainer"), config


GRPOTrainer, GRPOConfig = _trls_own("GRPO")
SFTTrainer, SFTConfig = _trls_own("SFT")


@contextmanager
def lent(policy: LoraPolicy) -> Iterator[None]:
    """Lend the model to a trainer, and take it back without the wrappers that trainers leave."""
    model = policy.model
    adapter.check_only_adapter_trains(model)
    wrapped = [(module, vars(module).get("forward")) for module in (model, model.get_base_model())]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*lr_scheduler\.step\(\)")
            warnings.filterwarnings("ignore", message="Unsloth: detected a manual forward")
            yield
    finally:
        for module, forward in wrapped:
            vars(module).pop("_original_forward", None)
            vars(module).pop("forward", None)
            if forward:
                module.forward = forward
        if model.is_gradient_checkpointing:
            model.gradient_checkpointing_disable()
        model.zero_grad()
        model.eval()


class _KitSteps:
    """Lets `step` compute each step's gradient and metrics.

    The trainer does the rest: it clips the gradient, steps the optimizer and the schedule, and
    sends the metrics to its callbacks.
    """

    args: Any
    state: Any

    def __init__(
        self, policy: LoraPolicy, step: Callable[[Any, Batch], Metrics], args: Any, **parts: Any
    ) -> None:
        self._take_step, self._step_metrics = step, dict[str, Any]()
        args.mixed_precision = "no"  # the engine casts, and `update.backward` scales the loss
        weights = adapter.snapshot(policy.model)
        parts |= {"model": policy.model, "args": args, "processing_class": policy.tokenizer}
        try:
            super().__init__(**parts)
        except (ValueError, RuntimeError) as error:
            if "Callback requires" not in str(error) and "is not supported, only" not in str(error):
                raise
            raise KitError(f"report_to can't be used: {error}") from error
        for parameter in adapter.parameters(policy.model).values():
            parameter.data = parameter.data.float()  # TRL casts a 4-bit model's adapter to bf16
        adapter.assign(policy.model, weights)
        super().remove_callback(PrinterCallback)  # type: ignore[misc]

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Begin the warm-up above 0. Transformers begins it at 0, which wastes the first step."""
        usual = super().create_scheduler(num_training_steps, optimizer)  # type: ignore[misc]
        if not (warmup := self.args.get_warmup_steps(num_training_steps)):
            return usual

        def factor(done: int) -> float:
            return (done + 1) / (warmup + 1) if done < warmup else float(usual.lr_lambdas[0](done))

        self.lr_scheduler = LambdaLR(usual.optimizer, factor)
        return self.lr_scheduler

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        self._step_metrics = self._take_step(self, inputs)
        loss: Tensor = self._step_metrics.pop("loss")
        return loss

    def resume_at(self, step: int) -> None:
        self.state.global_step = self._globalstep_last_logged = step

    def log(self, logs: Metrics, start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._step_metrics)
        if logs.get("skipped"):
            logs.pop("grad_norm", None)
        del self.state.log_history[:-100]
        super().log(logs, start_time)  # type: ignore[misc]


class WarmStartTrainer(_KitSteps, SFTTrainer):  # type: ignore[misc, valid-type]
    """TRL's SFT. `step` gets the `index` of each example in this process's batch."""

    def __init__(
        self,
        policy: LoraPolicy,
        config: Config,
        step: Callable[[Any, Batch], Metrics],
        examples: range,
        batch_size: int,
    ) -> None:
        args = SFTConfig(**arguments.for_warm_start(config, policy.loaded, batch_size))
        dataset = Dataset.from_dict({"index": list(examples)})
        collate = default_data_collator
        super().__init__(policy, step, args, train_dataset=dataset, data_collator=collate)
        if (ratio := config.warm_start_lora_plus) > 1:
            adam, options = self.get_optimizer_cls_and_kwargs(args)
            self.optimizer = create_loraplus_optimizer(
                policy.model, adam, loraplus_lr_ratio=ratio, **options
            )


def _total(total: list[float | None], **_: Any) -> list[float | None]:
    return total


class Trainer(_KitSteps, GRPOTrainer):  # type: ignore[misc, valid-type]
    """TRL's GRPO, with its advantages and its loss as methods that a step can call."""

    def __init__(
        self,
        policy: LoraPolicy,
        config: Config,
        step: Callable[[Any, Batch], Metrics],
        max_completion_length: int,
    ) -> None:
        settings = arguments.for_grpo(config, policy.loaded, max_completion_length)
        # With a KL term TRL would add a second adapter, so only `loss` is told of it.
        args = GRPOConfig(**settings | {"beta": 0.0})
        placeholders = [""] * (arguments.groups_each(config) * ranks.count())
        dataset = Dataset.from_dict({"prompt": placeholders})
        super().__init__(policy, step, args, train_dataset=dataset, reward_funcs=[_total])
        self.args.beta = config.beta
        self.eos_token_ids = sorted(policy.renderer.stop)

    def _copy_with(self, **attributes: object) -> Any:
        """Return a shallow copy. TRL's own metrics go to it, as they'd miss the skipped rows."""
        other: Any = copy.copy(self)
        vars(other).update(attributes, _metrics={"train": defaultdict(list)})
        return other

    def advantages(self, trajectories: Sequence[Trajectory]) -> Batch:
        """Return TRL's padded batch, with each trajectory's advantage within its group."""
        rollout = {
            "prompt_ids": [list(t.prompt) for t in trajectories],
            "completion_ids": [list(t.completion) for t in trajectories],
            "env_mask": [list(t.mask) for t in trajectories],
            "total": [t.reward for t in trajectories],
            "logprobs": None,
        }
        trainer = self._copy_with(rollout_func=lambda prompts, trainer: rollout)
        inputs = [{"prompt": ""} for _ in trajectories]
        # By its class, since Unsloth binds a wrapper of this method to the original trainer.
        batch: Batch = GRPOTrainer._generate_and_score_completions(trainer, inputs)
        return batch

    def loss(
        self,
        batch: Batch,
        indices: list[int],
        log_probs: Tensor,
        advantages: Tensor,
        reference: Tensor | None,
    ) -> tuple[Tensor, float]:
        """Return the part of a batch's loss that its rows at `indices` make, and their KL."""
        part = {k: v[indices] if getattr(v, "ndim", 0) else v for k, v in batch.items()}
        for key in ("completion_ids", "completion_mask", "tool_mask"):
            part[key] = part[key][:, : log_probs.shape[1]]
        part |= {"advantages": advantages, "ref_per_token_logps": reference}
        # dapo divides by the whole batch's tokens already; the others divide by the rows they see.
        parts = 1 if self.loss_type == "dapo" else len(batch["advantages"]) / len(indices)
        # TRL gathers metrics from all processes, which would hang as their batches differ.
        alone = SimpleNamespace(
            num_processes=ranks.count(), gather=lambda x: x, reduce=lambda x, reduction: x
        )
        scored = log_probs, torch.zeros_like(log_probs), None  # entropy is measured in sampling
        trainer = self._copy_with(
            beta=self.args.beta,
            accelerator=alone,
            current_gradient_accumulation_steps=parts,
            _get_per_token_logps_and_entropies=lambda *args, **kwargs: scored,
        )
        loss = GRPOTrainer._compute_loss(trainer, self.model, part)
        tokens = int((part["completion_mask"] * part["tool_mask"]).sum())
        return loss, sum(trainer._metrics["train"]["kl"]) * tokens
