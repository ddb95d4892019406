"""The fast engine: sampling and scoring in which whatever sequences share is computed once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kit.model import adapter, batching, families, score
from kit.model.activations import ActivationCache
from kit.model.attention import TreeAttention
from kit.model.decode import Decoding, Grid, Pace
from kit.model.decoder import Decoder, Layer, Project, apply
from kit.model.general import GeneralEngine
from kit.model.kv_cache import KVCache
from kit.model.sample import Completion, Replies, Request
from kit.model.tree import Pair, Prefix, Tokens, Tree, inputs_of
from kit.model.vision import Vision, has_pictures, plain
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


class _Rows:
    """The fast engine's side of decoding. `run` gives a tree that has some prompts in it."""

    def __init__(
        self,
        engine: Engine,
        grid: Grid,
        run: Callable[[Sequence[Tokens]], Iterator[tuple[range, Prefix]]],
        project: Project,
    ) -> None:
        self.decoder, self.run, self.project = engine.decoder, run, project
        self.layers = engine.layers(engine.merge)
        self.cache = KVCache(engine.decoder.shape, grid, engine.dtype, engine.device)
        self.arrange, self.logits = self.cache.arrange, engine.decoder.head

    def admit(self, prompts: Mapping[int, Tokens]) -> Tensor:
        slots, sequences, hidden = [*prompts], [*prompts.values()], []
        for some, prefix in self.run(sequences):
            paths = [prefix.tree.paths[sequences[i]] for i in some]
            self.cache.admit(slots[some.start : some.stop], paths, prefix.cache)
            hidden.append(prefix.hidden[[path[-1] for path in paths]])
        return torch.cat(hidden)

    def forward(self, replies: Replies, rows: int, length: int) -> Tensor:
        positions = self.cache.begin(replies, rows, length)
        x = self.decoder.embed(replies.last.index_select(0, replies.cell_of_row[:rows]))
        return self.decoder.forward(self.layers, x, positions, self.cache, self.project)


class Engine:
    """With `merge`, LoRA is merged into a copy of the weights each time that it changes.

    Decoding then takes one product for each projection, and so does training in fp32. The few
    inputs that it can't serve go to the `general` engine, which is built when one first comes.
    """

    name = "fast engine"
    is_exact = False  # whether sampling's numbers are scoring's. The self-test finds out.
    fallback = ""  # what it had to give up

    general: Callable[[], GeneralEngine]

    def __init__(
        self, model: Any, dtype: torch.dtype, merge: bool, vision: Vision | None = None
    ) -> None:
        self.decoder, self.merge = Decoder(model, dtype), merge
        self.model, self.dtype, self.device = model, dtype, self.decoder.device
        self.pace = Pace(1 if self.device.type == "cpu" else 8)
        self._unmerged = self.decoder.layers(adapter.NAME)
        self._trains_merged = merge and dtype == torch.float32
        self._watch = adapter.Watch(model)
        self._merged: list[Layer] = []
        self.vision, self._longest = vision, families.longest(self.decoder.config)
        self._sees = bool(vision) and model.config.model_type in families.PLAIN_PICTURES

    @cached_property
    def _general(self) -> GeneralEngine:
        return self.general()

    def _serves(self, sequences: Sequence[Tokens], more: int = 0) -> bool:
        fits = max(map(len, sequences), default=0) + more <= self._longest
        return fits and (self._sees or not has_pictures(sequences))

    def size(self, pairs: Sequence[Pair]) -> int:
        """Return how many tokens' activations a backward pass holds."""
        sequences = [*map(inputs_of, pairs)]
        return len(Tree().add(sequences)) if self._serves(sequences) else self._general.size(pairs)

    def batches(self, pairs: Sequence[Pair], budget: int) -> Iterator[range]:
        if self._serves(sequences := [*map(inputs_of, pairs)]):
            return batching.packed(sequences, budget)
        return self._general.batches(pairs, budget)

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        stop: Collection[int],
        budget: batching.Budget,
        earlier: Work | None = None,
        keep_graph: bool = False,
    ) -> tuple[list[Completion], Work | None]:
        """Draw a reply for each request. Prompts may extend those of `earlier` work.

        With `keep_graph`, the prompts' autograd graph is kept for the update if there is room. If
        there is room for the replies too, so are their activations.
        """
        weights, limit = self._refresh(), sampling.max_new_tokens
        if not self._serves([*{prompt for prompt, _ in requests}], limit):
            return self._general.generate(requests, sampling, stop, budget)
        # Prompts that are being run take about twice their keys and values, beside the grid's.
        at_once, room = budget.cached // 8, budget.grid
        grid = Grid.of(requests, limit, room)
        past = earlier.prompts if earlier and earlier.weights is weights else None
        tree = (past.tree.copy() if past else Tree()).add(prompt for prompt, _ in requests)
        work = None
        if grid.slots == len(grid.groups) and len(tree) <= at_once:
            share = len(tree) / budget.tokens  # of a backward pass, which may take half of memory
            keep_graph &= not earlier and share < 1 and grid.tokens <= room * (1 - 0.8 * share)
            with torch.set_grad_enabled(keep_graph):
                prompts = self._run(tree, past)
            keeps_all = keep_graph and len(tree) + len(requests) * limit <= budget.tokens
            keeps_all &= self._trains_merged and self.pace.tokens == 1
            work = Work(
                weights, prompts, ActivationCache(len(requests) * limit) if keeps_all else None
            )
        else:
            with torch.no_grad():
                start = Tree().add([requests[0][0][: grid.common]])
                past = self._run(start, None) if grid.common else None

        def run(sequences: Sequence[Tokens]) -> Iterator[tuple[range, Prefix]]:
            if work:
                yield range(len(sequences)), work.prompts
                return
            for some in batching.packed(sequences, grid.common + at_once):
                more = (past.tree.copy() if past else Tree()).add(sequences[i] for i in some)
                yield some, self._run(more, past)

        kept = work.replies if work else None
        rows = _Rows(self, grid, run, kept.record if kept else apply)
        decoding = Decoding(rows, requests, grid, sampling, stop, self.device, self.pace)
        completions = decoding.run()
        if kept:
            pairs = ((p, c.ids) for (p, _), c in zip(requests, completions, strict=True))
            kept.rows = dict(zip(pairs, decoding.trails, strict=True))
        return completions, work

    def scores(
        self,
        pairs: Sequence[Pair],
        temperature: float = 1.0,
        work: Work | None = None,
        checkpointing: bool = False,
        entropy: score.Entropy = "none",
    ) -> Tensor:
        """Return each reply token's log-probability and entropy: [pairs, longest reply, 2]."""
        if not self._serves([*map(inputs_of, pairs)]):
            return self._general.scores(pairs, temperature, None, checkpointing, entropy)
        weights = self._refresh()
        if work and not (work.has_graph and work.weights is weights):
            work = None
        past = work.prompts if work else None
        tree = (past.tree.copy() if past else Tree()).add(map(inputs_of, pairs))
        project: Project = apply
        if work and work.replies:
            project = work.replies.replay(pairs, tree, len(work.prompts.tree))
        hidden = self._run(tree, past, project, checkpointing).hidden
        nodes = [node for pair in pairs for node in tree.paths[inputs_of(pair)][len(pair[0]) - 1 :]]
        replies = [reply for _, reply in pairs]
        return score.of_hidden(self.decoder.head, hidden, nodes, replies, temperature, entropy)

    def _run(
        self, tree: Tree, past: Prefix | None, project: Project = apply, checkpointing: bool = False
    ) -> Prefix:
        """Run a tree's nodes, less those that `past`, an earlier form of it, has run already."""
        start, device = len(past.tree) if past else 0, self.decoder.device
        if past and start == len(tree):
            return Prefix(tree, past.hidden, past.cache)
        attention = TreeAttention(tree, start, past.cache if past else (), self.decoder)
        tokens = tree.tokens[start:]
        x = self.decoder.embed(torch.tensor(plain(tokens), device=device))
        if self.vision and min(tokens) < 0:
            x = self.vision.embedded(tokens, x)
        positions = torch.tensor(tree.positions[start:], device=device)
        layers = self.layers(self._trains_merged)
        hidden = self.decoder.forward(layers, x, positions, attention, project, checkpointing)
        hidden = torch.cat([past.hidden, hidden]) if past else hidden
        return Prefix(tree, hidden, list(attention.cache.values()))

    def _refresh(self) -> Tensor:
        if self._watch.changed():
            self._merged = []
        return self._watch.weights

    def layers(self, merged: bool) -> list[Layer]:
        if (active := adapter.active(self.model)) != adapter.NAME:
            return self.decoder.layers(active)
        if merged and not self._merged:
            self._merged = [layer.merged() for layer in self._unmerged]
        return self._merged if merged else self._unmerged
