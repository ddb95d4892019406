"""The general engine: the model's own forward pass, so it serves whatever Transformers loads.

Each prompt is run once, and the model's cache of it is copied to the prompt's replies.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from kit.model import batching, score
from kit.model.decode import Decoding, Grid, Pace
from kit.model.head import Head
from kit.model.merged_layers import MergedLayers
from kit.model.sample import Completion, Replies, Request
from kit.model.tree import Pair, Tokens, inputs_of
from kit.model.vision import Vision, has_pictures, plain
from kit.types import KitError, Sampling

# How replies are scored, fastest first: after a copy of their prompt's cache, in whole rows, or
# in whole rows through the model's own head. The self-test compares everything with the last.
Scoring = Literal["shared", "rows", "own head"]

_COPY = 0.2  # the memory of a token's copied keys and values, as a share of its activations'
_LONGEST_SHARED = 2048  # going on from a cache takes a mask, which grows with the square of a row


@dataclass
class _Past:
    """The model's cache of some rows, which of its places are filled, and each row's next one."""

    cache: Any
    mask: Tensor
    positions: Tensor

    def select(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows).to(self.mask.device)
        self.cache.reorder_cache(index)
        self.mask, self.positions = self.mask[index], self.positions[index]


class GeneralEngine:
    """It has `Engine`'s methods, and ignores their arguments for reusing work.

    With `merge`, it samples from a copy of the weights that has LoRA merged into it.
    """

    name = "general engine"
    is_exact = False  # whether sampling's numbers are scoring's. The self-test finds out.
    fallback = ""

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        vision: Vision | None = None,
        scoring: Scoring = "shared",
        caches: bool = True,
        merge: bool = False,
    ) -> None:
        self.model, self.dtype, self.vision = model, dtype, vision
        self.scoring, self.caches, self.merge = scoring, caches, merge
        self._sampling = MergedLayers(model, dtype).in_place if merge else nullcontext
        self.base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.device = model.get_input_embeddings().weight.device
        arguments = inspect.signature(self.base.forward).parameters
        self._cache = "cache_params" if "cache_params" in arguments else "past_key_values"
        self.last_only = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
        # A mixture of experts may be set to compute its router's loss, which fails with a cache.
        is_mixture = hasattr(self.base.config.get_text_config(), "output_router_logits")
        self._always = {"output_router_logits": False} if is_mixture else {}

    @cached_property
    def _head(self) -> Head:
        return Head(self.base, self.dtype)

    def _shares(self, pairs: Sequence[Pair]) -> bool:
        longest = max(len(prompt) + len(reply) for prompt, reply in pairs)
        return self.scoring == "shared" and longest <= _LONGEST_SHARED

    def size(self, pairs: Sequence[Pair]) -> int:
        """Return how many tokens' activations a backward pass holds."""
        if not self._shares(pairs):
            return len(pairs) * max(len(inputs_of(pair)) for pair in pairs)
        prompt, reply = (max(map(len, part)) for part in zip(*pairs, strict=True))
        return int(len({p for p, _ in pairs}) * prompt + len(pairs) * (reply + _COPY * prompt))

    def batches(self, pairs: Sequence[Pair], budget: int) -> Iterator[range]:
        return batching.greedy(pairs, self.size, budget)

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        stop: Collection[int],
        budget: batching.Budget,
        *_: object,
    ) -> tuple[list[Completion], None]:
        """The model's cache can't take in new rows, so replies are drawn in waves."""
        limit, done = sampling.max_new_tokens, dict[int, Completion]()
        limits = sampling.limits or [limit] * len(requests)
        order = sorted(range(len(requests)), key=lambda i: (len(requests[i][0]), requests[i][0]))

        def size(wave: Sequence[int]) -> int:
            """A cache is copied as it grows, and a prompt being run takes many times its cache."""
            longest, prompts = len(requests[wave[-1]][0]), {requests[i][0] for i in wave}
            return max(2 * len(wave) * (longest + limit), 8 * len(prompts) * longest)

        for some in batching.greedy(order, size, budget.cached):
            wave = order[some.start : some.stop]
            own, how = (
                [requests[i] for i in wave],
                replace(sampling, limits=[limits[i] for i in wave]),
            )
            grid, model = Grid.of(own, limit, 2**62), _Rows(self)
            with self._running(), self._sampling():
                replies = Decoding(model, own, grid, how, stop, self.device, Pace()).run()
            done |= zip(wave, replies, strict=True)
        return [done[i] for i in range(len(requests))], None

    def scores(
        self,
        pairs: Sequence[Pair],
        temperature: float = 1.0,
        work: object = None,
        checkpointing: bool = False,
        entropy: score.Entropy = "none",
    ) -> Tensor:
        replies = [reply for _, reply in pairs]
        with self._running(checkpointing):
            if self.scoring == "own head":
                logits = self._whole(self.base, pairs, "logits")
                return score.of_logits(logits, replies, temperature, entropy)
            if self._shares(pairs) and not checkpointing:
                hidden = self._shared(pairs)
            else:
                hidden = self._whole(self.base.base_model, pairs, "last_hidden_state")
        rows = range(len(hidden))
        return score.of_hidden(self._head, hidden.float(), rows, replies, temperature, entropy)

    def _whole(self, module: Any, pairs: Sequence[Pair], name: str) -> Tensor:
        """Return the outputs that predict each token of the replies, from a row for each."""
        rows = [inputs_of(pair) for pair in pairs]
        outputs = getattr(self.run(module, rows, cache=False)[0], name).unbind()
        places = (slice(len(prompt) - 1, len(prompt) - 1 + len(reply)) for prompt, reply in pairs)
        return torch.cat([row[place] for row, place in zip(outputs, places, strict=True)])

    def _shared(self, pairs: Sequence[Pair]) -> Tensor:
        backbone, prompts, rows = self.base.base_model, list[Tokens](), list[int]()
        for prompt, group in groupby(prompt for prompt, _ in pairs):
            rows += [len(prompts) for _ in group]
            prompts.append(prompt)
        output, past = self.run(backbone, prompts, cache=True)
        past.select(rows)
        for layer in getattr(past.cache, "layers", ()):
            # The rows end here, and an update in place would spoil what the gradient needs.
            layer.update_recurrent_state = lambda state, *_, **__: state
        # A single token would take a model's path for decoding, which may have no gradient.
        ids = self._padded([(0, 0), *(reply[:-1] for _, reply in pairs)], "right")[1:]
        later = self.run_on(backbone, ids, past).last_hidden_state
        hidden = torch.cat([output.last_hidden_state[rows, -1:], later], dim=1).unbind()
        return torch.cat([row[: len(r)] for row, (_, r) in zip(hidden, pairs, strict=True)])

    def _padded(self, rows: Sequence[Sequence[int]], side: str) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_side=side).to(self.device)

    def run(
        self, module: Any, rows: Sequence[Tokens], cache: bool, **options: Any
    ) -> tuple[Any, _Past]:
        """Run rows from their start. To go on from their `cache`, they are padded on the left."""
        side = "left" if cache else "right"
        mask = self._padded([[1] * len(row) for row in rows], side)
        sees, backbone = has_pictures(rows), self.base.base_model
        if sees and self.vision:  # if a model writes a picture's token, no picture belongs there
            rows = [tuple(0 if token == self.vision.id else token for token in row) for row in rows]
        inputs = {"input_ids": self._padded([*map(plain, rows)], side), "attention_mask": mask}
        if not (cache or sees):  # padding on the right needs no mask
            del inputs["attention_mask"]
        on_a_grid = sees and hasattr(backbone, "rope_deltas")  # it gives patches their positions
        if cache and not on_a_grid:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        with ExitStack() as stack:
            if sees and not self.vision:
                raise KitError(f"{self.base.config.name_or_path} can't see pictures.")
            if sees and self.vision:
                patches = self._padded([[token < 0 for token in row] for row in rows], side)
                inputs |= stack.enter_context(self.vision.inputs(rows, patches))
            output = module(**inputs, use_cache=cache, **options, **self._always)
        positions = mask.sum(1, keepdim=True) + (backbone.rope_deltas if on_a_grid else 0)
        return output, _Past(getattr(output, self._cache, None), mask, positions)

    def run_on(self, module: Any, ids: Tensor, past: _Past) -> Any:
        positions = past.positions + torch.arange(ids.shape[1], device=self.device)
        past.mask = torch.cat([past.mask, torch.ones_like(ids)], dim=1)
        past.positions = positions[:, -1:] + 1
        inputs = {"attention_mask": past.mask, "position_ids": positions, self._cache: past.cache}
        return module(input_ids=ids, use_cache=True, **inputs, **self._always)

    @contextmanager
    def _running(self, checkpointing: bool = False) -> Iterator[None]:
        """Whatever a trainer has set, have no dropout, and recompute layers only if asked to."""
        modes = {module: module.training for module in self.base.modules()}
        recomputed = [
            m for m in modes if checkpointing and isinstance(m, GradientCheckpointingLayer)
        ]
        for module in modes:
            vars(module)["training"] = False
        before = {layer: layer.gradient_checkpointing for layer in recomputed}
        for layer in recomputed:
            layer.training = layer.gradient_checkpointing = True
            layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)
        try:
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                yield
        finally:
            for module, training in modes.items():
                vars(module)["training"] = training
            for layer, was in before.items():
                layer.gradient_checkpointing = was


class _Rows:
    """The general engine's side of decoding, for one wave. Its hidden states are logits."""

    def __init__(self, engine: GeneralEngine) -> None:
        self.engine = engine
        self.rows: list[Tokens] = []  # their tokens are followed only if the model has no cache

    def admit(self, prompts: Mapping[int, Tokens]) -> Tensor:
        engine, self.rows = self.engine, [*prompts.values()]
        if not engine.caches:
            return self._from_the_start()
        output, self.past = engine.run(engine.base, self.rows, cache=True, **engine.last_only)
        return torch.as_tensor(output.logits[:, -1])

    def arrange(self, parents: Sequence[int], length: int) -> None:
        parents = [parent if parent >= 0 else -1 - parent for parent in parents]
        if parents != [*range(len(self.rows))]:
            self.rows = [self.rows[parent] for parent in parents]
            if self.engine.caches:
                self.past.select(parents)

    def forward(self, replies: Replies, rows: int, length: int) -> Tensor:
        engine, ids = self.engine, replies.last[replies.cell_of_row[:rows]]
        if engine.caches:
            return torch.as_tensor(engine.run_on(engine.base, ids[:, None], self.past).logits[:, 0])
        self.rows = [(*row, token) for row, token in zip(self.rows, ids.tolist(), strict=True)]
        return self._from_the_start()

    def _from_the_start(self) -> Tensor:
        logits = self.engine.run(self.engine.base, self.rows, cache=False)[0].logits
        return torch.stack([logits[i, len(row) - 1] for i, row in enumerate(self.rows)])

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float()
