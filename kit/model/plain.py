"""The plain path: the model's own `generate` and forward pass, with a padded row for each reply.

It serves any architecture, and it is what the fast path is checked against.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from kit.model import batching
from kit.model.sample import Completion, Request
from kit.model.score import Entropy
from kit.model.tree import Pair, Tokens, inputs_of
from kit.types import Sampling


class _Scores:
    """Watches `generate`, and keeps each token's log-probability and entropy."""

    def __init__(self, temperature: float) -> None:
        self.temperature, self.steps = temperature or 1.0, list[Tensor]()
        self._last: Tensor | None = None

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        self.note(ids)
        self._last = (logits / self.temperature).log_softmax(-1)
        return logits

    def note(self, ids: Tensor) -> None:
        if self._last is not None:
            self.steps.append(_scores(self._last, ids[:, -1]))


def _scores(log_probs: Tensor, tokens: Tensor, with_entropy: bool = True) -> Tensor:
    entropy = log_probs.new_zeros(len(tokens))
    if with_entropy:
        entropy = -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(-1)
    return torch.stack([log_probs.gather(1, tokens[:, None])[:, 0], entropy], dim=1)


class PlainEngine:
    """It has `Engine`'s methods, and ignores their arguments for reusing work."""

    name = "plain path"
    is_exact = False  # `generate` may bend the distribution by the model's own defaults

    def __init__(self, model: Any, dtype: torch.dtype, pad: int) -> None:
        self.model, self.dtype, self.pad = model, dtype, pad
        self.device = model.get_input_embeddings().weight.device

    def batches(self, sequences: Sequence[Tokens], budget: int) -> Iterator[range]:
        return batching.padded(sequences, budget)

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        stop: Collection[int],
        budget: batching.Budget,
        *_: object,
    ) -> tuple[list[Completion], None]:
        prompts = [prompt for prompt, _ in requests]
        batches = batching.padded(prompts, budget.cached // 4, sampling.max_new_tokens)
        parts = (requests[batch.start : batch.stop] for batch in batches)
        return [one for part in parts for one in self._generate(part, sampling, stop)], None

    @torch.no_grad()
    def _generate(
        self, requests: Sequence[Request], sampling: Sampling, stop: Collection[int]
    ) -> list[Completion]:
        rows = [torch.tensor(prompt, device=self.device) for prompt, _ in requests]
        ids = pad_sequence(rows, batch_first=True, padding_value=self.pad, padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], True, padding_side="left")
        shape = {
            name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "min_p")
        }
        config = GenerationConfig(
            max_new_tokens=sampling.max_new_tokens,
            min_new_tokens=0 if stop else sampling.max_new_tokens,
            do_sample=sampling.temperature > 0,
            repetition_penalty=1.0,  # or the model's own default would bend the distribution
            eos_token_id=list(stop) or None,
            pad_token_id=self.pad,
            use_cache=True,
            **(shape if sampling.temperature > 0 else {}),
        )
        torch.manual_seed(requests[0][1])
        training, watcher = self.model.training, _Scores(sampling.temperature)
        self.model.eval()  # gradient checkpointing would turn the KV cache off
        try:
            output = self.model.generate(
                input_ids=ids,
                attention_mask=mask,
                generation_config=config,
                logits_processor=[watcher],
            )
        finally:
            self.model.train(training)
        if sampling.progress:
            sampling.progress(len(requests))
        completions = []
        watcher.note(output)
        scores = torch.stack(watcher.steps, dim=2).tolist()
        for reply, (log_probs, entropies) in zip(
            output[:, ids.shape[1] :].tolist(), scores, strict=True
        ):
            end = next((i + 1 for i, token in enumerate(reply) if token in stop), len(reply))
            completions.append(Completion(tuple(reply[:end]), log_probs[:end], entropies[:end]))
        return completions

    def scores(
        self,
        pairs: Sequence[Pair],
        temperature: float = 1.0,
        work: object = None,
        checkpointing: bool = False,
        entropy: Entropy = "none",
    ) -> Tensor:
        rows = [torch.tensor(inputs_of(pair), device=self.device) for pair in pairs]
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            ids = pad_sequence(rows, batch_first=True)
            logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        scores = []
        for row, (prompt, reply) in zip(logits.unbind(), pairs, strict=True):
            window = row[len(prompt) - 1 :][: len(reply)].float() / temperature
            targets = torch.tensor(reply, device=self.device)
            scores.append(_scores(window.log_softmax(-1), targets, entropy != "none"))
        return pad_sequence(scores, batch_first=True)
