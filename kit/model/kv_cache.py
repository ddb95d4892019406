"""Attention while decoding. What is shared is kept once: all prompts' start, and each prompt."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.model.decode import Grid
from kit.model.decoder import Shape
from kit.model.sample import Replies


class KVCache:
    """Attention for one new token of each row, as `Replies` lays rows out.

    A row's queries are in lines, one for each head of keys. To meet a prompt's keys, the lines are
    put in the grid's order, where those of a whole slot make one matrix.
    """

    def __init__(self, shape: Shape, grid: Grid, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.grid, self.dtype, self.device = shape, grid, dtype, device
        heads, size, cells = shape.kv_heads, shape.head_size, grid.slots * grid.width

        def buffer(*sizes: int) -> Tensor:
            return torch.empty(shape.layers, 2, *sizes, size, dtype=dtype, device=device)

        self.common = buffer(heads, grid.common)
        self.prompts = buffer(heads, grid.slots, grid.longest)
        self.own = buffer(cells, heads, grid.limit)
        self._own_lines = self.own.view(shape.layers, -1, size).unbind()
        self._cleared = 0  # how much of `own` is finite. Even a hidden NaN would spread.
        self._prompt_lengths = torch.zeros(grid.slots, dtype=torch.long, device=device)
        self._heads = torch.arange(heads, device=device)
        self._shared = [
            [(keys.mT, values) for keys, values in part.unbind()]
            for part in (self.common, self.prompts.flatten(2, 3))
            if part.shape[3]
        ]

    def admit(
        self, slots: Sequence[int], paths: Sequence[list[int]], cache: Sequence[Tensor]
    ) -> None:
        """Fill slots from a tree that has been run, in which `paths` are their prompts' nodes."""
        common, at = self.grid.common, torch.tensor(slots).to(self.device)
        rests = [torch.tensor(path[common:]) for path in paths]
        nodes = pad_sequence([*rests, torch.zeros(self.grid.longest).long()], batch_first=True)[:-1]
        first, nodes = torch.tensor(paths[0][:common]).long().to(self.device), nodes.to(self.device)
        self._prompt_lengths.index_copy_(0, at, torch.tensor([*map(len, rests)]).to(self.device))
        for start, prompts, layer in zip(self.common, self.prompts, cache, strict=True):
            start.flatten(0, 1).copy_(layer.index_select(1, first))
            found = layer.index_select(1, nodes.flatten()).unflatten(1, nodes.shape)
            prompts.flatten(0, 1).index_copy_(1, at, found)

    def arrange(self, parents: Sequence[int], length: int) -> None:
        if moves := [(row, p) for row, p in enumerate(parents) if 0 <= p != row]:
            to, source = torch.tensor(moves).T.to(self.device)
            for layer in self.own[..., : self._cleared, :]:
                layer.index_copy_(1, to, layer.index_select(1, source))
        if length > self._cleared:
            self.own[..., self._cleared : length, :].zero_()
            self._cleared = length

    def begin(self, replies: Replies, rows: int, length: int) -> Tensor:
        """Begin a token, and return each row's position."""
        grid, heads, cells = self.grid, self.shape.kv_heads, len(replies.alive)
        cell = replies.cell_of_row[:rows]
        newest = replies.lengths.index_select(0, cell)[:, None] - 1
        prompt = self._prompt_lengths.index_select(0, cell // grid.width)[:, None]
        self._to_grid = (replies.row_of_cell * heads + self._heads[:, None]).flatten()
        self._to_rows = (cell[:, None] + self._heads * cells).flatten()
        # The new keys and values go to lines of `own`, in the order [rows, keys or values, heads].
        lines = torch.arange(rows, device=self.device)[:, None] * heads + self._heads
        self._lines = (torch.cat([lines, lines + cells * heads], 1) * grid.limit + newest).flatten()
        keys, values = self.own[:, :, :rows, :, :length].flatten(2, 3).unbind(1)
        self._keys, self._values = keys.mT.unbind(), values.unbind()

        # How long ago each key came, in the order common, prompt, own. Below 0, there is none.
        position = grid.common + prompt + newest
        shared = torch.arange(grid.common + grid.longest, device=self.device)
        before = torch.where(shared < grid.common + prompt, position - shared, -1)
        self._ages = torch.cat([before, newest - torch.arange(length, device=self.device)], 1)
        self._masks: dict[int | None, Tensor] = {}
        return torch.flatten(position)

    def __call__(self, layer: int, qkv: Tensor, window: int | None) -> Tensor:
        shape, rows, size = self.shape, qkv.shape[0], self.shape.head_size
        if window not in self._masks:
            visible = (self._ages >= 0) & (self._ages < (window or 2**31))
            mask = torch.where(visible, 0.0, -torch.inf).repeat(1, shape.kv_heads)
            self._masks[window] = mask.view(rows * shape.kv_heads, 1, -1)
        queries, new = qkv.to(self.dtype).split_with_sizes([shape.heads, 2 * shape.kv_heads], 1)
        self._own_lines[layer].index_copy_(0, self._lines, new.reshape(-1, size))
        keys, values = self._keys[layer], self._values[layer]
        queries = queries.reshape(values.shape[0], -1, size)
        in_grid, shared = queries.index_select(0, self._to_grid), [s[layer] for s in self._shared]
        lines = in_grid.shape[:2]

        def by_row(part: Tensor) -> Tensor:
            return part.view(*lines, -1).index_select(0, self._to_rows)

        parts = [by_row(_scores(in_grid.view(k.shape[0], -1, size), k)) for k, _ in shared]
        parts.append(_scores(queries, keys))
        weights = torch.cat(parts, 2).add_(self._masks[window]).softmax(-1).to(self.dtype)
        *on_shared, on_own = weights.split_with_sizes([part.shape[2] for part in parts], 2)
        output = torch.bmm(on_own, values)
        for some, (_, v) in zip(on_shared, shared, strict=True):
            some = some.index_select(0, self._to_grid).view(v.shape[0], -1, v.shape[1])
            output += by_row(torch.bmm(some, v))
        return output.view(rows, -1)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Some models' scores are too large for half precision, so a card gives them in fp32."""
    if queries.is_cuda and queries.dtype != torch.float32:
        return torch.bmm(queries, keys, out_dtype=torch.float32)
    return torch.bmm(queries, keys).float()
