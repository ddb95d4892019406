"""A LoRA model as a policy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kit.hardware import Hardware
from kit.model import adapter
from kit.model.batching import Budget
from kit.model.chat import Chat
from kit.model.engine import Engine, Work
from kit.model.plain import PlainEngine
from kit.model.sample import Completion, Request
from kit.model.tree import Pair, Tokens, inputs_of
from kit.runs import stages
from kit.runs.folder import Run
from kit.types import KitError, Query, Reply, Sampling, seed_of


@dataclass(frozen=True)
class Loaded:
    """How a model was loaded. `fallbacks` says what was given up to make it work, and why."""

    name: str
    backend: str
    precision: str
    load_in_4bit: bool
    hardware: Hardware
    max_length: int
    fallbacks: tuple[str, ...] = ()


class LoraPolicy:
    """A PEFT `model`, its `tokenizer`, and the `engine` that samples and scores with them."""

    def __init__(
        self, model: Any, chat: Chat, loaded: Loaded, engine: Engine | PlainEngine, budget: Budget
    ) -> None:
        self.model, self.chat, self.tokenizer = model, chat, chat.tokenizer
        self.loaded, self.engine, self.budget = loaded, engine, budget
        self._last_turn: Work | None = None  # the KV cache that a conversation goes on from

    def __repr__(self) -> str:
        how = self.loaded
        bits = ", 4-bit" * how.load_in_4bit
        return f"{how.name} with LoRA ({how.backend}, {how.precision}{bits}, {self.engine.name})"

    def __call__(self, prompt: str, max_new_tokens: int = 64, temperature: float = 0.0) -> str:
        """Answer one prompt."""
        query = Query([{"role": "user", "content": prompt}], torch.Generator().seed())
        return self.sample([query], 1, Sampling(max_new_tokens, temperature))[0][0].text

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        return self.generate(queries, n, sampling)[0]

    def generate(
        self, queries: Sequence[Query], n: int, sampling: Sampling, keep_graph: bool = False
    ) -> tuple[list[list[Reply]], Work | None]:
        """Return `n` replies to each query and, with `keep_graph`, what an update can reuse."""
        prompts = [self.chat.prompt(query) for query in queries]
        for prompt in prompts:
            self.check_length(prompt, sampling.max_new_tokens)
        requests = [
            (prompt, seed_of(query.seed, i))
            for prompt, query in zip(prompts, queries, strict=True)
            for i in range(n)
        ]
        if not any(query.previous for query in queries):
            self._last_turn = None
        completions, work = self.budget.within(lambda: self.draw(requests, sampling, keep_graph))
        replies = [
            Reply(
                self.chat.decode(c.ids), c.ids, prompt, c.ids[-1] not in self.chat.stop, c.entropy
            )
            for (prompt, _), c in zip(requests, completions, strict=True)
        ]
        return [replies[start : start + n] for start in range(0, len(replies), n)], work

    def draw(
        self, requests: Sequence[Request], sampling: Sampling, keep_graph: bool = False
    ) -> tuple[list[Completion], Work | None]:
        # Keys and values are far smaller than activations, and a GPU gains most from one batch.
        room = self.budget.tokens * (16 if self.loaded.hardware.gpu else 4)
        prompts, stop = [prompt for prompt, _ in requests], self.chat.stop
        batches = list(self.engine.batches(prompts, room, sampling.max_new_tokens))
        earlier, self._last_turn = self._last_turn, None
        if len(batches) != 1:
            parts = (requests[batch.start : batch.stop] for batch in batches)
            return [
                c for part in parts for c in self.engine.generate(part, sampling, stop)[0]
            ], None
        graph_tokens = self.budget.tokens if keep_graph and not earlier else 0
        completions, work = self.engine.generate(requests, sampling, stop, earlier, graph_tokens)
        if work and len(work.prompts.tree) <= room:
            self._last_turn = work.detached()
        return completions, work if work and work.has_graph else None

    def check_length(self, prompt: Tokens, reply_tokens: int) -> None:
        if len(prompt) + reply_tokens > self.loaded.max_length:
            raise KitError(
                f"A prompt of {len(prompt)} tokens and a reply of {reply_tokens} pass the limit "
                f"of {self.loaded.max_length}, and the kit never cuts a prompt. It ends "
                f"{self.chat.decode(prompt)[-120:]!r}. Shorten it, or raise max_length in "
                "kit.load_model if the model allows."
            )

    def log_probs_with(
        self, weights: adapter.Weights, pairs: Sequence[Pair], temperature: float = 1.0
    ) -> list[Tensor]:
        """Return each reply's log-probabilities under other adapter weights, with no gradient."""
        distinct = list(dict.fromkeys(pairs))

        def work() -> list[Tensor]:
            batches = self.engine.batches([*map(inputs_of, distinct)], self.budget.tokens)
            parts = (distinct[batch.start : batch.stop] for batch in batches)
            return [row for part in parts for row in self.engine.log_probs(part, temperature)]

        with torch.no_grad(), adapter.swapped(self.model, weights):
            rows = dict(zip(distinct, self.budget.within(work), strict=True))
        return [rows[pair][: len(pair[1])] for pair in pairs]

    @contextmanager
    def stage(self, run: Run, name: str) -> Iterator[None]:
        """Be a run's `base`, `sft` or `grpo` model for a while."""
        folder = None if name == "base" else stages.weights_of(run.path, name)
        weights = adapter.read(folder) if folder else adapter.fresh(self.model, 0)
        with adapter.swapped(self.model, weights):
            yield
