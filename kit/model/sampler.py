"""Prompts to replies, with each token's log-probability."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from kit.model.batching import Budget
from kit.model.engine import Engine, Work
from kit.model.general import GeneralEngine
from kit.model.sample import Completion, Request
from kit.model.shards import jointly
from kit.model.tree import Pair
from kit.types import Sampling


@dataclass
class Recording:
    """What drawing one batch of replies leaves for the update on them.

    With `keep_graph`, the first draw leaves its `work`, which saves the update a forward pass.
    """

    keep_graph: bool = False
    work: list[Work] = field(default_factory=list)
    drawn: dict[Pair, Completion] = field(default_factory=dict)

    def add(self, requests: Sequence[Request], completions: Sequence[Completion]) -> None:
        self.drawn |= {(p, c.ids): c for (p, _), c in zip(requests, completions, strict=True)}

    def scores(self, pair: Pair, mask: Sequence[int] | None = None) -> Tensor | None:
        """Return a completion's scores as the Scorer would, if all of it was drawn here.

        In a conversation, `mask` is 0 on the environment's tokens, whose scores are left at 0.
        """
        (prompt, completion), start = pair, 0
        scores = torch.zeros(len(completion), 2)
        for is_own, run in groupby(mask or [1] * len(completion)):
            end = start + len(list(run))
            if is_own:
                if not (
                    turn := self.drawn.get((prompt + completion[:start], completion[start:end]))
                ):
                    return None
                scores[start:end] = torch.tensor([turn.log_probs, turn.entropies]).T
            start = end
        return scores


class Sampler:
    is_remote = False
    longest = 2**62  # the tokens of a prompt and its reply, if it has a limit of its own

    def __init__(self, engine: Engine | GeneralEngine, budget: Budget) -> None:
        self.engine, self.budget = engine, budget
        self._last_turn: Work | None = None  # the KV cache that a conversation goes on from

    @jointly
    def draw(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        stop: Collection[int],
        recording: Recording | None = None,
        continues: bool = False,
    ) -> list[Completion]:
        """Draw a reply for each request. It `continues` if the prompts extend the last draw's."""
        recording = recording or Recording()
        if not continues:
            self._last_turn = None
        keep_graph = recording.keep_graph and not recording.drawn

        def work() -> tuple[list[Completion], Work | None]:
            earlier, self._last_turn = self._last_turn, None  # another try does without it
            return self.engine.generate(requests, sampling, stop, self.budget, earlier, keep_graph)

        completions, done = self.budget.within(work, sampling=True) if requests else ([], None)
        self._last_turn = done and done.detached()
        recording.work += [done] if done and done.has_graph else []
        recording.add(requests, completions)
        return completions
