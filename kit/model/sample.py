"""Replies that are being drawn, kept on the device so that drawing a token never waits for it."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kit.model.tree import Tokens
from kit.model.untried import Start, untried
from kit.types import KitError, Sampling

Request = tuple[Tokens, int]  # a prompt, and the seed of one reply to it


class NotFinite(KitError):
    """The model's output has overflowed."""


@dataclass(frozen=True)
class Completion:
    ids: Tokens
    log_probs: Sequence[float]  # of each token, before any top_k, top_p or min_p
    entropies: Sequence[float]


class Replies:
    """A grid of `slots` for prompts, each with `width` cells for replies. No buffer ever moves.

    The model runs rows. Each live cell has one, which cells may share while their replies agree.
    """

    def __init__(
        self,
        slots: int,
        width: int,
        sampling: Sampling,
        stop: Collection[int],
        device: torch.device,
    ) -> None:
        self.width, self.sampling, self.device = width, sampling, device
        cells, limit = slots * width, sampling.max_new_tokens
        self.alive = torch.zeros(cells, dtype=torch.bool, device=device)
        self.lengths, self._limits, self.last, self.row_of_cell, self.cell_of_row = torch.zeros(
            5, cells, dtype=torch.long, device=device
        )
        # A cell that has ended may be run a little longer, and then writes past its end.
        self._uniforms = torch.ones(cells, limit + 1, device=device)
        self._drawn = torch.zeros(cells, limit + 1, 3, device=device)  # id, log-prob and entropy
        self._column = torch.arange(cells, device=device) % width
        self._stop = self.on_device(sorted(stop))
        self._rows_at_once = 64 if device.type == "cpu" else 256  # logits are large

    def on_device(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self.device)

    def begin(self, seeds: Mapping[int, int], limits: Sequence[int]) -> None:
        """Start replies in some cells. A reply depends on its seed, and not on its batch."""
        cells, limit = self.on_device([*seeds]), self.sampling.max_new_tokens
        self.alive.index_fill_(0, cells, True)
        self.lengths.index_fill_(0, cells, 0)
        self._limits.index_copy_(0, cells, self.on_device(limits))
        if self.sampling.temperature:
            streams = map(random.Random, seeds.values())
            uniforms = [[1 - stream.random() for _ in range(limit + 1)] for stream in streams]
            self._uniforms.index_copy_(0, cells, torch.tensor(uniforms).to(self.device))

    def assign(self, rows: Sequence[Sequence[int]]) -> None:
        """Give each row its cells. Any further rows, which only fill a batch, repeat the first."""
        row_of_cell, cell_of_row = [0] * len(self.alive), [rows[0][0]] * len(self.alive)
        for row, cells in enumerate(rows):
            cell_of_row[row] = cells[0]
            for cell in cells:
                row_of_cell[cell] = row
        both = self.on_device([row_of_cell, cell_of_row])
        self.row_of_cell.copy_(both[0])
        self.cell_of_row.copy_(both[1])

    def draw(
        self,
        hidden: Tensor,
        logits_of: Callable[[Tensor], Tensor],
        drawing: Tensor,
        starts: Sequence[Start] = (),
    ) -> None:
        """Add a token to each cell that is `drawing`, from its row of `hidden`.

        Only a retry needs to know the `starts` of the rows' replies.
        """
        width, at = self.width, self.lengths[:, None]
        slots = self.cell_of_row[: len(hidden)] // width
        uniforms = self._uniforms.gather(1, at).view(-1, width).index_select(0, slots)
        size = self._rows_at_once
        parts = (slice(first, first + size) for first in range(0, len(hidden), size))
        by_row = [self._inverted(logits_of(hidden[p]), uniforms[p], starts[p]) for p in parts]
        own = self.row_of_cell * width + self._column
        drawn = torch.cat(by_row).view(-1, 3).index_select(0, own)

        tokens = drawn[:, 0].long()
        self._drawn.scatter_(1, at[..., None].expand(-1, 1, 3), drawn[:, None])
        self.last.copy_(torch.where(drawing, tokens, self.last))
        self.lengths += drawing
        ends = (tokens[:, None] == self._stop).any(1) | ~drawn[:, 2].isfinite()
        self.alive &= ~(drawing & (ends | (self.lengths >= self._limits)))

    def _inverted(self, logits: Tensor, uniforms: Tensor, starts: Sequence[Start]) -> Tensor:
        """Invert each row's distribution at each cell of its slot: [rows, width, 3]."""
        sampling = self.sampling
        if sampling.temperature not in (0, 1):
            logits /= sampling.temperature
        log_probs, probs = logits.log_softmax(-1), logits.softmax(-1)  # faster than `exp`
        entropy = -torch.linalg.vecdot(probs, log_probs)[:, None].expand_as(uniforms)
        if sampling.temperature == 0:
            tokens = logits.argmax(-1, keepdim=True).expand_as(uniforms)
        else:
            kept = log_probs
            if sampling.top_k:
                kept = TopKLogitsWarper(sampling.top_k)(None, kept)
            if sampling.top_p < 1:
                kept = TopPLogitsWarper(sampling.top_p)(None, kept)
            if sampling.min_p:
                kept = MinPLogitsWarper(sampling.min_p)(None, kept)
            weights = probs if kept is log_probs else kept.exp()
            if sampling.retry:
                weights = untried(weights, sampling.retry, starts)
            cumulative = weights.cumsum(-1)
            tokens = torch.searchsorted(cumulative, cumulative[:, -1:] * uniforms)
            tokens.clamp_(max=logits.shape[1] - 1)  # if it is NaN
        return torch.stack([tokens.float(), log_probs.gather(1, tokens), entropy], dim=2)

    def look(self) -> list[list[int]]:
        """Wait for the device, and return whether each cell is alive, its last token and length."""
        return torch.stack([self.alive, self.last, self.lengths]).tolist()

    def read(self, lengths: Mapping[int, int]) -> list[Completion]:
        """Return the replies in some cells, given their lengths."""
        longest = self._drawn[:, : max(lengths.values())]
        rows = longest.index_select(0, self.on_device([*lengths])).mT.tolist()
        completions = [
            Completion(tuple(map(int, ids[:n])), log_probs[:n], entropies[:n])
            for (ids, log_probs, entropies), n in zip(rows, lengths.values(), strict=True)
        ]
        if not all(math.isfinite(sum(completion.entropies)) for completion in completions):
            raise NotFinite(
                "The model's output isn't finite. Lower the learning rate, or in fp16 load the "
                'model with precision="fp32".'
            )
        return completions
