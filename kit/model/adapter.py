"""A LoRA adapter's weights, in memory and as PEFT's files."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from kit.runs.checkpoints import WEIGHTS
from kit.types import KitError

Weights = Mapping[str, Tensor]


def parameters(model: Any) -> dict[str, Tensor]:
    """Return the adapter's parameters under the names that PEFT saves them by."""
    named = model.named_parameters()
    return {name.replace(".default.", "."): p for name, p in named if ".lora_" in name}


def snapshot(model: Any) -> Weights:
    return {name: p.detach().to("cpu", copy=True) for name, p in parameters(model).items()}


def fresh(model: Any, seed: int) -> Weights:
    """Return PEFT's usual start, which leaves the base model as it is, drawn from `seed`."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (torch.rand(p.shape, generator=generator) * 2 - 1) / p.shape[1] ** 0.5
        if ".lora_A." in name
        else torch.zeros(p.shape)
        for name, p in parameters(model).items()
    }


@torch.no_grad()
def assign(model: Any, weights: Weights) -> None:
    own = parameters(model)
    if {n: p.shape for n, p in own.items()} != {n: w.shape for n, w in weights.items()}:
        raise KitError(
            "That adapter doesn't fit this model. Load the model and lora_rank named in run.json."
        )
    for name, parameter in own.items():
        parameter.copy_(weights[name])


@contextmanager
def swapped(model: Any, weights: Weights) -> Iterator[None]:
    """Put other adapter weights in place for a while."""
    own = snapshot(model)
    try:
        assign(model, weights)
        yield
    finally:
        assign(model, own)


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
    return safetensors.torch.load((folder / WEIGHTS).read_bytes())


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
        WEIGHTS: safetensors.torch.save(dict(weights), metadata={"format": "pt"}),
    }
