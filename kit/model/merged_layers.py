"""LoRA merged into a copy of the weights, behind the model's own layers, to sample from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kit.model import adapter
from kit.model.linear import Projection, merged


def _is_plain(layer: Any) -> bool:
    """Whether a layer is a product with ordinary LoRA, on weights that stay where they are."""
    base = getattr(layer, "base_layer", None)
    if not isinstance(base, torch.nn.Linear) or hasattr(base, "_hf_hook") or layer.lora_variant:
        return False
    return adapter.NAME in layer.lora_B and layer.lora_B[adapter.NAME].bias is None


def _forward(product: Callable[[Tensor, None], Tensor], x: Tensor) -> Tensor:
    return product(x.flatten(0, -2), None).reshape(*x.shape[:-1], -1)


class MergedLayers:
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model, self._weights = model, adapter.Watch(model)
        layers = filter(_is_plain, model.get_decoder().modules())
        self._projections = {x: Projection([x], None, dtype, adapter.NAME) for x in layers}
        self._forwards: dict[Any, Callable[[Tensor], Tensor]] = {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Have each layer take one product, with no gradient, where PEFT takes three."""
        if self._weights.changed():
            self._forwards.clear()
        for layer in self._projections.keys() - self._forwards.keys():
            self._forwards[layer] = partial(_forward, merged(self._projections[layer]))
        forwards = self._forwards if adapter.is_active(self._model) else {}
        before = {layer: vars(layer).get("forward") for layer in forwards}  # as Unsloth sets
        try:
            for layer, forward in forwards.items():
                layer.forward = forward
            yield
        finally:
            for layer, own in before.items():
                vars(layer).pop("forward", None)
                if own:
                    layer.forward = own
