"""Tiny policies whose adapters aren't zero, so that every gradient is exercised."""

import pytest

import kit
from tests import tiny

WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SCALED = {"rope_theta": 1e3, "factor": 8.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
YARN = {"rope_type": "yarn", **SCALED}
BY_LAYER = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
}
LONG = {"rope_type": "longrope", "rope_theta": 1e3, "partial_rotary_factor": 0.75}
LONG |= {"short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 4.0, 8.0]}
MULTIPLIED = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2}
MULTIPLIED |= {"residual_multiplier": 0.5, "logits_scaling": 2.0}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "qwen2": {"use_sliding_window": True, "tie_word_embeddings": True, **WINDOWED},
    "qwen3": {"use_sliding_window": True, "rope_parameters": YARN, **WINDOWED},
    "mistral": {"sliding_window": 5},
    "ministral3": {"rope_parameters": {**YARN, "llama_4_scaling_beta": 0.1}},
    "smollm3": {"no_rope_layers": [1, 0]},
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 256},
    "granite": MULTIPLIED,
    "gemma": {},
    "gemma2": {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 16, **WINDOWED},
    "gemma3_text": {"query_pre_attn_scalar": 16, "rope_parameters": BY_LAYER, **WINDOWED},
}


def load(folder, **options):
    return nudged(kit.load_model(folder, backend="transformers", lora_rank=4, **options))


def nudged(loaded):
    import torch

    from kit.model import adapter

    generator = torch.Generator().manual_seed(0)
    weights = adapter.snapshot(loaded.model)
    noise = {n: 0.03 * torch.randn(w.shape, generator=generator) for n, w in weights.items()}
    adapter.assign(loaded.model, noise)
    return loaded


def plainest_engine(model):
    """The model's own forward and head on a whole row for each reply, with no cache."""
    from kit.model.general import GeneralEngine

    return GeneralEngine(model, model.get_input_embeddings().weight.dtype, None, "own head", False)


def on_the_general_engine(policy):
    from kit.model.build import general_engine
    from kit.model.policy import LoraPolicy

    model, vision = policy.model, policy.renderer.vision
    engine = general_engine(
        model, policy.tokenizer.encode, policy.engine.dtype, vision, policy.engine.merge
    )
    assert not engine.fallback
    return LoraPolicy(model, policy.renderer, policy.loaded, engine, policy.budget)


@pytest.fixture
def policy(tiny_model):
    return load(tiny_model)


@pytest.fixture(scope="session", params=ARCHITECTURES)
def architecture(request, tiny_model, tmp_path_factory):
    """The folder of a tiny model of each kind that the fast engine serves."""
    import torch
    from safetensors.torch import load_file, save

    folder = tmp_path_factory.mktemp(request.param)
    tiny.build(folder, request.param, tiny_model, **ARCHITECTURES[request.param])
    # A new model's norms and biases are all alike, which would hide a mix-up between them.
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for weight in weights.values():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
    (folder / "model.safetensors").write_bytes(save(weights, {"format": "pt"}))
    return folder
