"""A LoRA adapter's weights, in memory and as PEFT's files."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from kit.types import KitError

Weights = Mapping[str, Tensor]

NAME = "default"  # of the adapter that trains. A KL reference or a teacher has another.

# These read the weights of two projections without calling them, which would pass LoRA by.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_NOT_SAVED = re.compile(r"(?<=magnitude_vector)\.default\.weight|\.default\b")


def with_lora(model: Any, rank: int, alpha: float, layers: Sequence[str] | str | None) -> Any:
    """Put a new adapter on `layers`, or on every linear one of the language model but its head."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    linear = {m for m in decoder.modules() if isinstance(m, torch.nn.Linear | Conv1D)} - {head}
    # A router that is a linear layer returns more than a product.
    linear = {m for m in linear if "router" not in type(m).__name__.lower()}
    names = {name for name, module in model.named_modules() if module in linear}
    if model.config.model_type in _MAMBAS:
        names = {name for name in names if not name.endswith((".out_proj", ".dt_proj"))}
    kinds = sorted({name.rpartition(".")[2] for name in names})
    targets: list[str] | str = kinds
    if any(n.rpartition(".")[2] in kinds and n not in names for n, _ in model.named_modules()):
        paths = {re.sub(r"\.\d+(?=\.)", r".\\d+", name) for name in names}  # and not in a tower
        targets = "|".join(sorted(paths))
    own = {"r": rank, "lora_alpha": alpha, "target_modules": layers or targets}
    config = LoraConfig(task_type="CAUSAL_LM", **own)
    config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in linear)
    return get_peft_model(model, config)


def parameters(model: Any) -> dict[str, Tensor]:
    """Return the adapter's parameters under the names that PEFT saves them by."""
    named = model.named_parameters()
    return {_NOT_SAVED.sub("", name): p for name, p in named if is_own(name)}


def is_own(parameter_name: str) -> bool:
    return ".lora_" in parameter_name and NAME in parameter_name.split(".")


def active(model: Any) -> str | None:
    """Return the name of the one adapter that the model is using, or None if it uses none."""
    layer = next((module for module in model.modules() if hasattr(module, "lora_A")), None)
    if layer is None or layer.disable_adapters:
        return None
    return "+".join(layer.active_adapters)


def is_active(model: Any) -> bool:
    return active(model) == NAME


class Watch:
    """Notices a change of the adapter. `weights` stays the same tensor until one comes."""

    def __init__(self, model: Any) -> None:
        self._parameters = list(parameters(model).values())
        self.weights = self._parameters[0].new_empty(0)

    @torch.no_grad()
    def changed(self) -> bool:
        now = torch.cat([parameter.flatten() for parameter in self._parameters])
        if differs := not now.equal(self.weights):
            self.weights = now
        return differs


def keep_in_fp32(model: Any, weights: Weights | None = None) -> None:
    """Small updates are lost in half precision. `weights` are from before any rounding."""
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data = parameter.data.float()
    if weights:
        assign(model, weights)


def snapshot(model: Any) -> Weights:
    return {name: p.detach().to("cpu", copy=True) for name, p in parameters(model).items()}


def own(model: Any) -> Weights:
    """Return all that was in the user's own adapter, if the model was loaded with one."""
    return getattr(model, "own_weights", {})


def fresh(model: Any, seed: int) -> Weights:
    """Return what training starts from: the user's own adapter, or else PEFT's usual start.

    That is drawn from `seed`, and leaves the base model as it is.
    """
    if given := own(model):
        return {name: given[name].float() for name in parameters(model)}
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (torch.rand(p.shape, generator=generator) * 2 - 1) / p.shape[1] ** 0.5
        if ".lora_A." in name
        else torch.zeros(p.shape)
        for name, p in parameters(model).items()
    }


def fingerprint(weights: Weights) -> str:
    digest = hashlib.sha256()
    for _, weight in sorted(weights.items()):
        digest.update(weight.float().numpy().tobytes())
    return digest.hexdigest()[:16] if weights else ""


@torch.no_grad()
def assign(model: Any, weights: Weights) -> None:
    present = parameters(model)
    if {n: p.shape for n, p in present.items()} != {n: w.shape for n, w in weights.items()}:
        raise KitError(
            "That adapter doesn't fit this model. Load the run's own, with kit.load_model(RUN)."
        )
    for name, parameter in present.items():
        parameter.copy_(weights[name])


@contextmanager
def swapped(model: Any, weights: Weights) -> Iterator[None]:
    """Put other adapter weights in place for a while."""
    before = snapshot(model)
    try:
        assign(model, weights)
        yield
    finally:
        assign(model, before)


def check_only_adapter_trains(model: Any) -> None:
    """A run saves only the adapter, so what any other weight learned would be lost."""
    others = [n for n, p in model.named_parameters() if p.requires_grad and ".lora_" not in n]
    if others:
        raise KitError(
            f"{others[0]} isn't frozen, but the kit trains and saves only the LoRA adapter. Set "
            "requires_grad back to False, or load the model again. For more room to learn, raise "
            "lora_rank."
        )


def read(folder: Path) -> Weights:
    saved = safetensors.torch.load((folder / SAFETENSORS_WEIGHTS_NAME).read_bytes())
    return {name: weight for name, weight in saved.items() if ".lora_" in name}


def files(model: Any, base_name: str) -> dict[str, bytes]:
    weights = snapshot(model)
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise KitError(
            "The adapter has non-finite weights, so it wasn't saved. Lower the learning rate and "
            "run again to resume from the last checkpoint."
        )
    config = model.peft_config["default"].to_dict()
    config |= {"base_model_name_or_path": base_name, "inference_mode": True, "auto_mapping": None}
    return {
        "adapter_config.json": json.dumps(config, indent=1, default=sorted).encode(),
        SAFETENSORS_WEIGHTS_NAME: safetensors.torch.save(
            {**own(model), **weights}, metadata={"format": "pt"}
        ),
    }
