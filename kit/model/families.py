"""How the model families that the fast engine serves differ from Llama, as data."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


@dataclass(frozen=True)
class Family:
    """Biases, windows, RoPE, multipliers and joined projections are read from the model."""

    norm_offset: float = 0.0  # added to the weights of each RMS norm
    qk_norm: bool = False  # each head's query and key are normalised
    post_norms: bool = False  # the outputs of attention and of the MLP are normalised


# The key is the `model_type` of the language model. Tests hold each to Transformers' own results.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral3": Family(),
    "smollm3": Family(),
    "phi3": Family(),
    "granite": Family(),
    "qwen2": Family(),
    "qwen2_5_vl_text": Family(),
    "qwen3": Family(qk_norm=True),
    "qwen3_vl_text": Family(qk_norm=True),
    "gemma": Family(norm_offset=1),
    "gemma2": Family(norm_offset=1, post_norms=True),
    "gemma3_text": Family(norm_offset=1, post_norms=True, qk_norm=True),
}
# In these, a picture's features only take the place of embeddings. Others also change the
# positions or the mask.
PLAIN_PICTURES = ("idefics3", "smolvlm")


def obstacle(model: Any) -> str | None:
    """Say why the fast engine can't serve a model with its adapter, if it can't."""
    config = model.config.get_text_config()
    if config.model_type not in FAMILIES:
        return f"the fast engine doesn't know the architecture `{config.model_type}`"
    if getattr(config, "use_bidirectional_attention", False):
        return "this model's attention isn't causal"
    if any(getattr(module, "lora_variant", None) for module in model.modules()):
        return "the fast engine doesn't compute DoRA, or any other variant of LoRA"
    own = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    for name, parameter in model.named_parameters():
        is_lora = ".lora_" in name and parameter in own
        if is_lora and not re.search(r"_proj\.lora_[AB]\.\w+\.weight$", name):
            return f"the fast engine doesn't compute the adapter's {name}"
    return None


def longest(config: Any) -> float:
    """Return the length past which a model changes how it treats positions, if it does."""
    rope = config.rope_parameters
    if rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta"):
        return int(rope["original_max_position_embeddings"])
    return config.max_position_embeddings if "dynamic" in str(rope) else float("inf")


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", 0) or int(config.hidden_size // config.num_attention_heads)


def layer_types(config: Any) -> list[str]:
    """Return "full_attention" or "sliding_attention" for each layer."""
    kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return list(getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers)


def rope(config: Any, layer_type: str) -> tuple[Tensor, float]:
    """Return the frequencies of a kind of layer's rotary embedding, and the factor on its table."""
    by_layer = layer_type in config.rope_parameters
    parameters = config.rope_parameters[layer_type] if by_layer else config.rope_parameters
    if parameters["rope_type"] == "default":
        size = int(head_size(config) * parameters.get("partial_rotary_factor", 1))
        return 1 / parameters["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
    scaled = ROPE_INIT_FUNCTIONS[parameters["rope_type"]]
    frequencies, factor = scaled(config, layer_type=layer_type if by_layer else None)
    return frequencies, factor
