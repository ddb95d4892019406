"""Batches sized by tokens, which shrink when memory runs out."""

from __future__ import annotations

import gc
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from kit.model.tree import Tokens, Tree
from kit.types import KitError

T = TypeVar("T")


def packed(sequences: Sequence[Tokens], budget: int) -> Iterator[range]:
    """Cut sequences into runs whose trees fit the budget."""
    start, tree = 0, Tree()
    for i, sequence in enumerate(sequences):
        if len(tree.add([sequence])) > budget and i > start:
            yield range(start, i)
            start, tree = i, Tree().add([sequence])
    if sequences:
        yield range(start, len(sequences))


def greedy(items: Sequence[T], size: Callable[[Sequence[T]], int], budget: int) -> Iterator[range]:
    """Cut items into runs whose size fits the budget."""
    start = 0
    while start < len(items):
        ends = range(start + 2, min(start + budget, len(items)) + 1)
        end = start + 1 + bisect(ends, budget, key=lambda end: size(items[start:end]))
        yield range(start, end)
        start = end


@dataclass
class Budget:
    """The most tokens that fit in memory.

    `tokens` go through one backward pass, or `checkpointed` do if its activations are recomputed.
    While replies are drawn, `cached` tokens may have their keys and values kept.
    """

    tokens: int
    checkpointed: int
    cached: int

    @property
    def grid(self) -> int:
        """The part of `cached` for replies being drawn. The rest is for prompts being run."""
        return self.cached * 3 // 4

    def within(self, work: Callable[[], T], sampling: bool = False) -> T:
        """Do work that sizes its batches by this, from its start again if memory runs out."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                signs = ("out of memory", "can't allocate memory")
                if isinstance(error, RuntimeError) and not any(s in str(error) for s in signs):
                    raise
            if (self.cached if sampling else self.tokens) <= 32:
                raise KitError(
                    "Memory ran out even for one reply at a time. Use a smaller model, "
                    "load_in_4bit=True or fewer max_new_tokens."
                )
            if sampling:
                self.cached //= 2
                print(f"Memory ran out, so sampling's cache is halved to {self.cached} tokens.")
            else:
                self.tokens, self.checkpointed = self.tokens // 2, self.checkpointed // 2
                print(f"Memory ran out, so batches are halved to {self.tokens} tokens.")
            gc.collect()
            torch.cuda.empty_cache()
