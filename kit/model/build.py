"""From a loaded model to a policy: the engine that passes the self-test, and its batch size."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from kit.hardware import Hardware
from kit.model import adapter, families, selftest
from kit.model.batching import Budget
from kit.model.decode import Capture, cuda_graph
from kit.model.engine import Engine
from kit.model.plain import PlainEngine
from kit.model.policy import Loaded, LoraPolicy
from kit.model.renderer import Renderer
from kit.model.tree import Tokens
from kit.types import Query

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def build_policy(model: Any, tokenizer: Any, loaded: Loaded) -> LoraPolicy:
    """Raises NotFinite if the model overflows in its precision."""
    adapter.keep_in_fp32(model)
    model.eval()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ends = model.generation_config.eos_token_id
    stop = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    loaded = replace(loaded, adapter_fingerprint=adapter.fingerprint(adapter.own(model)))
    renderer = Renderer(tokenizer, stop, loaded.thinking)
    if loaded.chat_template:  # so that an export of a base model stops where a turn ends
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(renderer.end)

    def prompt(question: str) -> Tokens:
        return renderer.prompt(Query([{"role": "user", "content": question}]))

    dtype = DTYPES[loaded.precision]
    engine: Engine | PlainEngine | str
    if isinstance(engine := fast_engine(model, prompt, dtype, loaded.hardware), str):
        line = f"Using the plain, slower path: {engine}."
        engine = PlainEngine(model, dtype, tokenizer.pad_token_id)
        selftest.measure(prompt, engine, engine)  # it may overflow too
    else:
        line = engine.fallback
    if line:
        print(line)
        loaded = replace(loaded, fallbacks=(*loaded.fallbacks, line))
    return LoraPolicy(model, renderer, loaded, engine, budget_for(model, engine, loaded.hardware))


def fast_engine(
    model: Any, encode: selftest.Encode, dtype: torch.dtype, hardware: Hardware
) -> Engine | str:
    """Return the fast engine, or why it can't be trusted here."""
    for module in model.modules():
        # On some CPUs bitsandbytes would repack its weights for a kernel that has no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if obstacle := families.obstacle(model):
        return obstacle
    quantized = not all(parameter.is_floating_point() for parameter in model.parameters())
    try:
        engine = Engine(model, dtype, merge=not quantized and can_merge(model, dtype, hardware))
        gaps = selftest.measure(encode, engine, PlainEngine(model, dtype, pad=0))
    except Exception as error:  # whatever broke, the plain path may not depend on it
        return f"the fast path failed on this model ({type(error).__name__}: {error})"
    engine.is_exact = dtype == torch.float32 and not quantized
    engine.is_exact &= torch.get_float32_matmul_precision() == "highest"
    if fault := gaps.beyond(selftest.EXACT if engine.is_exact else selftest.ROUGH):
        return fault
    if engine.device.type == "cuda":
        capture_steps(engine, encode, cuda_graph)
    return engine


def capture_steps(engine: Engine, encode: selftest.Encode, capture: Capture) -> None:
    """Have the engine replay its decoding step, if a replay draws what the step does."""
    if fault := selftest.replay_fault(encode, engine, capture):
        engine.fallback = f"Sampling without CUDA graphs, which is slower: {fault}."
    else:
        engine.pace = replace(engine.pace, capture=capture)


def budget_for(model: Any, engine: Engine | PlainEngine, hardware: Hardware) -> Budget:
    """Size batches by an estimate of the bytes that each token takes."""
    config, merge = model.config.get_text_config(), isinstance(engine, Engine) and engine.merge
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if engine.dtype != torch.float32:  # half precision, beside the fp32 copies that norms keep
        in_layer = 3 * (8 * config.hidden_size + 4 * inner)
    else:
        in_layer = 4 * ((5 if merge else 8) * config.hidden_size + (3 if merge else 4) * inner)
    layers, half = config.num_hidden_layers, engine.dtype != torch.float32
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    cached = layers * 2 * kv_heads * families.head_size(config) * (2 if half else 4)
    # Recomputing keeps each layer's input, keys and values, and the activations of one or two.
    recomputed = layers * 4 * config.hidden_size + cached + 2 * in_layer
    # The adapter has a gradient, and Adam two moments, and the engine keeps a copy.
    adapter_bytes = 16 * sum(p.numel() for p in adapter.parameters(model).values())
    held = model.get_memory_footprint() + _copies(model, engine.dtype) * merge + adapter_bytes
    tokens = (hardware.batch_tokens(held, size) for size in (layers * in_layer, recomputed))
    return Budget(next(tokens), next(tokens), hardware.cached_tokens(held, cached))


def can_merge(model: Any, dtype: torch.dtype, hardware: Hardware) -> bool:
    return hardware.can_spare(_copies(model, dtype))


def _copies(model: Any, dtype: torch.dtype) -> int:
    """Merging keeps a copy of the layers' weights, and in fp32 on a CPU a packed one too."""
    return (8 if dtype == torch.float32 else 2) * int(model.num_parameters(exclude_embeddings=True))
