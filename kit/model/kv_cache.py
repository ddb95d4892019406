"""Attention while decoding: one cache for each prompt, and one for each reply's own tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.model.decoder import Shape


@dataclass(frozen=True)
class _Visible:
    """What this step's tokens may attend to, in the layers that have one window."""

    prompt_mask: Tensor
    keys: Sequence[Tensor]  # by layer
    values: Sequence[Tensor]


class KVCache:
    """Attention for one new token of each reply.

    Replies lie in a grid of [prompts, replies to each], and a slot is a place in that grid.
    Replies that agree so far are one row for the model, so several slots may share a row.

    On a GPU, decoding is bound by the number of operations. So buffers and their views are made
    here once, and not in each layer. All is in fp32, as some models' scores overflow fp16.
    """

    def __init__(
        self,
        shape: Shape,
        prefilled: Sequence[Tensor],
        paths: Sequence[list[int]],
        width: int,
        limit: int,
    ) -> None:
        """`prefilled` has each layer's keys and values by node, and `paths` each prompt's nodes."""
        heads, kv_heads, size = shape.heads, shape.kv_heads, shape.head_size
        device, slots, group = prefilled[0].device, len(paths) * width, heads // kv_heads
        self.all_heads = heads + 2 * kv_heads

        nodes = pad_sequence([torch.tensor(path) for path in paths], batch_first=True).to(device)
        length, by_prompt, by_slot = nodes.shape[1], kv_heads * len(paths), kv_heads * slots
        prompts = [
            layer.index_select(1, nodes.flatten()).float().view(2, by_prompt, length, size)
            for layer in prefilled
        ]
        self.prompt_keys = [keys.mT for keys, _ in prompts]
        self.prompt_values = [values for _, values in prompts]
        ages = torch.tensor([len(path) for path in paths])[:, None] - torch.arange(length)
        self.ages = ages.repeat(kv_heads, 1)[:, None].to(device)  # at the first step; 0: padding

        def buffer(*sizes: int) -> Tensor:
            return torch.empty(sizes, device=device)

        self.replies = buffer(shape.layers, 2, by_slot, limit, size)
        # Queries and outputs are [kv heads, slots, heads for each, size]. Viewed by prompt, the
        # queries of a whole group are one matrix.
        self.inputs = buffer(slots * self.all_heads, size)
        queries, new = self.inputs.tensor_split([slots * heads])
        self.new = new.view(2, by_slot, size)
        self.queries = queries.view(by_prompt, -1, size), queries.view(by_slot, group, size)
        self.output = buffer(slots * heads, size)
        self.outputs = self.output.view(by_prompt, -1, size), self.output.view(by_slot, -1, size)
        scores = buffer(by_prompt, width * group, length)
        self.scores = scores, scores.view(by_slot, group, length)

        # Which slot and which of its row's heads each line of `inputs` comes from, and the reverse.
        grid = torch.arange(slots * self.all_heads).view(slots, -1)
        of_queries = grid[:, :heads].view(slots, kv_heads, group).transpose(0, 1)
        sources = torch.cat([of_queries.flatten(), grid[:, heads:].T.flatten()]).to(device)
        self.source_slot, self.source_head = sources // self.all_heads, sources % self.all_heads
        lines = torch.arange(slots * heads).view(kv_heads, slots, group).transpose(0, 1)
        self.lines_of_slot = lines.reshape(slots, heads).to(device)
        self.step = -1

    def advance(self, row_of_slot: Tensor, slot_of_row: Tensor) -> None:
        """Begin the next token, given each slot's row and one slot of each row."""
        self.step += 1
        rows = row_of_slot.index_select(0, self.source_slot)
        self.gather = self.source_head.add(rows, alpha=self.all_heads)
        self.scatter = self.lines_of_slot.index_select(0, slot_of_row).view(-1)
        self.newest = self.replies.select(3, self.step).unbind()
        self.visible: dict[int | None, _Visible] = {}

    def __call__(self, layer: int, qkv: Tensor, window: int | None) -> Tensor:
        if window not in self.visible:
            self.visible[window] = self._visible(window or 2**31)
        visible = self.visible[window]
        torch.index_select(qkv.flatten(0, 1), 0, self.gather, out=self.inputs)
        self.newest[layer].copy_(self.new)

        keys = self.prompt_keys[layer]
        torch.baddbmm(visible.prompt_mask, self.queries[0], keys, out=self.scores[0])
        own = torch.bmm(self.queries[1], visible.keys[layer])
        weights = torch.cat([self.scores[1], own], dim=2).softmax(-1)
        on_prompt, on_own = weights.split([keys.shape[2], own.shape[2]], dim=2)
        torch.bmm(on_own, visible.values[layer], out=self.outputs[1])
        self.outputs[0].baddbmm_(on_prompt.view_as(self.scores[0]), self.prompt_values[layer])
        return self.output.index_select(0, self.scatter).view(len(qkv), -1)

    def _visible(self, window: int) -> _Visible:
        hidden = (self.ages <= 0) | (self.ages >= window - self.step)
        keys, values = self.replies[:, :, :, max(self.step + 1 - window, 0) : self.step + 1].unbind(
            1
        )
        return _Visible(torch.where(hidden, -torch.inf, 0.0), keys.mT.unbind(), values.unbind())
