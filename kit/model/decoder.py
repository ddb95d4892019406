"""The model's forward pass, as the kit's own loop over its layers.

It takes only weights, linear layers and the embedding from the loaded model. So it doesn't matter
who loaded the model or which `forward` methods were replaced, as Unsloth's are on a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from kit.model import families
from kit.model.head import Head
from kit.model.linear import Merged, Projection, merged

# Takes a layer's number, [tokens, heads of q, k and v, head size] and the layer's window.
Attention = Callable[[int, Tensor, int | None], Tensor]
# Applies a projection to an input, and adds a residual.
Project = Callable[[Any, Tensor, Tensor | None], Tensor]


def apply(projection: Projection | Merged, x: Tensor, residual: Tensor | None) -> Tensor:
    return projection(x, residual)


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class Layer:
    kind: str  # full_attention or sliding_attention
    rope: str  # its kind, or "" if it doesn't rotate
    qkv: Any
    out: Any
    gate_up: Any
    down: Any
    qk_gain: Tensor | None
    out_gain: Tensor | None
    down_gain: Tensor | None

    def merged(self) -> Layer:
        parts = ("qkv", "out", "gate_up", "down")
        whole: dict[str, Any] = {name: merged(getattr(self, name)) for name in parts}
        return replace(self, **whole)


def _parts(module: Any, *names: str) -> list[Any]:
    """Return projections that read one input. A model has them either joined or apart."""
    return [getattr(module, f"{name}_proj") for name in names if hasattr(module, f"{name}_proj")]


def _length(x: Tensor, epsilon: Tensor) -> Tensor:
    return torch.hypot(torch.linalg.vector_norm(x, dim=-1, keepdim=True), epsilon)


def _gated(gate_up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return activation(gate).mul_(up)


class _Normalize(torch.autograd.Function):
    """Divides rows by their length. With a gain of sqrt(size), that is an RMS norm."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: Tensor) -> Tensor:
        length = _length(x, epsilon)
        y: Tensor = x / length
        ctx.save_for_backward(y, length)
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        y, length = ctx.saved_tensors
        along: Tensor = torch.linalg.vecdot(grad_output, y)[..., None]
        return torch.addcmul(grad_output, y, along, value=-1).div_(length), None


class _Gate(torch.autograd.Function):
    """The MLP's activation(gate) * up. The activation is computed again, to save its memory."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return _gated(gate_up, activation)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        gate, up = ctx.saved_tensors[0].detach().chunk(2, dim=1)
        with torch.enable_grad():
            active = ctx.activation(gate.requires_grad_())
        (grad_gate,) = torch.autograd.grad(active, gate, grad_output * up)
        return torch.cat([grad_gate, active.mul_(grad_output)], dim=1), None


class Decoder:
    """The residual stream stays in fp32, so only projections and attention can overflow fp16."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        base = model.get_base_model()
        config = self.config = base.config.get_text_config()
        self.family = families.FAMILIES[config.model_type]
        self.dtype, self.head = dtype, Head(base, dtype)
        self.device = self.head.weight.device
        self._embedding = base.get_input_embeddings()  # Gemma's also scales what it looks up
        self._on_embedding = getattr(config, "embedding_multiplier", 1)
        self._on_residual = getattr(config, "residual_multiplier", 1)
        self.activation = ACT2FN[
            getattr(config, "hidden_activation", None) or config.hidden_act
        ].forward

        size, kinds = families.head_size(config), families.layer_types(config)
        self.shape = Shape(len(kinds), config.num_attention_heads, config.num_key_value_heads, size)
        self._epsilons = {
            n: torch.tensor((n * config.rms_norm_eps) ** 0.5, device=self.device)
            for n in (config.hidden_size, size)
        }
        rotates = getattr(config, "no_rope_layers", None) or [1] * len(kinds)  # 1 is with RoPE
        ropes = [kind * flag for kind, flag in zip(kinds, rotates, strict=False)]
        self._ropes = {rope: self._rope(rope) for rope in set(ropes)}
        self._rotated = 2 * len(families.rope(config, kinds[0])[0])  # of a head's numbers
        self._modules = list(zip(base.get_decoder().layers, kinds, ropes, strict=True))
        self._final_gain = self._gain(base.get_decoder().norm)

    def layers(self, adapter: str | None) -> list[Layer]:
        """Return the layers with one of the model's adapters, or with none."""
        return [self._layer(module, kind, rope, adapter) for module, kind, rope in self._modules]

    def embed(self, ids: Tensor) -> Tensor:
        x: Tensor = self._embedding(ids).detach().float()
        return x if self._on_embedding == 1 else x * self._on_embedding

    def forward(
        self,
        layers: Sequence[Layer],
        x: Tensor,
        positions: Tensor,
        attention: Attention,
        project: Project = apply,
        checkpointing: bool = False,
    ) -> Tensor:
        """Return the last hidden states for a flat row of embeddings: [tokens, hidden size]."""
        rotations = {}
        for kind, (frequencies, factor) in self._ropes.items():
            angles = positions.view(-1, 1, 1) * frequencies
            rotations[kind] = angles.cos().mul_(factor), angles.sin().mul_(factor)
        for number, layer in enumerate(layers):
            run = partial(self._block, number, layer, rotations[layer.rope], attention, project)
            x = checkpoint(run, x, use_reentrant=False) if checkpointing else run(x)
        return self._normalize(x) * self._final_gain

    def _block(
        self,
        number: int,
        layer: Layer,
        rotation: tuple[Tensor, Tensor],
        attention: Attention,
        project: Project,
        x: Tensor,
    ) -> Tensor:
        def add(projection: Any, inputs: Tensor, gain: Tensor | None) -> Tensor:
            if self._on_residual != 1:
                return x.add(project(projection, inputs, None), alpha=self._on_residual)
            if gain is None:
                return project(projection, inputs, x)
            return x + self._normalize(project(projection, inputs, None).float()) * gain

        size, (cos, sin) = self.shape.head_size, rotation
        qkv = project(layer.qkv, self._normalize(x), None).view(x.shape[0], -1, size)
        if layer.qk_gain is not None:
            qk, v = qkv.float().tensor_split([len(layer.qk_gain)], dim=1)
            qkv = torch.cat([self._normalize(qk) * layer.qk_gain, v], dim=1)
        qkv = torch.addcmul(qkv * cos, self._partners(qkv), sin)
        window = self.config.sliding_window if layer.kind == "sliding_attention" else None
        x = add(layer.out, attention(number, qkv, window), layer.out_gain)

        gate_up = project(layer.gate_up, self._normalize(x), None)
        gate = _Gate.apply if gate_up.requires_grad else _gated
        return add(layer.down, gate(gate_up, self.activation), layer.down_gain)

    def _partners(self, heads: Tensor) -> Tensor:
        """Return the number that each of a head's is rotated with."""
        if self._rotated == heads.shape[-1]:
            return heads.roll(self._rotated // 2, -1)
        first, second, rest = heads.tensor_split([self._rotated // 2, self._rotated], dim=-1)
        return torch.cat([second, first, rest], dim=-1)

    def _normalize(self, x: Tensor) -> Tensor:
        epsilon = self._epsilons[x.shape[-1]]
        y: Tensor = _Normalize.apply(x, epsilon) if x.requires_grad else x / _length(x, epsilon)
        return y

    def _gain(self, norm: Any) -> Tensor:
        weight: Tensor = norm.weight.detach().float()
        gain: Tensor = (weight + self.family.norm_offset) * len(weight) ** 0.5
        return gain

    def _rope(self, kind: str) -> tuple[Tensor, Tensor]:
        """Return a frequency and a factor for each number in the heads of q, k and v.

        Values don't rotate, and the queries' factor includes the scale of attention's scores.
        """
        config, shape = self.config, self.shape
        frequencies, factor = families.rope(config, kind) if kind else (torch.zeros(0), 1.0)
        still = torch.zeros(shape.head_size - 2 * len(frequencies))
        factors = torch.cat([torch.full((2 * len(frequencies),), factor), still + 1])
        frequencies = torch.cat([-frequencies, frequencies, still])
        scale = getattr(config, "query_pre_attn_scalar", shape.head_size) ** -0.5
        scale = getattr(config, "attention_multiplier", scale)
        counts = torch.tensor([shape.heads, shape.kv_heads, shape.kv_heads])

        def by_head(*of_q_k_v: Tensor) -> Tensor:
            return torch.stack(of_q_k_v).repeat_interleave(counts, dim=0).to(self.device)

        return (
            by_head(frequencies, frequencies, frequencies * 0),
            by_head(factors * scale, factors, torch.ones_like(factors)),
        )

    def _layer(self, module: Any, kind: str, rope: str, adapter: str | None) -> Layer:
        attention, mlp, family = module.self_attn, module.mlp, self.family
        before_mlp = "pre_feedforward" if family.post_norms else "post_attention"
        qk_gain = None
        if family.qk_norm:
            q_gain = self._gain(attention.q_norm).expand(self.shape.heads, -1)
            k_gain = self._gain(attention.k_norm).expand(self.shape.kv_heads, -1)
            qk_gain = torch.cat([q_gain, k_gain])

        def gain(name: str) -> Tensor:
            return self._gain(getattr(module, f"{name}_layernorm"))

        qkv, gate_up = _parts(attention, "qkv", "q", "k", "v"), _parts(mlp, "gate_up", "gate", "up")
        return Layer(
            kind,
            rope,
            qkv=Projection(qkv, gain("input"), self.dtype, adapter),
            out=Projection([attention.o_proj], None, self.dtype, adapter),
            gate_up=Projection(gate_up, gain(before_mlp), self.dtype, adapter),
            down=Projection([mlp.down_proj], None, self.dtype, adapter),
            qk_gain=qk_gain,
            out_gain=gain("post_attention") if family.post_norms else None,
            down_gain=gain("post_feedforward") if family.post_norms else None,
        )
