"""Runs the model's own layers over a flat row of tokens, with the kit's attention in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor
from transformers import AttentionInterface

from kit.model.products import lora_product, project
from kit.model.tape import Tape
from kit.model.tree import Tree, TreeAttention

Attention = Callable[[int, Tensor, Tensor, Tensor, float, int | None], Tensor]

# In these, tokens meet only in attention, and tests hold the fast path to the plain one.
SERVED = ("llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **kwargs: Any
) -> tuple[Tensor, None]:
    q = query.squeeze(0).unflatten(0, (key.shape[1], -1))
    k, v = key.squeeze(0).to(value.dtype), value.squeeze(0)
    attention: Attention = kwargs["kit_attention"]
    window = kwargs.get("sliding_window")
    output = attention(module.layer_idx, q.to(v.dtype), k, v, kwargs["scaling"], window)
    return output.flatten(0, 1).transpose(0, 1)[None], None


AttentionInterface.register("grpo_kit", _attend)


def obstacle(config: Any) -> str | None:
    """Say why the fast path can't serve a model."""
    if config.model_type not in SERVED:
        return f"it doesn't know the architecture `{config.model_type}`"
    if any(kind in str(config.rope_parameters) for kind in ("dynamic", "longrope")):
        return "this model's positions depend on the sequence length"
    if getattr(config, "use_bidirectional_attention", False):
        return "this model's attention isn't causal"
    return None


@dataclass(frozen=True)
class Prefix:
    """A tree that has been run: its last hidden states, and its keys and values by layer."""

    tree: Tree
    hidden: Tensor
    cache: dict[int, tuple[Tensor, Tensor]]
    tape: Tape | None = None  # of the replies that were drawn after it


class Engine:
    def __init__(self, model: Any) -> None:
        base = model.get_base_model()
        self.config = base.config
        self.decoder = base.model
        self.head: Tensor = base.lm_head.weight
        self.softcap: float | None = getattr(self.config, "final_logit_softcapping", None)
        self.device = self.head.device
        self._layers = [
            layer
            for layer in base.modules()
            if type(layer) is LoraLinear and self.head.is_cpu and self.head.dtype == torch.float32
        ]
        self.records = bool(self._layers)  # only these layers can use a tape
        self._tape: Tape | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Put the fast layers in place. A checkpointed backward pass must be inside this too."""
        before = self.config._attn_implementation
        if before == "grpo_kit":
            yield
            return
        try:
            self.config._attn_implementation = "grpo_kit"
            for number, layer in enumerate(self._layers):
                a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
                weights = (layer.weight, a, b, layer.scaling["default"])
                layer.forward = partial(self._linear, number, weights, layer.bias)
            yield
        finally:
            self.config._attn_implementation = before
            for layer in self._layers:
                vars(layer).pop("forward", None)

    def _linear(
        self,
        number: int,
        weights: tuple[Tensor, Tensor, Tensor, float],
        bias: Tensor | None,
        x: Tensor,
    ) -> Tensor:
        known = self._tape.play(number) if self._tape else None
        y = lora_product(x.squeeze(0), *weights, known)
        if self._tape and known is None:
            self._tape.outputs[number].append(y)
        return (y if bias is None else y + bias)[None]

    @contextmanager
    def taping(self, tape: Tape | None) -> Iterator[None]:
        """Record the layers' outputs on a tape or, once it is cued, take them from it."""
        self._tape = tape
        try:
            yield
        finally:
            self._tape = None

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        half = self.head.dtype != torch.float32
        with self.active(), torch.autocast(self.device.type, self.head.dtype, enabled=half):
            output = self.decoder(
                input_ids=tokens[None].to(self.device),
                position_ids=positions[None].to(self.device),
                use_cache=False,
                kit_attention=attention,
            )
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden.to(self.head.dtype)

    def run(self, tree: Tree, after: Prefix | None = None) -> Prefix:
        """Run a tree's nodes, less those that `after`, an earlier form of it, has run already."""
        start = len(after.tree) if after else 0
        if after and start == len(tree):
            return Prefix(tree, after.hidden, after.cache)
        attention = TreeAttention(tree, start, after.cache if after else {}, self.device)
        tokens, positions = torch.tensor(tree.tokens[start:]), torch.tensor(tree.positions[start:])
        hidden = self.forward(tokens, positions, attention)
        return Prefix(tree, torch.cat([after.hidden, hidden]) if after else hidden, attention.seen)

    def cap(self, logits: Tensor) -> Tensor:
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def logits(self, hidden: Tensor) -> Tensor:
        return self.cap(project(hidden, self.head).float())
