"""A LoRA model as a policy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kit.hardware import Hardware
from kit.model import adapter, batching
from kit.model.chat import Chat
from kit.model.engine import Engine, Prefix, obstacle
from kit.model.sample import Drawn, Request, fast_sample, plain_sample
from kit.model.score import fast_log_probs, plain_log_probs
from kit.model.tape import Tape
from kit.model.tree import Pair, Tokens, Tree
from kit.runs import stages
from kit.runs.folder import Run
from kit.types import KitError, Query, Reply, Sampling, seed_of


@dataclass(frozen=True)
class Loaded:
    """How a model was loaded. `rewritten` means that Unsloth's GPU code has replaced TRL's."""

    name: str
    backend: str
    precision: str
    load_in_4bit: bool
    hardware: Hardware
    max_length: int
    rewritten: bool = False


class LoraPolicy:
    """A PEFT `model` and its `tokenizer`, with the fast path wherever that is right."""

    def __init__(self, model: Any, tokenizer: Any, loaded: Loaded) -> None:
        self.model, self.tokenizer, self.loaded = model, tokenizer, loaded
        ends = model.generation_config.eos_token_id
        stop = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        self.chat = Chat(tokenizer, stop)
        self.budget = batching.Budget(
            loaded.hardware.batch_tokens(model.get_memory_footprint(), self._token_bytes())
        )
        # While `keeping`, the prompts' graph is kept in `kept`, so the update needn't rerun them.
        self.keeping = False
        self.kept: Prefix | None = None
        self.engine: Engine | None = None
        self.checkpointing = False
        model.eval()
        if not loaded.rewritten:
            if reason := obstacle(model.config) or self._disagreement():
                print(f"Using the plain, slower path: {reason}.")
            else:
                self.engine = Engine(model)

    def __repr__(self) -> str:
        how = self.loaded
        path = (
            "Unsloth's kernels" if how.rewritten else "fast path" if self.engine else "plain path"
        )
        bits = ", 4-bit" * how.load_in_4bit
        return f"{how.name} with LoRA ({how.backend}, {how.precision}{bits}, {path})"

    def __call__(self, prompt: str, max_new_tokens: int = 64, temperature: float = 0.0) -> str:
        """Answer one prompt."""
        query = Query([{"role": "user", "content": prompt}], torch.Generator().seed())
        return self.sample([query], 1, Sampling(max_new_tokens, temperature))[0][0].text

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        prompts = [self.chat.prompt(query) for query in queries]
        for prompt in prompts:
            self.check_length(prompt, sampling.max_new_tokens)
        seeds = [seed_of(query.seed, i) for query in queries for i in range(n)]
        requests = [(prompts[i // n], seed) for i, seed in enumerate(seeds)]
        drawn = self.budget.within(lambda: self.draw(requests, sampling))
        replies = [
            Reply(
                self.chat.decode(d.ids), d.ids, prompt, d.ids[-1] not in self.chat.stop, d.entropy
            )
            for (prompt, _), d in zip(requests, drawn, strict=True)
        ]
        return [replies[start : start + n] for start in range(0, len(replies), n)]

    def check_length(self, prompt: Tokens, reply_tokens: int) -> None:
        if len(prompt) + reply_tokens > self.loaded.max_length:
            raise KitError(
                f"A prompt of {len(prompt)} tokens and a reply of {reply_tokens} pass the limit "
                f"of {self.loaded.max_length}, and the kit never cuts a prompt. It ends "
                f"{self.chat.decode(prompt)[-120:]!r}. Shorten it, or raise max_length in "
                "kit.load_model if the model allows."
            )

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> list[Drawn]:
        self.kept = None
        # Keys and values are far smaller than activations, and a GPU gains most from one batch.
        room = self.budget.tokens * (16 if self.loaded.hardware.gpu else 4)
        prompts = [prompt for prompt, _ in requests]
        batches = list(self.batches(prompts, room, sampling.max_new_tokens))
        drawn: list[Drawn] = []
        # Unsloth frees its CUDA graphs, which bake in the weights, only if it was training.
        with self.mode(training=self.loaded.rewritten):
            for batch in batches:
                some = requests[batch.start : batch.stop]
                if self.engine is None:
                    pad = self.tokenizer.pad_token_id
                    drawn += plain_sample(self.model, some, sampling, self.chat.stop, pad)
                    continue
                tree = Tree().add(prompt for prompt, _ in some)
                keep = self.keeping and len(batches) == 1 and len(tree) < self.budget.tokens
                with self.engine.active(), torch.set_grad_enabled(keep):
                    prefix = self.engine.run(tree)
                    most = len(tree) + len(some) * sampling.max_new_tokens
                    if keep and self.engine.records and most <= self.budget.tokens:
                        prefix = replace(prefix, tape=Tape())
                    drawn += fast_sample(self.engine, prefix, some, sampling, self.chat.stop)
                self.kept = prefix if keep else None
        return drawn

    def batches(self, sequences: Sequence[Tokens], budget: int, extra: int = 0) -> Iterator[range]:
        return (batching.packed if self.engine else batching.padded)(sequences, budget, extra)

    def log_probs(self, pairs: Sequence[Pair], temperature: float = 1.0) -> Tensor:
        """Return the log-probability of each reply token: [pairs, longest reply]."""
        if self.engine is None:
            return plain_log_probs(self.model, pairs, temperature)
        prefix, self.kept = self.kept, None
        return fast_log_probs(self.engine, pairs, temperature, prefix)

    @contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        before = self.model.training
        try:
            self._set_mode(training)
            yield
        finally:
            self._set_mode(before)

    def _set_mode(self, training: bool) -> None:
        if self.loaded.rewritten and training:
            self.model.for_training(use_gradient_checkpointing=self.checkpointing)
        if self.model.training != training:
            self.model.train(training)

    @contextmanager
    def using(self, weights: adapter.Weights) -> Iterator[None]:
        """Put other adapter weights in place for a while."""
        own = adapter.snapshot(self.model)
        try:
            adapter.assign(self.model, weights)
            yield
        finally:
            adapter.assign(self.model, own)

    @contextmanager
    def stage(self, run: Run, name: str) -> Iterator[None]:
        """Be a run's `base`, `sft` or `grpo` model for a while."""
        folder = None if name == "base" else stages.weights_of(run.path, name)
        with self.using(adapter.read(folder) if folder else adapter.fresh(self.model, 0)):
            yield

    def _token_bytes(self) -> int:
        """Estimate what a backward pass holds for each token."""
        config = self.model.config.get_text_config()
        inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        values = config.num_hidden_layers * (8 * config.hidden_size + 4 * inner)
        if self.loaded.precision == "fp32":
            return int(values * 4)
        if self.loaded.rewritten:
            return int(values * 1.5)  # Unsloth's fused layers keep less
        return int(values * 3)  # half precision, beside the fp32 copies that the adapter keeps

    @property
    def tolerance(self) -> float:
        """How far rounding alone may move a log-prob."""
        return 2e-3 if self.loaded.precision == "fp32" and not self.loaded.load_in_4bit else 0.5

    def _gap(self) -> float:
        """Return the largest difference between fast and plain log-probs on a small probe."""
        first = self.chat.prompt(Query([{"role": "user", "content": "Name a colour."}]))
        second = self.chat.prompt(Query([{"role": "user", "content": "Name a large round fruit."}]))
        replies = [self.chat.encode(text) for text in ("Red.", "Red or blue.", "A melon.")]
        pairs = list(zip((first, first, second), replies, strict=True))
        generator = torch.Generator().manual_seed(0)
        nudged = {
            name: weight + 0.003 * torch.randn(weight.shape, generator=generator)
            for name, weight in adapter.snapshot(self.model).items()
        }
        with torch.no_grad(), self.using(nudged):
            fast = fast_log_probs(Engine(self.model), pairs, 1.0)
            return float((fast - plain_log_probs(self.model, pairs, 1.0)).abs().max())

    def _disagreement(self) -> str | None:
        try:
            gap = self._gap()
        except Exception as error:  # whatever broke, the plain path doesn't depend on it
            return f"the fast path failed on this model ({type(error).__name__}: {error})"
        if not gap <= self.tolerance:
            return f"the fast path's log-probs differ from the model's own by {gap:.2g}"
        return None
