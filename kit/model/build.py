"""From a loaded model to a policy: the engine that passes the self-test, and its batch size."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from typing import Any, get_args

import torch

from kit.hardware import Hardware
from kit.model import adapter, families, selftest, shards
from kit.model.batching import Budget
from kit.model.decode import Capture, cuda_graph
from kit.model.engine import Engine
from kit.model.general import GeneralEngine, Scoring
from kit.model.policy import Loaded, LoraPolicy
from kit.model.renderer import Renderer
from kit.model.sample import NotFinite
from kit.model.tree import Tokens
from kit.model.vision import Vision
from kit.types import KitError, Query

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@shards.jointly
def build_policy(model: Any, tokenizer: Any, loaded: Loaded, processor: Any = None) -> LoraPolicy:
    """Raises NotFinite if the model overflows in its precision."""
    adapter.keep_in_fp32(model)
    model.eval()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ends = model.generation_config.eos_token_id
    stop = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    loaded = replace(loaded, adapter_fingerprint=adapter.fingerprint(adapter.own(model)))
    vision = Vision.of(model.get_base_model(), processor, loaded.image_size)
    renderer = Renderer(tokenizer, stop, loaded.thinking, vision)
    if loaded.chat_template:  # so that an export of a base model stops where a turn ends
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(renderer.end)

    def prompt(question: str) -> Tokens:
        return renderer.prompt(Query([{"role": "user", "content": question}]))

    engine = engine_for(model, prompt, DTYPES[loaded.precision], loaded.hardware, vision)
    if engine.fallback:
        print(engine.fallback)
        loaded = replace(loaded, fallbacks=(*loaded.fallbacks, engine.fallback))
    budget = budget_for(model, engine, loaded.hardware, loaded.shards)
    return LoraPolicy(model, renderer, loaded, engine, budget)


def engine_for(
    model: Any,
    encode: selftest.Encode,
    dtype: torch.dtype,
    hardware: Hardware,
    vision: Vision | None = None,
) -> Engine | GeneralEngine:
    """Return the fastest engine that can be trusted here. Its `fallback` says what it gave up."""
    for module in model.modules():
        # On some CPUs bitsandbytes would repack its weights for a kernel that has no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if hasattr(module, "compute_dtype"):  # a checkpoint in 4 bits may ask a T4 for bf16
            module.compute_dtype = dtype
    if not (why := families.obstacle(model)):
        try:
            fast = Engine(model, dtype, can_merge(model, dtype, hardware), vision)
            why = _fault(encode, fast)
        except Exception as error:  # whatever broke, the general engine may not depend on it
            why = f"it failed on this model ({type(error).__name__}: {error})"
        if not why:
            if fast.device.type == "cuda" and not shards.is_sharded(model):
                capture_steps(fast, encode, cuda_graph)
            fast.general = lambda: general_engine(model, encode, dtype, vision)
            return fast
        why = f"the fast engine can't be trusted here, as {why}"
    engine = general_engine(model, encode, dtype, vision, can_merge(model, dtype, hardware))
    engine.fallback = f"Using the general engine, which is slower: {why}. {engine.fallback}".strip()
    return engine


def general_engine(
    model: Any,
    encode: selftest.Encode,
    dtype: torch.dtype,
    vision: Vision | None = None,
    merge: bool = False,
) -> GeneralEngine:
    """Give up one shortcut after another, until the self-test passes."""
    merging = (True, False) if merge else (False,)
    for caches, merges, scoring in product((True, False), merging, get_args(Scoring)):
        engine = GeneralEngine(model, dtype, vision, scoring, caches, merges)
        try:
            fault = _fault(encode, engine)
        except NotFinite:
            raise
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        if not fault:
            lost = ["It runs a prompt again for each reply."] * (scoring != "shared")
            lost += ["It runs a reply again for each token."] * (not caches)
            engine.fallback = " ".join(lost)
            return engine
    raise KitError(f"This model's own forward pass can't be trained through here: {fault}")


def _fault(encode: selftest.Encode, engine: Engine | GeneralEngine) -> str | None:
    engine.is_exact = engine.dtype == torch.float32 and not _is_quantized(engine.model)
    engine.is_exact &= torch.get_float32_matmul_precision() == "highest"
    limits = selftest.EXACT if engine.is_exact else selftest.ROUGH
    return selftest.measure(encode, engine).beyond(limits)


def capture_steps(engine: Engine, encode: selftest.Encode, capture: Capture) -> None:
    """Have the engine replay its decoding step, if a replay draws what the step does."""
    if fault := selftest.replay_fault(encode, engine, capture):
        engine.fallback = f"Sampling without CUDA graphs, which is slower: {fault}."
    else:
        engine.pace = replace(engine.pace, capture=capture)


def budget_for(
    model: Any, engine: Engine | GeneralEngine, hardware: Hardware, shares: int = 1
) -> Budget:
    """Size batches by an estimate of the bytes that each token takes.

    The weights may be split into `shares`, of which this process has one.
    """
    config, merge = model.config.get_text_config(), engine.merge
    hidden, layers = config.hidden_size, config.num_hidden_layers
    widths = [getattr(m, "out_features", 0) for m in model.get_decoder().modules()]
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else max(*widths, 4 * hidden)
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = experts * (getattr(config, "moe_intermediate_size", inner) + hidden)
    if half := engine.dtype != torch.float32:  # beside the fp32 copies that norms keep
        in_layer = 3 * (8 * hidden + 4 * inner)
    else:
        lean = merge and isinstance(engine, Engine)
        in_layer = 4 * ((5 if lean else 8) * hidden + (3 if lean else 4) * inner)
    if isinstance(engine, GeneralEngine):  # PEFT keeps each layer's input, and in fp32
        in_layer += 4 * (6 * hidden + inner)
    cached = 2 * layers * _keys_of_a_token(config) * (2 if half else 4)
    # Recomputing keeps each layer's input, keys and values, and the activations of one or two.
    recomputed = layers * 4 * hidden + cached + 2 * in_layer
    # The adapter has a gradient, and Adam two moments, and the engine keeps a copy.
    adapter_bytes = 16 * sum(p.numel() for p in adapter.parameters(model).values())
    held = model.get_memory_footprint() + _copies(model, engine.dtype) * merge + adapter_bytes
    held -= shards.bytes_saved(model, shares) if shares > 1 else 0
    tokens = (hardware.batch_tokens(held, size) for size in (layers * in_layer, recomputed))
    return Budget(next(tokens), next(tokens), hardware.cached_tokens(held, cached))


def _keys_of_a_token(config: Any) -> int:
    """Return how many numbers a layer caches as a token's keys. Layers may differ, or have none."""
    try:
        return int(config.num_key_value_heads * families.head_size(config))
    except (AttributeError, TypeError, RuntimeError):
        return int(config.hidden_size)


def can_merge(model: Any, dtype: torch.dtype, hardware: Hardware) -> bool:
    is_whole = not (_is_quantized(model) or shards.is_sharded(model))
    return is_whole and hardware.can_spare(_copies(model, dtype))


def _is_quantized(model: Any) -> bool:
    return any(not p.is_floating_point() or p.element_size() == 1 for p in model.parameters())


def _copies(model: Any, dtype: torch.dtype) -> int:
    """Merging keeps a copy of the layers' weights, and in fp32 on a CPU a packed one too."""
    weights = model.get_decoder().num_parameters(exclude_embeddings=True)
    return (8 if dtype == torch.float32 else 2) * int(weights)
