"""Attention over a prefix tree, for running prompts and for scoring."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kit.model.decoder import Decoder
from kit.model.linear import linear, uses_onednn
from kit.model.tree import Tree

# Some neighbouring nodes, the nodes that any of them attends to, and the mask between the two.
Block = tuple[slice, Tensor, Tensor]


class TreeAttention:
    """Lets each node from `start` on attend to its ancestors, a block of nodes at a time.

    One mask over all nodes would cost the square of their number. `past` has each layer's keys and
    values for the nodes before `start`, as [heads of k and v, nodes, head size], and `cache`
    receives those of all nodes.
    """

    def __init__(self, tree: Tree, start: int, past: Sequence[Tensor], decoder: Decoder) -> None:
        self.tree, self.start, self.past, self.decoder = tree, start, past, decoder
        self.cache: dict[int, Tensor] = {}
        self.blocks: dict[int | None, list[Block]] = {}  # by window

    def __call__(self, layer: int, qkv: Tensor, window: int | None) -> Tensor:
        shape, qkv = self.decoder.shape, qkv.to(self.decoder.dtype)
        q, kv = qkv.split([shape.heads, 2 * shape.kv_heads], dim=1)
        kv = self.cache[layer] = torch.cat([*self.past[layer : layer + 1], kv.transpose(0, 1)], 1)
        if window not in self.blocks:
            self.blocks[window] = list(self._blocks(window or 2**31))
        # Heads that share keys are folded into the query length, which every kernel supports:
        # [kv heads, nodes, heads for each, head size]
        q = q.unflatten(1, (shape.kv_heads, -1)).transpose(0, 1).contiguous()
        attend = _OneDnnAttention.apply if uses_onednn(q) else _attend
        output: Tensor = attend(q, kv, self.blocks[window])
        return output.transpose(0, 1).flatten(1)

    def _blocks(self, window: int) -> Iterator[Block]:
        tree, device, shape = self.tree, self.decoder.device, self.decoder.shape
        size = 1024 if device.type != "cpu" else 256 if max(tree.positions) > 400 else 128
        paths, positions = list(tree.paths.values()), torch.tensor(tree.positions)
        for first in range(self.start, len(tree), size):
            nodes = slice(first, first + size)
            owners, owner_of = torch.tensor(tree.owners[nodes]).unique(return_inverse=True)
            on_path = torch.zeros(len(owners), len(tree), dtype=torch.bool)
            for row, owner in zip(on_path, owners.tolist(), strict=True):
                row[torch.tensor(paths[owner])] = True
            distance = positions[nodes, None] - positions
            visible = on_path[owner_of] & (distance >= 0) & (distance < window)
            ancestors = visible.any(0).nonzero()[:, 0]
            mask = torch.where(visible[:, ancestors].to(device), 0, -torch.inf)
            mask = mask.to(self.decoder.dtype).repeat_interleave(shape.heads // shape.kv_heads, 0)
            yield slice(first - self.start, nodes.stop - self.start), ancestors.to(device), mask


def _attend(q: Tensor, kv: Tensor, blocks: Sequence[Block]) -> Tensor:
    outputs = []
    for nodes, ancestors, mask in blocks:
        queries = q[None, :, nodes].flatten(2, 3)
        keys, values = kv.index_select(1, ancestors)[None].chunk(2, dim=1)
        outputs.append(scaled_dot_product_attention(queries, keys, values, mask, scale=1.0))
    return torch.cat(outputs, dim=2).reshape(q.shape)


class _OneDnnAttention(torch.autograd.Function):
    """`_attend` through `linear`, which on an AMD CPU is up to twice as fast as torch's kernel."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, blocks: Sequence[Block]) -> Tensor:
        ctx.save_for_backward(q, kv)
        ctx.blocks, output = blocks, torch.empty_like(q)
        for nodes, ancestors, mask in blocks:
            keys, values = kv.index_select(1, ancestors).chunk(2)
            for head, (k, v) in enumerate(zip(keys, values, strict=True)):
                weights = linear(q[head, nodes].flatten(0, 1), k, mask).softmax(-1)
                output[head, nodes].flatten(0, 1).copy_(linear(weights, v.T))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        (q, kv), grad_output = ctx.saved_tensors, grad_output.contiguous()
        grad_q, grad_kv = torch.empty_like(q), torch.zeros_like(kv)
        for nodes, ancestors, mask in ctx.blocks:
            keys, values = kv.index_select(1, ancestors).chunk(2)
            grad_k, grad_v = [], []
            for head, (k, v) in enumerate(zip(keys, values, strict=True)):
                queries, grad = (x[head, nodes].flatten(0, 1) for x in (q, grad_output))
                weights = linear(queries, k, mask).softmax(-1)
                grad_scores = torch._softmax_backward_data(linear(grad, v), weights, -1, q.dtype)
                grad_q[head, nodes].flatten(0, 1).copy_(linear(grad_scores, k.T))
                grad_k.append(linear(queries.T, grad_scores.T).T)
                grad_v.append(linear(grad.T, weights.T).T)
            grad_kv.index_add_(1, ancestors, torch.stack(grad_k + grad_v))
        return grad_q, grad_kv, None
