"""A layer's linear projections with their LoRA, which are most of a step's arithmetic.

Projections that read the same input, such as those of queries, keys and values, are joined into
one. The gain of the norm before them is part of it, and so is the residual added after it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# torch's `@` calls MKL, which on an AMD CPU leaves AVX-512 unused, and which repacks the weights in
# each call. oneDNN, which is also in torch, does neither.
_ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()


def uses_onednn(x: Tensor) -> bool:
    return _ONEDNN and x.is_cpu and x.dtype == torch.float32


def linear(x: Tensor, weight: Tensor, plus: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + plus, where `plus` is a bias or a whole matrix. It has no gradient."""
    if not uses_onednn(x):
        return functional.linear(x, weight, plus)
    product = torch.ops.mkldnn._linear_pointwise
    if plus is None or plus.ndim == 1:
        y: Tensor = product(x, weight, plus, "none", [], "")
    else:
        y = product.binary(x, plus, weight, None, "add")
    return y


def prepared(weight: Tensor) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Return `linear` for a weight that is used many times, as a single operation."""
    if uses_onednn(weight):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        return lambda x, plus: linear(x, packed, plus)
    columns = weight.T
    return lambda x, plus: x.mm(columns) if plus is None else torch.addmm(plus, x, columns)


def _lora(layer: Any, adapter: str | None) -> tuple[Tensor, Tensor, float]:
    """Return A, B and their scale. A layer that the adapter leaves alone has those of rank 0."""
    if adapter not in getattr(layer, "lora_A", ()):
        empty = torch.zeros(0, device=layer.weight.device)
        return empty.view(0, layer.in_features), empty.view(layer.out_features, 0), 0.0
    return layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, layer.scaling[adapter]


def _frozen(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _frozen_product(layer: Any, x: Tensor) -> Tensor:
    frozen = _frozen(layer)
    if frozen.weight.dtype == torch.float32 != x.dtype:  # mixed precision
        bias = None if frozen.bias is None else frozen.bias.to(x.dtype)
        return functional.linear(x, frozen.weight.to(x.dtype), bias)
    y: Tensor = frozen(x)
    return y


@dataclass(frozen=True)
class Projection:
    """Calls the model's own frozen layers, so it serves any precision and 4 bits."""

    layers: Sequence[Any]
    gain: Tensor | None
    dtype: torch.dtype
    adapter: str | None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = (x if self.gain is None else x * self.gain).to(self.dtype)
        outputs = []
        for layer in self.layers:
            a, b, scale = _lora(layer, self.adapter)
            frozen, low = _frozen_product(layer, x), x @ a.to(self.dtype).T
            outputs.append(torch.addmm(frozen, low, b.to(self.dtype).T, alpha=scale))
        y = torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
        return y if residual is None else residual + y


class Merged:
    """A projection as one fp32 matrix, with the adapter's present weights merged into it.

    In half precision a merge would round small updates away.
    """

    @torch.no_grad()
    def __init__(self, projection: Projection) -> None:
        self.gain = projection.gain
        parts = (_lora(layer, projection.adapter) for layer in projection.layers)
        self.a_parts, self.b_parts, scales = zip(*parts, strict=True)
        self.ranks = [len(a) for a in self.a_parts]
        rows = [a.new_full((len(a), 1), s) for a, s in zip(self.a_parts, scales, strict=True)]
        self.scale = torch.cat(rows) * (1 if self.gain is None else self.gain)
        self.a = torch.cat(self.a_parts) * self.scale
        self.b = torch.block_diag(*self.b_parts)
        frozen = torch.cat([_frozen(layer).weight for layer in projection.layers]).float()
        self.weight = (frozen if self.gain is None else frozen.mul_(self.gain)).addmm_(
            self.b, self.a
        )
        self._linear = prepared(self.weight)
        biases = [_frozen(layer).bias for layer in projection.layers]
        self.bias = None if biases[0] is None else torch.cat(biases).float()

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, known: Tensor | None = None
    ) -> Tensor:
        """If the result is already `known`, only its autograd graph is built."""
        if not torch.is_grad_enabled():
            return self.product(x, residual) if known is None else known
        y: Tensor = _MergedProduct.apply(self, x, residual, known, *self.a_parts, *self.b_parts)
        return y

    def product(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if residual is None:
            return self._linear(x, self.bias)
        return self._linear(x, residual if self.bias is None else residual + self.bias)


class _MergedProduct(torch.autograd.Function):
    """One product forward and one back. LoRA's gradients need only products of its low rank."""

    @staticmethod
    def forward(
        ctx: Any, merged: Merged, x: Tensor, residual: Tensor | None, known: Tensor | None, *_: Any
    ) -> Tensor:
        ctx.merged = merged
        ctx.save_for_backward(x)
        return merged.product(x, residual) if known is None else known

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        merged, (x,) = ctx.merged, ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_x = linear(grad_output, merged.weight.T) if ctx.needs_input_grad[1] else None
        grad_residual = grad_output if ctx.needs_input_grad[2] else None

        ranks = merged.ranks
        if not any(ranks):
            return None, grad_x, grad_residual, None, *[None] * (2 * len(ranks))
        grad_a = linear(linear(grad_output, merged.b.T).T, x.T).mul_(merged.scale)
        grad_b = linear(linear(x, merged.a).T, grad_output.T).T
        blocks = grad_b.split([len(b) for b in merged.b_parts])
        grad_bs = (block.split(ranks, dim=1)[i] for i, block in enumerate(blocks))
        return None, grad_x, grad_residual, None, *grad_a.split(ranks), *grad_bs
