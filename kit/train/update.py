"""A step's backward passes: skip what adds nothing, and batch the rest by tokens."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from kit.config import Config
from kit.model import adapter
from kit.model.engine import Work
from kit.model.policy import LoraPolicy
from kit.model.tree import Pair, Tree, inputs_of
from kit.train import ranks
from kit.train.trajectory import Trajectory

# In fp16 small gradients would vanish, so the loss is multiplied by the first of these that
# doesn't overflow. Unlike torch's GradScaler, which skips such a step, this tries it again.
_LOSS_SCALES = (1024.0, 32.0, 1.0)


def distinct(
    trajectories: Sequence[Trajectory], group_size: int, taught: Container[int] = ()
) -> dict[int, list[int]]:
    """Map each trajectory that has a gradient, when there is no KL term, to those it stands for.

    A tied group has none, unless it is `taught`. And as the loss is linear in the advantage on a
    first pass over the samples, a reply that a group repeats is scored once, for all its copies.
    """
    chosen: dict[int, list[int]] = {}
    for start in range(0, len(trajectories), group_size):
        group = dict(enumerate(trajectories[start : start + group_size], start))
        if start in taught or len({t.reward for t in group.values()} - {None}) > 1:
            firsts: dict[object, int] = {}
            for i, t in group.items():
                chosen.setdefault(firsts.setdefault((t.pair, t.mask), i), []).append(i)
    return chosen


def backward(
    policy: LoraPolicy,
    config: Config,
    pairs: Sequence[Pair],
    loss_of: Callable[[slice, Tensor], Tensor],
    temperature: float = 1.0,
    reusable: list[Work] | None = None,
) -> dict[str, Any]:
    """Leave the gradient of a loss in the adapter's parameters, and return the step's metrics.

    `loss_of` gives the part of the loss that some `pairs` make, from their log-probabilities.
    Work from sampling is popped from `reusable`, so that its memory is freed once it is of no use.
    """
    sequences = [inputs_of(pair) for pair in pairs]
    parameters = list(adapter.parameters(policy.model).values())
    if reusable and not _worth_reusing(reusable[0], pairs, policy.budget.tokens):
        reusable.clear()

    def accumulate() -> Tensor:
        policy.model.zero_grad()
        total = torch.zeros((), device=parameters[0].device)
        for batch in policy.engine.batches(sequences, policy.budget.tokens):
            some = slice(batch.start, batch.stop)
            work = reusable.pop() if reusable else None
            log_probs = policy.engine.log_probs(
                pairs[some], temperature, work, config.gradient_checkpointing
            )
            loss = loss_of(some, log_probs)
            (loss * scale).backward()
            total += loss.detach()
        return total

    for scale in _LOSS_SCALES if policy.loaded.precision == "fp16" else (1.0,):
        loss = policy.budget.within(accumulate)
        # With nothing to learn from, the gradient is zero, so that Adam steps as in stock TRL.
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        gradient = ranks.average(torch.cat([part.flatten() for part in parts])) / scale
        if gradient.isfinite().all():
            for p, part in zip(
                parameters, gradient.split([p.numel() for p in parameters]), strict=True
            ):
                p.grad = part.view_as(p)
            return {"loss": loss}
    policy.model.zero_grad()  # the optimizer leaves a parameter with no gradient alone
    return {"loss": loss, "skipped": True}


def _worth_reusing(work: Work, pairs: Sequence[Pair], budget: int) -> bool:
    """Going back through all the sampled prompts pays only if most of them are still needed."""
    needed = len(Tree().add(prompt for prompt, _ in pairs))
    fits = len(work.prompts.tree.copy().add(map(inputs_of, pairs))) <= budget
    return fits and needed >= 0.55 * len(work.prompts.tree)
