"""From a loaded model to a policy: the engine that passes the self-test, and its batch size."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from kit.model import adapter, families, selftest
from kit.model.batching import Budget
from kit.model.engine import Engine
from kit.model.plain import PlainEngine
from kit.model.policy import Loaded, LoraPolicy
from kit.model.renderer import Renderer
from kit.model.sample import NotFinite

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def build_policy(model: Any, tokenizer: Any, loaded: Loaded) -> LoraPolicy:
    """Raises NotFinite if the model overflows in its precision."""
    for parameter in adapter.parameters(model).values():
        parameter.data = parameter.data.float()  # small updates are lost in half precision
    for module in model.modules():
        # On some CPUs bitsandbytes would repack its weights for a kernel that has no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    model.eval()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ends = model.generation_config.eos_token_id
    stop = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    loaded = replace(loaded, adapter_fingerprint=adapter.fingerprint(adapter.own(model)))
    renderer = Renderer(tokenizer, stop, loaded.thinking)
    if loaded.chat_template:  # so that an export of a base model stops where a turn ends
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(renderer.end)

    # Merging keeps an fp32 copy of the layers' weights, and on some CPUs a packed one too.
    copies = 8 * model.num_parameters(exclude_embeddings=True)
    merge = not loaded.load_in_4bit and loaded.hardware.can_spare(copies)
    plain = PlainEngine(model, DTYPES[loaded.precision], tokenizer.pad_token_id)
    tested = families.obstacle(model) or _tested(model, renderer, plain, loaded, merge)
    engine = tested if isinstance(tested, Engine) else plain
    if engine is plain:
        selftest.measure(model, renderer, plain, plain)
        print(line := f"Using the plain, slower path: {tested}.")
        merge, loaded = False, replace(loaded, fallbacks=(*loaded.fallbacks, line))

    weight_bytes = model.get_memory_footprint() + copies * merge
    tokens = loaded.hardware.batch_tokens(weight_bytes, _token_bytes(model, loaded, merge))
    return LoraPolicy(model, renderer, loaded, engine, Budget(tokens))


def _tested(
    model: Any, renderer: Renderer, plain: PlainEngine, loaded: Loaded, merge: bool
) -> Engine | str:
    """Return the fast engine, or why it can't be trusted here."""
    try:
        engine = Engine(model, plain.dtype, merge)
        gaps = selftest.measure(model, renderer, engine, plain)
    except Exception as error:  # whatever broke, the plain path may not depend on it
        if isinstance(error, NotFinite) and loaded.precision == "fp16":
            raise
        return f"the fast path failed on this model ({type(error).__name__}: {error})"
    exact = loaded.precision == "fp32" and not loaded.load_in_4bit
    exact &= torch.get_float32_matmul_precision() == "highest"
    return gaps.beyond(selftest.EXACT if exact else selftest.ROUGH) or engine


def _token_bytes(model: Any, loaded: Loaded, merge: bool) -> int:
    """Estimate what a backward pass holds for each token."""
    config = model.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if loaded.precision != "fp32":  # half precision, beside the fp32 copies that norms keep
        return int(3 * config.num_hidden_layers * (8 * config.hidden_size + 4 * inner))
    widths = (5 if merge else 8) * config.hidden_size + (3 if merge else 4) * inner
    return int(4 * config.num_hidden_layers * widths)
