"""The scores of replies, and their gradient, in batches that are sized by tokens.

A reply's scores are [tokens, 2]: each token's log-probability, and the entropy of the distribution
that it came from.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.model import adapter
from kit.model.batching import Budget
from kit.model.engine import Engine, Work
from kit.model.general import GeneralEngine
from kit.model.score import Entropy
from kit.model.shards import jointly
from kit.model.tree import Pair, Tree, inputs_of

# In fp16 small gradients would vanish, so the largest weight is scaled to the first of these that
# doesn't overflow. Unlike torch's GradScaler, which skips such a step, this tries it again.
_LARGEST_WEIGHTS = (2.0**3, 2.0**-2, 2.0**-7)
_MOST_RATIO = 2.0


class Scorer:
    """A reply that outgrows the budget has its activations recomputed, to fit.

    With `checkpointing`, so do larger batches, where that is less work than running prompts again.
    """

    def __init__(self, model: Any, engine: Engine | GeneralEngine, budget: Budget) -> None:
        self.engine, self.budget, self.checkpointing = engine, budget, False
        self.gaps: list[Tensor] = []  # between sampled log-probabilities and the last gradient's
        self.parameters = list(adapter.parameters(model).values())

    @jointly
    @torch.no_grad()
    def score(self, pairs: Iterable[Pair], temperature: float = 1.0) -> dict[Pair, Tensor]:
        """Score replies under whichever of the model's adapters is active, if any is."""
        distinct = sorted(set(pairs))

        def work() -> dict[Pair, Tensor]:
            return {
                pair: row[: len(pair[1])]
                for some in self._batches(distinct, self.budget.tokens)
                for pair, row in zip(
                    some, self.engine.scores(some, temperature, entropy="value"), strict=True
                )
            }

        return self.budget.within(work)

    @jointly
    @torch.enable_grad()
    def gradient(
        self,
        weights: Mapping[Pair, Tensor],
        temperature: float = 1.0,
        reusable: list[Work] | None = None,
        sampled: Mapping[Pair, Tensor] | None = None,
    ) -> tuple[Tensor, float]:
        """Return the gradient of the weighted sum of replies' scores, as one row, and that sum.

        Work from sampling is popped from `reusable`, so that its memory is freed once it is used.
        Each token of a reply whose `sampled` scores are given is weighed by how much likelier it is
        here than it was there, up to a limit.
        """
        if reusable and not self._worth_reusing(reusable[0], weights):
            reusable.clear()
        scales: Iterable[float] = [1.0]
        if self.engine.dtype == torch.float16 and weights:
            largest = float(torch.cat([*weights.values()]).abs().max())
            scales = (size * 2.0 ** -math.frexp(largest)[1] for size in _LARGEST_WEIGHTS)
        for scale in scales:
            work = partial(
                self._backward, weights, scale, temperature, reusable or [], sampled or {}
            )
            gradient, total = self.budget.within(work)
            if gradient.isfinite().all():
                break
        return gradient, total

    def by_parameter(self, gradient: Tensor) -> list[Tensor]:
        parts = gradient.split([parameter.numel() for parameter in self.parameters])
        return [part.view_as(p) for part, p in zip(parts, self.parameters, strict=True)]

    def _backward(
        self,
        weights: Mapping[Pair, Tensor],
        scale: float,
        temperature: float,
        reusable: list[Work],
        sampled: Mapping[Pair, Tensor],
    ) -> tuple[Tensor, float]:
        device = self.engine.device
        gradient = torch.zeros(sum(p.numel() for p in self.parameters), device=device)
        total = torch.zeros((), device=device)
        self.gaps = []
        for some in self.batches_for_backward(sorted(weights)):
            factors = pad_sequence([weights[pair] for pair in some], batch_first=True).to(device)
            entropy: Entropy = "gradient" if factors[..., 1].any() else "none"
            work = reusable.pop() if reusable else None
            scores = self.scores_with_graph(some, temperature, work, entropy)
            if sampled:
                drawn = [sampled.get(pair, weights[pair] * torch.nan)[:, 0] for pair in some]
                gap = scores[..., 0].detach() - pad_sequence(drawn, batch_first=True).to(device)
                counts = (factors[..., 0] != 0) & ~gap.isnan()
                factors = factors * (gap.where(counts, 0).exp().clamp(max=_MOST_RATIO))[..., None]
                self.gaps.append(gap[counts].abs())
            part = (scores * factors).sum()
            parts = torch.autograd.grad(part * scale, self.parameters, materialize_grads=True)
            gradient += torch.cat([one.flatten() for one in parts])
            total += part.detach()
        return gradient / scale, float(total)

    def scores_with_graph(
        self,
        pairs: list[Pair],
        temperature: float = 1.0,
        work: Work | None = None,
        entropy: Entropy = "none",
    ) -> Tensor:
        recompute = self.engine.size(pairs) > self.budget.tokens
        return self.engine.scores(pairs, temperature, work, recompute, entropy)

    def _batches(self, pairs: list[Pair], tokens: int) -> list[list[Pair]]:
        return [pairs[b.start : b.stop] for b in self.engine.batches(pairs, tokens)]

    def batches_for_backward(self, pairs: list[Pair]) -> list[list[Pair]]:
        usual = self._batches(pairs, self.budget.tokens)
        if not self.checkpointing or len(usual) < 2:
            return usual

        def passes(batches: list[list[Pair]]) -> int:
            return sum(
                n * (3 if n > self.budget.tokens else 2) for n in map(self.engine.size, batches)
            )

        return min(usual, self._batches(pairs, self.budget.checkpointed), key=passes)

    def _worth_reusing(self, work: Work, pairs: Iterable[Pair]) -> bool:
        """Going back through all the sampled prompts pays only if most of them are still needed."""
        needed = len(Tree().add(prompt for prompt, _ in pairs))
        fits = len(work.prompts.tree.copy().add(map(inputs_of, pairs))) <= self.budget.tokens
        return fits and needed >= 0.55 * len(work.prompts.tree)
