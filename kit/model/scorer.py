"""The scores of replies, and their gradient, in batches that are sized by tokens.

A reply's scores are [tokens, 2]: each token's log-probability, and the entropy of the distribution
that it came from.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.model import adapter
from kit.model.batching import Budget
from kit.model.engine import Engine, Work
from kit.model.plain import PlainEngine
from kit.model.score import Entropy
from kit.model.tree import Pair, Tree, inputs_of

# In fp16 small gradients would vanish, so the largest weight is scaled to the first of these that
# doesn't overflow. Unlike torch's GradScaler, which skips such a step, this tries it again.
_LARGEST_WEIGHTS = (2.0**3, 2.0**-2, 2.0**-7)


class Scorer:
    """With `checkpointing`, a reply that outgrows the budget has its activations recomputed."""

    def __init__(self, model: Any, engine: Engine | PlainEngine, budget: Budget) -> None:
        self.engine, self.budget, self.checkpointing = engine, budget, False
        self.parameters = list(adapter.parameters(model).values())

    @torch.no_grad()
    def score(self, pairs: Iterable[Pair], temperature: float = 1.0) -> dict[Pair, Tensor]:
        """Score replies under whichever of the model's adapters is active, if any is."""
        distinct = sorted(set(pairs))

        def work() -> dict[Pair, Tensor]:
            return {
                pair: row[: len(pair[1])]
                for some in self._batches(distinct)
                for pair, row in zip(
                    some, self.engine.scores(some, temperature, entropy="value"), strict=True
                )
            }

        return self.budget.within(work)

    @torch.enable_grad()
    def gradient(
        self,
        weights: Mapping[Pair, Tensor],
        temperature: float = 1.0,
        reusable: list[Work] | None = None,
    ) -> tuple[Tensor, float]:
        """Return the gradient of the weighted sum of replies' scores, as one row, and that sum.

        Work from sampling is popped from `reusable`, so that its memory is freed once it is used.
        """
        if reusable and not self._worth_reusing(reusable[0], weights):
            reusable.clear()
        scales: Iterable[float] = [1.0]
        if self.engine.dtype == torch.float16 and weights:
            largest = float(torch.cat([*weights.values()]).abs().max())
            scales = (size * 2.0 ** -math.frexp(largest)[1] for size in _LARGEST_WEIGHTS)
        for scale in scales:
            work = partial(self._backward, weights, scale, temperature, reusable or [])
            gradient, total = self.budget.within(work)
            if gradient.isfinite().all():
                break
        return gradient, total

    def by_parameter(self, gradient: Tensor) -> list[Tensor]:
        parts = gradient.split([parameter.numel() for parameter in self.parameters])
        return [part.view_as(p) for part, p in zip(parts, self.parameters, strict=True)]

    def _backward(
        self, weights: Mapping[Pair, Tensor], scale: float, temperature: float, reusable: list[Work]
    ) -> tuple[Tensor, float]:
        device = self.engine.device
        gradient = torch.zeros(sum(p.numel() for p in self.parameters), device=device)
        total = torch.zeros((), device=device)
        for some in self._batches(sorted(weights)):
            factors = pad_sequence([weights[pair] for pair in some], batch_first=True).to(device)
            entropy: Entropy = "gradient" if factors[..., 1].any() else "none"
            recompute = self.checkpointing and len(inputs_of(some[0])) > self.budget.tokens
            work = reusable.pop() if reusable else None
            part = (self.engine.scores(some, temperature, work, recompute, entropy) * factors).sum()
            parts = torch.autograd.grad(part * scale, self.parameters, materialize_grads=True)
            gradient += torch.cat([one.flatten() for one in parts])
            total += part.detach()
        return gradient / scale, float(total)

    def _batches(self, pairs: list[Pair]) -> Iterator[list[Pair]]:
        for batch in self.engine.batches([*map(inputs_of, pairs)], self.budget.tokens):
            yield pairs[batch.start : batch.stop]

    def _worth_reusing(self, work: Work, pairs: Iterable[Pair]) -> bool:
        """Going back through all the sampled prompts pays only if most of them are still needed."""
        needed = len(Tree().add(prompt for prompt, _ in pairs))
        fits = len(work.prompts.tree.copy().add(map(inputs_of, pairs))) <= self.budget.tokens
        return fits and needed >= 0.55 * len(work.prompts.tree)
