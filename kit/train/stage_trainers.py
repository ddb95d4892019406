"""The trainers of a run's two stages: TRL's SFT for the warm start, and `kit.GRPOTrainer`."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset
from peft.optimizers import create_loraplus_optimizer
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback, default_data_collator

from kit import ranks
from kit.config import Config
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.model.tree import Pair
from kit.train import arguments, trl
from kit.train.rollout import Rollout
from kit.train.teachers import Teachers
from kit.train.trainer import GRPOTrainer
from kit.train.trajectory import Trajectory

os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")  # about rollout_func, which tests hold

# A reward may say None, and TRL's warning about it would show only the name of a slot.
logging.getLogger("trl.trainer.grpo_trainer").addFilter(
    lambda record: "{'total': None" not in record.getMessage()
)


@contextmanager
def training(policy: LoraPolicy) -> Iterator[None]:
    """Afterwards, rid the model of the wrappers and the other adapters that training leaves."""
    model = policy.model
    adapter.check_only_adapter_trains(model)
    wrapped = [(module, vars(module).get("forward")) for module in (model, model.get_base_model())]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*lr_scheduler\.step\(\)")
            warnings.filterwarnings("ignore", message="Unsloth: detected a manual forward")
            warnings.filterwarnings("ignore", message="Already found a `peft_config`")
            yield
    finally:
        for module, forward in wrapped:
            vars(module).pop("_original_forward", None)
            vars(module).pop("forward", None)
            if forward:
                module.forward = forward
        for name in model.peft_config.keys() - {adapter.NAME}:
            model.delete_adapter(name)
        if model.is_gradient_checkpointing:
            model.gradient_checkpointing_disable()
        model.zero_grad()
        model.eval()


class _Stage:
    """What both stages add to a trainer: they count a run's steps, and resume at one."""

    args: Any
    state: Any

    updates_per_step = 1  # of the optimizer, for one batch
    first_step = 0  # where the learning rate's schedule begins

    @property
    def steps_taken(self) -> int:
        return int(self.state.global_step) // self.updates_per_step

    def resume_at(self, step: int) -> None:
        self.state.global_step = self._globalstep_last_logged = step * self.updates_per_step

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Begin the warm-up above 0. Transformers begins it at 0, which wastes the first step."""
        steps = num_training_steps - self.first_step
        usual = super().create_scheduler(steps, optimizer)  # type: ignore[misc]
        if not (warmup := self.args.get_warmup_steps(steps)):
            return usual

        def factor(done: int) -> float:
            return (done + 1) / (warmup + 1) if done < warmup else float(usual.lr_lambdas[0](done))

        self.lr_scheduler = LambdaLR(usual.optimizer, factor)
        return self.lr_scheduler

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        del self.state.log_history[:-100]  # the run has its own log
        super().log(logs, start_time)  # type: ignore[misc]


class WarmStartTrainer(_Stage, trl.SFTTrainer):  # type: ignore[misc]
    """TRL's SFT on `examples`, from the one at `start` on. The scorer takes the gradient."""

    def __init__(
        self, policy: LoraPolicy, config: Config, examples: Sequence[Trajectory], start: int
    ) -> None:
        self.scorer, self.examples = policy.scorer, examples
        self.scorer.checkpointing = config.gradient_checkpointing
        size = len(examples) // config.warm_start_steps // ranks.count()
        weights = adapter.snapshot(policy.model)
        trl.use_one_card(args := arguments.for_warm_start(config, policy.loaded, size))
        super().__init__(
            policy.model,
            args,
            train_dataset=Dataset.from_dict({"index": list(range(start, len(examples)))}),
            data_collator=default_data_collator,
            processing_class=policy.tokenizer,
        )
        adapter.keep_in_fp32(policy.model, weights)
        self.remove_callback(PrinterCallback)
        if (ratio := config.warm_start_lora_plus) > 1:
            adam, options = self.get_optimizer_cls_and_kwargs(args)
            self.optimizer = create_loraplus_optimizer(
                policy.model, adam, loraplus_lr_ratio=ratio, **options
            )

    def _get_learning_rate(self) -> float:
        """Log the rate in use, which is below the schedule's if the warm start is ending early."""
        return float(self.optimizer.param_groups[0]["lr"])

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Take the gradient of the mean cross-entropy of the demonstrated tokens."""
        model.train()
        examples = [self.examples[i] for i in inputs["index"].tolist()]
        tokens = sum(ranks.on_all(lambda: sum(sum(e.mask) for e in examples))) / ranks.count()
        weights: dict[Pair, Tensor] = {}
        for example in examples:
            own = torch.tensor([[-seen / tokens, 0.0] for seen in example.mask])
            weights[example.pair] = own + weights.get(example.pair, 0)
        gradient, loss = self.scorer.gradient(weights)
        parts = self.scorer.by_parameter(self.accelerator.reduce(gradient, "mean"))
        for parameter, part in zip(self.scorer.parameters, parts, strict=True):
            parameter.grad = part
        return torch.tensor(loss, device=self.args.device)


def _total(total: list[float | None], **_: Any) -> list[float | None]:
    return total


class TaskTrainer(_Stage, GRPOTrainer):
    """`kit.GRPOTrainer` on a task. The rollout draws the problems, so the dataset has slots."""

    def __init__(self, rollout: Rollout, teachers: Teachers, max_completion_length: int) -> None:
        self.rollout, self.teachers = rollout, teachers
        policy = rollout.policy
        args = arguments.for_grpo(rollout.config, policy.loaded, max_completion_length)
        self.updates_per_step = args.steps_per_generation * args.num_iterations
        groups = range(args.generation_batch_size // args.num_generations)
        slots = Dataset.from_dict({"prompt": [f"Group {number + 1}" for number in groups]})
        # For a KL term, TRL keeps a copy of the adapter as it finds it.
        with adapter.swapped(policy.model, rollout.start):
            super().__init__(
                policy, [_total], args, slots, None, policy.tokenizer, rollout_func=rollout
            )
        self.remove_callback(PrinterCallback)

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """TRL gives each reply its advantage. Teachers then add a term to each token's."""
        batch = super()._generate_and_score_completions(inputs)
        rows, step = self.rollout.trajectories, self.steps_taken + 1
        # Rounding can leave a tied group a trace of an advantage, and then it wouldn't be skipped.
        size, advantages = self.num_generations, batch["advantages"]
        for start in range(0, len(rows), size):
            if len({row.reward for row in rows[start : start + size]} - {None}) < 2:
                advantages[start : start + size] = 0
        if terms := self.teachers.terms(rows, step, self.temperature, self._known):
            batch["advantages"] = advantages[:, None].repeat(1, batch["completion_ids"].shape[1])
            for i, term in terms.items():
                batch["advantages"][i, : len(term)] += term.to(advantages.device)
            tokens = sum(sum(rows[i].mask) for i in terms)
            self.rollout.metrics["teacher/term"] = (
                float(sum(map(torch.sum, terms.values()))) / tokens
            )
        # TRL has seen only rescaled totals, of the groups that were kept.
        self._metrics["train"].clear()
        return batch

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self.rollout.metrics
            for name in self.rollout.metrics:
                self._metrics["train"].pop(name, None)
        super().log(logs, start_time)

    @property
    def entropy_control(self) -> list[float]:
        """The state of TRL's adaptive entropy bonus, which a checkpoint must hold."""
        return [self.entropy_coef, self._last_world_entropy] * self.use_adaptive_entropy

    @entropy_control.setter
    def entropy_control(self, state: list[float]) -> None:
        if state and self.use_adaptive_entropy:
            self.entropy_coef, self._last_world_entropy = state
