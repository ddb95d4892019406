"""Checks an engine on the machine that it will train on. It takes a second or two."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kit.model import adapter
from kit.model.batching import Budget
from kit.model.decode import Capture
from kit.model.engine import Engine
from kit.model.general import GeneralEngine
from kit.model.sample import NotFinite
from kit.model.tree import Pair
from kit.types import Sampling

Encode = Callable[[str], Sequence[int]]  # from a question to a prompt

_QUESTIONS = ("Name a colour.", "Name a large round fruit.")
_BUDGET = Budget(1024, 1024, 16_384)
_SAMPLING = Sampling(max_new_tokens=4)


@dataclass(frozen=True)
class Gaps:
    """How far an engine is from the model's own forward and backward passes on whole rows."""

    sampling: float  # in the mean log-prob of a sampled reply's tokens
    scoring: float  # in a token's log-prob
    gradient: float  # as a share of the gradient's length

    def beyond(self, limits: Gaps) -> str | None:
        for name, gap in vars(self).items():
            if not gap <= getattr(limits, name):
                return f"its {name} differs from the model's own by {gap:.2g}"
        return None


# What rounding alone may do: in fp32, and in half precision or 4 bits.
EXACT, ROUGH = Gaps(2e-3, 2e-3, 1e-2), Gaps(0.25, 0.5, 0.25)


@contextmanager
def _nudged(model: Any) -> Iterator[None]:
    """A new adapter is zero, which would hide a fault in LoRA's part."""
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: weight + 0.003 * torch.randn(weight.shape, generator=generator)
        for name, weight in adapter.snapshot(model).items()
    }
    eager = torch.compiler.set_stance("force_eager")  # Unsloth would compile its layers first
    with adapter.swapped(model, weights), torch.enable_grad(), eager:
        yield


def measure(encode: Encode, engine: Engine | GeneralEngine) -> Gaps:
    """Sample, score and take a gradient as a training step does, and again in the plainest way.

    Raises NotFinite if any of it overflows.
    """
    model, plainest = engine.model, GeneralEngine(engine.model, engine.dtype, scoring="own head")
    requests = [(tuple(encode(text)), seed) for text in _QUESTIONS for seed in range(2)]
    with _nudged(model):
        completions, work = engine.generate(requests, _SAMPLING, (), _BUDGET, None, True)
        pairs: list[Pair] = [(p, c.ids) for (p, _), c in zip(requests, completions, strict=True)]
        scores, gradient = _with_gradient(model, engine.scores(pairs, 1.0, work))
        expected, wanted = _with_gradient(model, plainest.scores(pairs))
    drift = [
        abs(sum(c.log_probs) - float(row.sum())) / len(c.ids)
        for c, row in zip(completions, expected, strict=True)
    ]
    return Gaps(
        sampling=max(drift),
        scoring=float((scores - expected).abs().max()),
        gradient=float((gradient - wanted).norm() / wanted.norm().clamp(min=1e-20)),
    )


def replay_fault(encode: Encode, engine: Engine, capture: Capture) -> str:
    """Say what is wrong if a captured step doesn't draw what the step itself does."""
    requests = [(tuple(encode(text)), seed) for text in _QUESTIONS for seed in range(2)]
    pace, sampling = engine.pace, Sampling(2 * engine.pace.tokens, top_k=50, top_p=0.95, min_p=0.01)
    try:
        eager = engine.generate(requests, sampling, (), _BUDGET)[0]
        engine.pace = replace(pace, capture=capture)
        replayed = engine.generate(requests, sampling, (), _BUDGET)[0]
    except Exception as error:  # such as a 4-bit kernel that waits for the card
        return f"a step can't be captured ({type(error).__name__}: {str(error)[:200]})"
    finally:
        engine.pace = pace
    for ours, wanted in zip(replayed, eager, strict=True):
        if ours.ids != wanted.ids or abs(sum(ours.log_probs) - sum(wanted.log_probs)) > 0.05:
            return "a replayed step differs from the step itself"
    return ""


def _with_gradient(model: Any, scores: Tensor) -> tuple[Tensor, Tensor]:
    scores = scores[..., 0]
    parameters = list(adapter.parameters(model).values())
    parts = torch.autograd.grad(scores.sum(), parameters, materialize_grads=True)
    gradient = torch.cat([part.flatten() for part in parts])
    if not (scores.isfinite().all() and gradient.isfinite().all()):
        raise NotFinite("The model's output or its gradient isn't finite.")
    return scores.detach(), gradient
