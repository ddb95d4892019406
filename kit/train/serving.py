"""Which parts of a TRL script the engine can serve, and why it leaves the others to TRL."""

from __future__ import annotations

import sys
from dataclasses import MISSING, fields
from typing import Any

import torch
from peft import PeftModel

from kit.hardware import detect
from kit.model import adapter
from kit.model.build import budget_for, engine_for
from kit.model.policy import LoraPolicy
from kit.model.sampler import Sampler
from kit.model.scorer import Scorer
from kit.model.vision import Vision
from kit.train import trl
from kit.types import KitError

# Arguments of GRPOConfig that act on the model's own forward pass, and on its own `generate`.
OF_FORWARD = (
    *("neftune_noise_alpha", "use_liger_kernel", "torch_compile", "cast_lm_head_to_fp32"),
    *("fp16_full_eval", "bf16_full_eval"),
)
OF_GENERATE = (
    *("use_vllm", "use_transformers_continuous_batching", "generation_kwargs"),
    *("cache_implementation", "repetition_penalty"),
)
_DEFAULTS = {field.name: field.default for field in fields(trl.GRPOConfig)}


def choose(
    trainer: Any, policy: LoraPolicy | None
) -> tuple[Sampler | None, Scorer | None, list[str]]:
    """Return a trainer's sampler and scorer, and a line for each thing that isn't as it asked."""
    model, args = trainer.model, trainer.args
    remarks = [f"TRL has no `{name}`, so that isn't used." for name in _unknown_to_trl(args)]
    served = _why_no_engine(trainer) or (
        (policy.sampler, policy.scorer) if policy else _built(trainer, remarks)
    )
    if isinstance(served, str):
        return None, None, [*remarks, f"TRL's own code samples and scores, because {served}."]
    sampler, scorer = served
    scorer.checkpointing = args.gradient_checkpointing
    not_sampling = _given(args, OF_GENERATE)
    if not args.max_completion_length:
        not_sampling = "`max_completion_length` is None"
    not_scoring = "the router's loss needs the model's forward" * trainer.aux_loss_enabled
    if _has_dropout(model):
        not_scoring = "the engine has no dropout (disable_dropout=True would be faster)"
    for work, why in (("samples", not_sampling), ("scores", not_scoring)):
        remarks += [f"TRL's own code {work}, because {why}."] * bool(why)
    return None if not_sampling else sampler, None if not_scoring else scorer, remarks


def _why_no_engine(trainer: Any) -> str:
    model = trainer.model
    if not isinstance(model, PeftModel) or not adapter.is_active(model):
        return "the engine trains only a LoRA adapter named `default`, as peft_config makes"
    own = {id(parameter) for parameter in adapter.parameters(model).values()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad != (id(parameter) in own):
            return f"the engine trains all of LoRA and nothing else, which doesn't fit {name}"
    if trainer._is_vlm and trainer.tools:
        return "a tool's result may hold a picture"
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return "the model is sharded"
    if "lomo" in trainer.args.optim:
        return "LOMO steps during the model's own backward pass"
    return _given(trainer.args, OF_FORWARD)


def _built(trainer: Any, remarks: list[str]) -> tuple[Sampler, Scorer] | str:
    model, args = trainer.model, trainer.args
    on_cpu = args.device.type != "cuda"
    embedding = model.get_input_embeddings()
    dtype = embedding(torch.zeros(1, dtype=torch.long, device=embedding.weight.device)).dtype
    if dtype == torch.float32 and (args.bf16 or args.fp16):
        if on_cpu:
            remarks.append("On a CPU, the engine computes in fp32, as the model's weights are.")
        else:
            dtype = torch.bfloat16 if args.bf16 else torch.float16
    hardware, base = detect(cpu=on_cpu), model.get_base_model()
    vision = Vision.of(base, trainer.processing_class)
    if trainer._is_vlm and not vision:
        return "the engine doesn't know how this model takes pictures"
    try:
        engine = engine_for(model, trainer._tokenizer.encode, dtype, hardware, vision)
    except KitError as error:
        return f"the engine's self-test failed ({error})"
    remarks += [engine.fallback] * bool(engine.fallback)
    budget = budget_for(model, engine, hardware)
    return Sampler(engine, budget), Scorer(model, engine, budget)


def _given(args: Any, names: tuple[str, ...]) -> str:
    given = (name for name in names if getattr(args, name) not in (_DEFAULTS[name], None, {}))
    return next((f"`{name}` is set" for name in given), "")


def _has_dropout(model: Any) -> bool:
    config = model.config.get_text_config()
    layers = (module for module in model.modules() if isinstance(module, torch.nn.Dropout))
    return any(layer.p for layer in layers) or bool(getattr(config, "attention_dropout", 0))


def _unknown_to_trl(args: Any) -> list[str]:
    """Name the arguments that Unsloth's config adds for its own trainer, if they were given."""
    added = (field for field in fields(args) if field.name not in _DEFAULTS)
    is_unsloths = (
        type(args) is sys.modules["trl"].GRPOConfig
    )  # a script's own subclass is its affair
    return [
        field.name
        for field in added
        if is_unsloths and field.default not in (MISSING, getattr(args, field.name))
    ]
