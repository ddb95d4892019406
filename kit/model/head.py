"""From the last hidden states to logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kit.model.products import compact, linear, prepared
from kit.model.shards import is_sharded


class Head:
    """A model's frozen output layer, with the scale and the cap that some put on their logits."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        self._bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        self._layer, self._weight = layer, None
        self._product: Callable[[Tensor, Tensor | None], Tensor] = self._gathered_product
        if not is_sharded(layer):
            self._weight = layer.weight.detach().to(dtype)
            self._product = prepared(self._weight, compact(self._weight))
        self._softcap: float | None = getattr(config, "final_logit_softcapping", None)
        scale = getattr(config, "logit_scale", None) or 1
        self._scale: float = scale / getattr(config, "logits_scaling", 1)

    @property
    def weight(self) -> Tensor:
        """A sharded one is whole only until another layer is used."""
        if self._weight is None:
            self._layer.bring()
        weight: Tensor = self._layer.weight if self._weight is None else self._weight
        return weight

    def _gathered_product(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        return linear(hidden, self.weight, bias)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._bent(self._product(hidden.to(self.weight.dtype), self._bias).float())

    def of(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Return each row's logit of one token, with its gradient."""
        logits = (hidden * self.weight[tokens]).sum(-1)
        return self._bent(logits if self._bias is None else logits + self._bias[tokens])

    def slope(self, logits: Tensor) -> Tensor | float:
        """Return the derivative of logits with respect to the layer's own outputs."""
        return self._scale * (1 - (logits / self._softcap) ** 2) if self._softcap else self._scale

    def _bent(self, logits: Tensor) -> Tensor:
        logits = logits if self._scale == 1 else logits * self._scale
        return torch.tanh(logits / self._softcap) * self._softcap if self._softcap else logits
