"""Saves each projection's output while decoding, so that scoring the same replies can reuse it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from kit.model.decoder import Project, apply
from kit.model.linear import Merged
from kit.model.tree import Pair, Tree, inputs_of

_STEPS_AT_ONCE = 16


class ActivationCache:
    """Rows are numbered in the order in which they were decoded. The cache can be used once."""

    def __init__(self, most_rows: int) -> None:
        self.rows: dict[Pair, list[int]] = {}  # the rows of each reply's tokens
        self._most_rows = most_rows
        self._recent: dict[Merged, list[Tensor]] = defaultdict(list)  # a tensor for each step
        self._buffers: dict[Merged, Tensor] = {}
        self._filled: dict[Merged, int] = defaultdict(int)

    def record(self, projection: Merged, x: Tensor, residual: Tensor | None) -> Tensor:
        self._recent[projection].append(y := projection(x, residual))
        if len(self._recent[projection]) == _STEPS_AT_ONCE:
            self._flush(projection)
        return y

    def _flush(self, projection: Merged) -> None:
        """Move recent outputs to one buffer, as thousands of small ones would fragment memory."""
        if recent := self._recent.pop(projection, None):
            if projection not in self._buffers:
                self._buffers[projection] = recent[0].new_empty(self._most_rows, recent[0].shape[1])
            start, end = self._filled[projection], self._filled[projection] + sum(map(len, recent))
            torch.cat(recent, out=self._buffers[projection][start:end])
            self._filled[projection] = end

    def replay(self, pairs: Sequence[Pair], tree: Tree, start: int) -> Project:
        """Return what gives the outputs for a tree's nodes from `start` on, if all were decoded."""
        row_of: dict[int, int] = {}
        for pair in pairs:
            nodes = tree.paths[inputs_of(pair)][len(pair[0]) :]
            row_of.update(zip(nodes, self.rows.get(pair, ()), strict=False))
        rows = [row_of.get(node) for node in range(start, len(tree))]
        if not rows or None in rows:
            return apply
        order = torch.tensor(rows)

        def project(projection: Merged, x: Tensor, residual: Tensor | None) -> Tensor:
            self._flush(projection)
            known = self._buffers.pop(projection).index_select(0, order.to(x.device))
            return projection(x, residual, known)

        return project
