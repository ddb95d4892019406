"""The fast path: sampling and scoring in which whatever sequences share is computed once."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kit.model import adapter, batching, score
from kit.model.activations import ActivationCache
from kit.model.attention import TreeAttention
from kit.model.decoder import Decoder, Layer, Project, apply
from kit.model.sample import Completion, Request, decode
from kit.model.tree import Pair, Prefix, Tokens, Tree, inputs_of
from kit.types import Sampling


@dataclass(frozen=True)
class Work:
    """What sampling has computed that scoring, or a conversation's next turn, needn't redo.

    It holds only for the adapter `weights` that it was computed with.
    """

    weights: Tensor
    prompts: Prefix
    replies: ActivationCache | None

    @property
    def has_graph(self) -> bool:
        return self.prompts.hidden.requires_grad

    def detached(self) -> Work:
        prompts = self.prompts
        cache = [layer.detach() for layer in prompts.cache]
        return Work(self.weights, Prefix(prompts.tree, prompts.hidden.detach(), cache), None)


class Engine:
    """With `merge`, LoRA is merged into an fp32 copy of the weights each time that it changes.

    Decoding then takes one product for each projection, and so does training in fp32.
    """

    name = "fast path"

    def __init__(self, model: Any, dtype: torch.dtype, merge: bool) -> None:
        self.decoder, self.merge = Decoder(model, dtype), merge
        self.model, self.dtype, self.device = model, dtype, self.decoder.device
        self._unmerged = self.decoder.layers(adapter.NAME)
        self._trains_merged = merge and dtype == torch.float32
        self._parameters = list(adapter.parameters(model).values())
        self._weights = torch.empty(0, device=self.decoder.device)
        self._merged: list[Layer] = []

    def batches(self, sequences: Sequence[Tokens], budget: int, extra: int = 0) -> Iterator[range]:
        return batching.packed(sequences, budget, extra)

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        stop: Collection[int],
        earlier: Work | None = None,
        graph_tokens: int = 0,
    ) -> tuple[list[Completion], Work]:
        """Draw a reply for each request. Prompts may extend those of `earlier` work.

        If the prompts fit in `graph_tokens`, their autograd graph is kept for the update. If the
        replies fit too, so are their activations.
        """
        weights = self._refresh()
        past = earlier.prompts if earlier and earlier.weights is weights else None
        tree = (past.tree.copy() if past else Tree()).add(prompt for prompt, _ in requests)
        with torch.set_grad_enabled(len(tree) < graph_tokens):
            prompts = self._run(tree, past)
        most = len(requests) * sampling.max_new_tokens
        fits = len(tree) + most <= graph_tokens
        replies = ActivationCache(most) if fits and self._trains_merged else None
        layers = self._layers(self.merge)
        completions = decode(self.decoder, layers, prompts, requests, sampling, stop, replies)
        return completions, Work(weights, prompts, replies)

    def scores(
        self,
        pairs: Sequence[Pair],
        temperature: float = 1.0,
        work: Work | None = None,
        checkpointing: bool = False,
        entropy: score.Entropy = "none",
    ) -> Tensor:
        """Return each reply token's log-probability and entropy: [pairs, longest reply, 2]."""
        weights = self._refresh()
        if work and not (work.has_graph and work.weights is weights):
            work = None
        past = work.prompts if work else None
        tree = (past.tree.copy() if past else Tree()).add(map(inputs_of, pairs))
        project: Project = apply
        if work and work.replies:
            project = work.replies.replay(pairs, tree, len(work.prompts.tree))
        run = self._run(tree, past, project, checkpointing)
        return score.scores(self.decoder, run, pairs, temperature, entropy)

    def _run(
        self, tree: Tree, past: Prefix | None, project: Project = apply, checkpointing: bool = False
    ) -> Prefix:
        """Run a tree's nodes, less those that `past`, an earlier form of it, has run already."""
        start, device = len(past.tree) if past else 0, self.decoder.device
        if past and start == len(tree):
            return Prefix(tree, past.hidden, past.cache)
        attention = TreeAttention(tree, start, past.cache if past else (), self.decoder)
        tokens = torch.tensor(tree.tokens[start:], device=device)
        positions = torch.tensor(tree.positions[start:], device=device)
        layers = self._layers(self._trains_merged)
        hidden = self.decoder.forward(layers, tokens, positions, attention, project, checkpointing)
        hidden = torch.cat([past.hidden, hidden]) if past else hidden
        return Prefix(tree, hidden, list(attention.cache.values()))

    @torch.no_grad()
    def _refresh(self) -> Tensor:
        """Return the adapter's weights, as the same tensor for as long as they don't change."""
        weights = torch.cat([parameter.flatten() for parameter in self._parameters])
        if not weights.equal(self._weights):
            self._weights, self._merged = weights, []
        return self._weights

    def _layers(self, merged: bool) -> list[Layer]:
        if (active := adapter.active(self.model)) != adapter.NAME:
            return self.decoder.layers(active)
        if merged and not self._merged:
            self._merged = [layer.merged() for layer in self._unmerged]
        return self._merged if merged else self._unmerged
