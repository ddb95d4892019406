"""Attention over a prefix tree, for running prompts and for scoring."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from kit.model.decoder import Decoder
from kit.model.products import linear, uses_onednn
from kit.model.tree import Tree

# Along paths up to this long, masks are kept for all layers. Past it, they would grow with the
# square of a path's length, so each is made when it is needed.
_SHORT = 2048


@dataclass
class Block:
    """Some neighbouring nodes, and the `ancestors` that any of them attends to."""

    nodes: slice
    ancestors: Tensor
    on_path: Tensor  # [paths through the nodes, ancestors], or [1, 1] if there is one path
    paths: Tensor  # of each query
    positions: tuple[Tensor, Tensor]  # of the queries and of the ancestors
    window: int
    kept: Tensor | None = None

    def mask(self, dtype: torch.dtype) -> Tensor:
        if self.kept is not None:
            return self.kept
        own, theirs = self.positions[0][:, None], self.positions[1]
        visible = self.on_path[self.paths] & (theirs <= own) & (theirs > own - self.window)
        return torch.where(visible, 0, -torch.inf).to(dtype)

    def lines(self, x: Tensor) -> Tensor:
        """Return its part of the queries or outputs as [1, kv heads, lines, head size]."""
        return x[None, :, self.nodes].flatten(2, 3)

    def keys_and_values(self, kv: Tensor) -> Sequence[Tensor]:
        return kv.index_select(1, self.ancestors)[None].chunk(2, dim=1)

    def attend(self, q: Tensor, kv: Tensor) -> Tensor:
        keys, values = self.keys_and_values(kv)
        mask = self.mask(q.dtype)
        return scaled_dot_product_attention(self.lines(q), keys, values, mask, scale=1.0)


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
        kv = torch.cat([*self.past[layer : layer + 1], kv.transpose(0, 1)], 1)
        self.cache.setdefault(layer, kv)  # a recomputed one would keep its layer's activations
        if window not in self.blocks:
            self.blocks[window] = list(self._blocks(window or 2**31))
        # Heads that share keys are folded into the query length, which every kernel supports:
        # [kv heads, nodes, heads for each, head size]
        q = q.unflatten(1, (shape.kv_heads, -1)).transpose(0, 1).contiguous()
        on_cpu = _OneDnnAttention.apply if uses_onednn(q) else _FlashAttention.apply
        attend = on_cpu if q.is_cpu and q.dtype == torch.float32 else _attend
        output: Tensor = attend(q, kv, self.blocks[window])
        return output.transpose(0, 1).flatten(1)

    def _blocks(self, window: int) -> Iterator[Block]:
        tree, device, shape = self.tree, self.decoder.device, self.decoder.shape
        paths, longest = list(tree.paths.values()), max(tree.positions)
        size = 1024 if device.type != "cpu" else 128 if longest > 400 else 64
        nodes_of = cache(lambda owner: torch.tensor(paths[owner]).to(device))
        places = torch.arange(longest + 1).to(device)

        def by_query(values: Tensor) -> Tensor:
            return values.repeat_interleave(shape.heads // shape.kv_heads).to(device)

        for first in range(self.start, len(tree), size):
            # Only the paths through a block's nodes are looked at, so the work follows the tokens.
            end, own = first + size, tree.positions[first : first + size]
            owners, owner_of = torch.tensor(tree.owners[first:end]).unique(return_inverse=True)
            seen = slice(max(min(own) - window + 1, 0), max(own) + 1)
            if len(owners) == 1:  # views, which the blocks of a long reply can share
                ancestors, theirs = nodes_of(int(owners))[seen], places[seen]
                on_path = torch.ones(1, 1, dtype=torch.bool, device=device)
            else:
                found = _ancestors(tree, [paths[i][seen] for i in owners.tolist()], end)
                ancestors, theirs, on_path = (part.to(device) for part in found)
            block = Block(
                slice(first - self.start, end - self.start),
                ancestors,
                on_path,
                by_query(owner_of),
                (by_query(torch.tensor(own)), theirs),
                window,
            )
            block.kept = block.mask(self.decoder.dtype) if max(own) < _SHORT else None
            yield block


def _ancestors(tree: Tree, paths: list[list[int]], end: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the paths' nodes before `end`, their positions, and which are on each path."""
    nodes, columns = torch.tensor([*chain(*paths)]).unique(return_inverse=True)
    on_path = torch.zeros(len(paths), len(nodes), dtype=torch.bool)
    lengths = torch.tensor([*map(len, paths)])
    on_path[torch.arange(len(paths)).repeat_interleave(lengths), columns] = True
    earlier = nodes < end
    positions = torch.tensor([tree.positions[node] for node in nodes[earlier].tolist()])
    return nodes[earlier], positions, on_path[:, earlier]


def _attend(q: Tensor, kv: Tensor, blocks: Sequence[Block]) -> Tensor:
    outputs = [
        checkpoint(b.attend, q, kv, use_reentrant=False) if b.kept is None else b.attend(q, kv)
        for b in blocks
    ]
    return torch.cat(outputs, dim=2).reshape(q.shape)


class _FlashAttention(torch.autograd.Function):
    """`_attend` on a CPU, without a gradient of all nodes for each block."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, blocks: Sequence[Block]) -> Tensor:
        ctx.blocks, ctx.totals, output = blocks, [], torch.empty_like(q)
        for block in blocks:
            part, totals = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                block.lines(q), *block.keys_and_values(kv), attn_mask=block.mask(q.dtype), scale=1.0
            )
            block.lines(output).copy_(part)
            ctx.totals.append(totals)
        ctx.save_for_backward(q, kv, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        (q, kv, output), grad_output = ctx.saved_tensors, grad_output.contiguous()
        grad_q, grad_kv = torch.empty_like(q), torch.zeros_like(kv)
        for block, totals in zip(ctx.blocks, ctx.totals, strict=True):
            inputs = block.lines(grad_output), block.lines(q), *block.keys_and_values(kv)
            of_q, *of_kv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs,
                block.lines(output),
                totals,
                0,
                False,
                attn_mask=block.mask(q.dtype),
                scale=1,
            )
            block.lines(grad_q).copy_(of_q)
            grad_kv.index_add_(1, block.ancestors, torch.cat(of_kv, dim=1)[0])
        return grad_q, grad_kv, None


class _OneDnnAttention(torch.autograd.Function):
    """The same through `linear`. With AVX-512 on an AMD CPU, that is up to twice as fast."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, blocks: Sequence[Block]) -> Tensor:
        ctx.save_for_backward(q, kv)
        ctx.blocks, output = blocks, torch.empty_like(q)
        for block in blocks:
            parts = block.lines(q), *block.keys_and_values(kv), block.lines(output)
            mask = block.mask(q.dtype)
            for queries, k, v, out in zip(*(part[0] for part in parts), strict=True):
                out.copy_(linear(linear(queries, k, mask).softmax(-1), v.T))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        (q, kv), grad_output = ctx.saved_tensors, grad_output.contiguous()
        grad_q, grad_kv = torch.empty_like(q), torch.zeros_like(kv)
        for block in ctx.blocks:
            parts = *map(block.lines, (q, grad_output, grad_q)), *block.keys_and_values(kv)
            mask, grad_k, grad_v = block.mask(q.dtype), [], []
            for queries, grad, of_q, k, v in zip(*(part[0] for part in parts), strict=True):
                weights = linear(queries, k, mask).softmax(-1)
                grad_scores = torch._softmax_backward_data(linear(grad, v), weights, -1, q.dtype)
                of_q.copy_(linear(grad_scores, k.T))
                grad_k.append(linear(queries.T, grad_scores.T).T)
                grad_v.append(linear(grad.T, weights.T).T)
            grad_kv.index_add_(1, block.ancestors, torch.stack(grad_k + grad_v))
        return grad_q, grad_kv, None
