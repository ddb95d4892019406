"""A layer's linear projections with their LoRA, which are most of a step's arithmetic.

Projections that read the same input, such as those of queries, keys and values, are joined into
one. The gain of the norm before them is part of it, and so is the residual added after it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kit.model.products import Product, compact, linear, prepared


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
    # Mixed precision leaves weights in fp32. On a CPU, Unsloth leaves just the biases so.
    has_fp32 = any(p is not None and p.dtype == torch.float32 for p in (frozen.weight, frozen.bias))
    with torch.autocast(x.device.type, x.dtype) if has_fp32 and x.itemsize < 4 else nullcontext():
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

    def frozen(self) -> tuple[Tensor, Tensor | None]:
        """Return a copy of the frozen layers as one matrix in fp32, and their bias."""
        bases = [_frozen(layer) for layer in self.layers]
        bias = None if bases[0].bias is None else torch.cat([b.bias for b in bases]).float()
        return torch.cat([base.weight for base in bases]).float(), bias

    @cached_property
    def compact(self) -> Product | None:
        return compact(self.frozen()[0])


def merged(projection: Projection) -> Callable[[Tensor, Tensor | None], Tensor]:
    return Merged(projection) if projection.dtype == torch.float32 else _for_sampling(projection)


@torch.no_grad()
def _for_sampling(projection: Projection) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Merge in half precision. That rounds small updates away, which the update corrects for."""
    (weight, bias), gain, dtype = projection.frozen(), projection.gain, projection.dtype
    loras = [_lora(layer, projection.adapter) for layer in projection.layers]
    for rows, (a, b, scale) in zip(weight.split([len(b) for _, b, _ in loras]), loras, strict=True):
        rows.addmm_(b, a, alpha=scale)
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)

    def project(x: Tensor, residual: Tensor | None) -> Tensor:
        y = functional.linear((x if gain is None else x * gain).to(dtype), weight, bias)
        return y if residual is None else residual + y

    return project


class Merged:
    """A projection as one fp32 matrix, with the adapter's present weights merged into it."""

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
        frozen, self.bias = projection.frozen()
        frozen = frozen if self.gain is None else frozen.mul_(self.gain)
        self.weight = frozen.addmm_(self.b, self.a)
        base, gain, a, b = projection.compact, self.gain, self.a.T, self.b.T

        def unmerged(x: Tensor) -> Tensor:
            assert base
            return base(x if gain is None else x * gain).addmm_(x.mm(a), b)

        self._linear = prepared(self.weight, base and unmerged)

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
