"""An optimizer's state as a safetensors file, which unlike a pickle can't run code."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor


def _leaves(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def saved(state: Mapping[int, Any]) -> bytes:
    """Whatever isn't a tensor, such as a count of steps, goes in the file's metadata."""
    leaves = dict(_leaves(state))
    tensors = {key: x.to("cpu", copy=True) for key, x in leaves.items() if isinstance(x, Tensor)}
    others = {key: x for key, x in leaves.items() if key not in tensors}
    return safetensors.torch.save(tensors, {"others": json.dumps(others)} if others else None)


def read(path: Path) -> dict[int, Any]:
    with safetensors.safe_open(path, "pt") as file:
        leaves = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        leaves |= json.loads((file.metadata() or {}).get("others", "{}"))
    state: dict[int, Any] = {}
    for key, value in leaves.items():
        number, *parents, name = key.split(".")
        branch = state.setdefault(int(number), {})
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return state
