"""Finding a teacher's model and weights, and fitting its adapter onto a shared copy of its base."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, load_peft_weights

from kit.model import adapter
from kit.model.cache import cache_first, resolved
from kit.model.load import inspect_model, load_model
from kit.model.own_adapter import is_adapter
from kit.model.policy import LoraPolicy
from kit.runs import stages
from kit.runs.folder import Run
from kit.types import KitError, Teacher


@dataclass(frozen=True)
class Found:
    """A base model's name and two adapters, with alpha / rank folded into B. Empty is the base."""

    model: str
    after: adapter.Weights
    before: adapter.Weights

    @property
    def rank(self) -> int:
        return max((len(w) for name, w in self.after.items() if ".lora_A." in name), default=1)

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.model.encode())
        for _, weight in (*sorted(self.after.items()), *sorted(self.before.items())):
            digest.update(weight.numpy().tobytes())
        return digest.hexdigest()[:16]


def _read(source: str) -> tuple[str, adapter.Weights]:
    config = cache_first(source, partial(PeftConfig.from_pretrained, source))
    extras = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save")
    if config.peft_type != "LORA" or any(getattr(config, name) for name in extras):
        raise KitError(
            f"The teacher {source} isn't a plain LoRA adapter. Merge it into its model, save that "
            "and name the folder."
        )
    scale = config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r)
    weights = cache_first(source, partial(load_peft_weights, source, device="cpu"))
    return resolved(config.base_model_name_or_path), {
        name: weight.float() * (scale if ".lora_B." in name else 1)
        for name, weight in weights.items()
    }


def find(teacher: Teacher, student: LoraPolicy) -> Found:
    """Read a run, an adapter or a model's name, and refuse one that can't teach this student."""
    source = resolved(teacher.source)
    if Path(source).is_dir() and Run(source).started:
        stage = stages.latest(Path(source))
        if not stage or (teacher.mode == "shift" and stage != "grpo"):
            raise KitError(f"The teacher {source} hasn't been trained with GRPO. Train it first.")
        model, after = _read(str(stages.weights_of(Path(source), stage)))
        found = Found(model, after, _read(str(stages.weights_of(Path(source), "sft")))[1])
    elif is_adapter(source):
        found = Found(*_read(source), {})
    else:
        found = Found(source, {}, {})
    try:
        words = inspect_model(found.model)[1].get_vocab()
    except KitError as error:
        raise KitError(
            f"The teacher {teacher.source} must be a run folder, an adapter or a model. {error}"
        ) from None
    if words != inspect_model(student.loaded.name)[1].get_vocab():
        raise KitError(
            f"The teacher {teacher.source} has a different tokenizer from {student.loaded.name}, "
            "so it can't score the student's tokens. Choose a teacher of the same model family."
        )
    if teacher.mode == "shift" and not found.after:
        raise KitError(
            f"`shift` compares a teacher with itself before GRPO, but {teacher.source} is a whole "
            'model. Name its run folder or its adapter, or use mode="distill".'
        )
    return found


def hosts_of(teachers: Sequence[Found], student: LoraPolicy) -> dict[str, LoraPolicy]:
    """Return one copy of each base model: the student's own, where that has room for the ranks."""
    hosts = {}
    for name in dict.fromkeys(teacher.model for teacher in teachers):
        rank = max(teacher.rank for teacher in teachers if teacher.model == name)
        like = student.loaded  # a user's own adapter may lack layers that a teacher's has
        if name == like.name and rank <= _lora(student).r and not like.adapter:
            hosts[name] = student
        else:
            hosts[name] = load_model(
                name,
                backend=like.backend,
                precision=like.precision,
                lora_rank=rank,
                chat_template=student.tokenizer.get_chat_template(),  # it may have none
            )
    return hosts


def _lora(policy: LoraPolicy) -> Any:
    return policy.model.peft_config["default"]


def fitted(weights: adapter.Weights, host: LoraPolicy) -> adapter.Weights:
    """Return the same adapter in the host's shapes: zeros fill a lower rank or a missing layer."""
    own, scale = adapter.parameters(host.model), _lora(host).lora_alpha / _lora(host).r
    if strange := sorted(weights.keys() - own.keys()):
        raise KitError(
            f"A teacher's adapter changes {strange[0]}, which the kit's adapters don't. Merge it "
            "into its model, save that and name the folder."
        )
    padded = {name: torch.zeros_like(parameter) for name, parameter in own.items()}
    for name, weight in weights.items():
        rows, columns = weight.shape
        padded[name][:rows, :columns] = weight / (scale if ".lora_B." in name else 1)
    return padded
