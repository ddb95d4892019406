"""`kit.GRPOTrainer`: TRL's trainer, with the kit's engine to draw replies and to score them.

TRL's loop runs as written. It gets a batch's log-probabilities as one tensor, and computes any loss
from them. On fresh samples they are the sampler's own, so they cost nothing. The model runs only
when their gradient arrives, once for each optimizer step: rows whose gradient is zero are skipped,
repeats are summed, and the rest go through in batches that are sized by tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.image_utils import load_image

from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.model.sampler import Recording, Sampler
from kit.model.scorer import Scorer
from kit.model.shards import jointly
from kit.model.tree import Pair, Tokens
from kit.model.vision import AsGiven, has_pictures, plain
from kit.train import serving, trl
from kit.train.script_config import GRPOConfig
from kit.types import KitError, Sampling


class _Deferred(torch.autograd.Function):
    """Scores that were computed with no graph. `backward` turns their gradient into the model's."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, backward: Callable[[Tensor], Any], *_: Tensor) -> Tensor:
        ctx.to_parameters = backward
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.to_parameters(gradient)


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes the arguments of TRL's `GRPOTrainer`. The `model` may also be from `kit.load_model`.

    `sampler` and `scorer` are None where TRL's own method does the work.
    """

    def __init__(
        self, model: Any, reward_funcs: Any = None, args: Any = None, *more: Any, **named: Any
    ) -> None:
        policy = model if isinstance(model, LoraPolicy) else None
        if policy:
            model = policy.model
            if len(more) < 3:
                vision = policy.renderer.vision
                named.setdefault(
                    "processing_class", vision.processor if vision else policy.tokenizer
                )
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = GRPOConfig(f"{Path(name).name}-GRPO")
        trl.use_one_card(args)
        weights = {} if isinstance(model, str) else adapter.snapshot(model)
        super().__init__(model, reward_funcs, args, *more, **named)
        adapter.keep_in_fp32(self.model, weights)  # TRL casts a quantised model's adapter to bf16
        if policy:
            self.eos_token_ids = sorted(policy.renderer.stop)

        self.sampler: Sampler | None
        self.scorer: Scorer | None
        self.sampler, self.scorer, remarks = serving.choose(self, policy)
        if policy and policy.loaded.shards > 1 and not (self.sampler and self.scorer):
            raise KitError(f"Only the kit's engine can run a sharded model. {remarks[-1]}")
        for remark in remarks:
            self.accelerator.print(f"grpo-kit: {remark}")
        self.recording = Recording()  # of the batch that was drawn last
        # TRL has the tokenizer's ids, and in those all pictures look alike.
        self._seen: list[Tokens] = []  # the prompts being generated for, if any has a picture
        self._seen_in: dict[bool, list[Tokens]] = {}  # the same of the batches that TRL holds
        self._fresh: dict[Pair, Tensor] = {}  # that batch's scores, as they were drawn
        self._drawn_at = -1  # the optimizer step whose weights drew it
        self._pending: dict[Pair, Tensor] = {}  # the gradient of each reply's scores in this step
        self._sampled: dict[Pair, Tensor] = {}  # those that TRL had from an inexact sampler

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._pending, self._sampled, self._drawn_at = {}, {}, -1  # a call may have been stopped
        return super().train(*args, **kwargs)

    # Sampling

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        seen, self._seen = self._seen, []
        if seen and self.scorer:  # TRL will shuffle the rows, so each gets its number, below 0
            self._seen_in[self.model.training] = seen
            batch["prompt_ids"][:, -1] = -1 - torch.arange(len(seen))
        return batch

    def _generate(self, prompts: list[Any]) -> Any:
        self.recording = Recording(keep_graph=bool(self.scorer and self.model.training))
        batch = super()._generate(prompts)
        keyed = self._keyed(batch[0], prompts)
        self._seen = keyed if has_pictures(keyed) else []
        batch = [*map(plain, batch[0])], *batch[1:]
        pairs = [(prompt, tuple(ids)) for prompt, ids in zip(keyed, batch[1], strict=True)]
        scores = map(self.recording.scores, pairs, batch[2] or [None] * len(pairs))
        self._fresh = {pair: s for pair, s in zip(pairs, scores, strict=True) if s is not None}
        self._drawn_at = self.state.global_step
        return batch

    @jointly  # one process may take more turns than another
    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        return super()._tool_call_loop(*args, **kwargs)

    @property
    def _known(self) -> dict[Pair, Tensor]:
        """The fresh scores, unless they are a server's, and lack something that is needed."""
        is_filtered = (self.top_k or 0) > 0 or (self.top_p or 1) < 1 or self.min_p
        needs_ours = is_filtered or self.top_entropy_quantile < 1
        return {} if self.sampler and self.sampler.is_remote and needs_ours else self._fresh

    def _keyed(self, prompt_ids: list[list[int]], prompts: Sequence[Any]) -> list[Tokens]:
        """Return prompts with the patches of the pictures in their messages."""
        images = [
            [part["image"] for part in _parts(prompt) if part["type"] == "image"]
            for prompt in prompts
        ]
        return self._with_patches(prompt_ids, images)

    def _with_patches(self, prompt_ids: list[list[int]], images: Any) -> list[Tokens]:
        served = self.sampler or self.scorer
        if not (served and (vision := served.engine.vision) and any(images or ())):
            return [*map(tuple, prompt_ids)]
        shown = {id(image): image for own in images for image in own or ()}
        known = {key: AsGiven.of(load_image(image)) for key, image in shown.items()}
        rows = zip(prompt_ids, images, strict=True)
        return [vision.keyed(ids, [known[id(image)] for image in own or ()]) for ids, own in rows]

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.sampler:
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        seeds = torch.randint(2**62, (len(prompt_ids),)).tolist()  # TRL saves this generator
        shape = self.temperature, self.top_p or 1.0, max(self.top_k or 0, 0), self.min_p or 0.0
        completions = self.sampler.draw(
            list(zip(self._with_patches(prompt_ids, images), seeds, strict=True)),
            Sampling(self.max_completion_length, *shape),
            self.eos_token_ids,
            self.recording,
            continues=bool(self.recording.drawn),
        )
        return [list(completion.ids) for completion in completions], None

    # Scoring

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self.scorer:
            with trl.scoring_on(input_ids.device, self._entropy_bonus_enabled):
                return super()._get_per_token_logps_and_entropies(
                    model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
                )
        pairs = _unpadded(input_ids, attention_mask, logits_to_keep)
        for row, (prompt, reply) in enumerate(pairs):
            if self._seen or prompt[-1] < 0:
                seen = self._seen_in[self.model.training] if prompt[-1] < 0 else self._seen
                pairs[row] = seen[-1 - prompt[-1] if prompt[-1] < 0 else row], reply
        # For a KL term, TRL asks again with the adapter switched off, or with a copy of its start.
        is_fresh = self._drawn_at == self.state.global_step and adapter.is_active(self.model)
        known, sampled = (self._known, self._fresh) if is_fresh else ({}, {})
        missing = (pair for pair in pairs if pair[1] and pair not in known)
        known = known | self.scorer.score(missing, self.temperature)
        scores = torch.zeros(len(pairs), logits_to_keep, 2, device=input_ids.device)
        for row, pair in zip(scores, pairs, strict=True):
            if pair[1]:
                row[: len(pair[1])] = known[pair]
        is_exact = self.scorer.engine.is_exact and not (self.sampler and self.sampler.is_remote)
        backward = partial(self._backward, pairs, {} if is_exact else sampled)
        scores = _Deferred.apply(scores, backward, *self.scorer.parameters)
        return scores[..., 0], scores[..., 1], None

    def _backward(
        self, pairs: Sequence[Pair], sampled: dict[Pair, Tensor], gradient: Tensor
    ) -> Sequence[Tensor | None]:
        """Collect the gradients of a step's micro-batches, and go through the model at the last."""
        assert self.scorer
        for pair, row in zip(pairs, gradient.cpu(), strict=True):
            if row.any():
                self._pending[pair] = row[: len(pair[1])] + self._pending.get(pair, 0)
        self._sampled |= sampled
        if not self.accelerator.sync_gradients:
            return [None] * len(self.scorer.parameters)
        weights, sampled, self._pending, self._sampled = self._pending, self._sampled, {}, {}
        total, _ = self.scorer.gradient(weights, self.temperature, self.recording.work, sampled)
        if self.scorer.gaps:
            gap = float(torch.cat(self.scorer.gaps).mean())
            self._metrics["train"]["sampling/sampling_logp_difference/mean"].append(gap)
        # The engine doesn't call the model's forward, so DDP doesn't average for it.
        return self.scorer.by_parameter(self.accelerator.reduce(total, "mean"))


def _parts(prompt: Any) -> list[dict[str, Any]]:
    contents = [] if isinstance(prompt, str) else [message["content"] for message in prompt]
    return [part for content in contents if isinstance(content, list) for part in content]


def _unpadded(ids: Tensor, mask: Tensor, completion_width: int) -> list[Pair]:
    """Return each row's prompt and completion. A completion that TRL has masked out is empty."""

    def kept(tokens: list[int], seen: list[int]) -> tuple[int, ...]:
        return tuple(token for token, keep in zip(tokens, seen, strict=True) if keep)

    cut = ids.shape[1] - completion_width
    rows = zip(ids.tolist(), mask.tolist(), strict=True)
    return [(kept(row[:cut], seen[:cut]), kept(row[cut:], seen[cut:])) for row, seen in rows]
