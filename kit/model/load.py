"""Loading a model and adding LoRA. ML libraries are imported late, so that Unsloth comes first."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.hardware import Hardware, detect
from kit.model import backend as backends
from kit.runs import stages
from kit.runs.folder import Run
from kit.types import KitError

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy

_LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def load_model(
    name: str | os.PathLike[str] | None = None,
    *,
    backend: str | None = None,
    load_in_4bit: bool | None = None,
    precision: str | None = None,
    lora_rank: int = 16,
    lora_alpha: int = 32,
    max_length: int = 4096,
) -> LoraPolicy:
    """Load a chat model, by Hub name or from a folder, with a new LoRA adapter.

    A run, or its folder, gives that run's model with the weights of its latest stage. What is left
    as None follows the machine. `max_length` bounds a prompt and its reply together.
    """
    if name and Path(name, "run.json").is_file():
        return _trained(Run(name), backend=backend, precision=precision, max_length=max_length)
    backend = backends.choose(backend or None)
    import torch

    from kit.model import adapter
    from kit.model.policy import Loaded, LoraPolicy

    hardware = detect()
    name = resolved(name or hardware.default_model)
    precision = precision or hardware.precision
    if precision not in _DTYPES:
        raise KitError(f"There is no precision {precision!r}. Use {', '.join(_DTYPES)}.")
    if lora_rank < 1:
        raise KitError(f"lora_rank is {lora_rank}, but it must be at least 1.")
    config, tokenizer = inspect_model(name)
    if load_in_4bit is None:
        load_in_4bit = _needs_4bit(config, hardware)
    max_length = min(max_length, getattr(config, "max_position_embeddings", max_length))
    dtype = getattr(torch, _DTYPES[precision])
    lora = {"r": lora_rank, "lora_alpha": lora_alpha, "lora_dropout": 0.0}
    if backend == "unsloth":
        model, tokenizer = _with_unsloth(name, dtype, load_in_4bit, max_length, hardware, lora)
    else:
        model = _with_transformers(name, dtype, load_in_4bit, hardware, lora)
    for parameter in adapter.parameters(model).values():
        parameter.data = parameter.data.float()  # the fp16 gradient scaler refuses anything else
    for module in model.modules():
        # On some CPUs bitsandbytes would repack its weights for a kernel that has no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    loaded = Loaded(
        name, backend, precision, load_in_4bit, hardware, max_length, backends.rewritten()
    )
    policy = LoraPolicy(model, tokenizer, loaded)
    set_padding(policy)
    return policy


def _trained(run: Run, backend: str | None, **loading: Any) -> LoraPolicy:
    backend = backend or run.record.environment.backend
    saved = run.record.model.model_dump(exclude={"fingerprint", "max_length"})
    policy = load_model(**saved, backend=backend, **loading)
    from kit.model import adapter

    if stage := stages.latest(run.path):
        adapter.assign(policy.model, adapter.read(stages.weights_of(run.path, stage)))
    return policy


def resolved(name: str | os.PathLike[str]) -> str:
    """Return a folder's whole path, or a Hub name as it is."""
    return str(Path(name).resolve()) if Path(name).is_dir() else os.fspath(name)


def set_padding(policy: LoraPolicy) -> None:
    """Unsloth's loss drops every token that equals the padding, so padding must end no reply."""
    tokenizer, stop = policy.tokenizer, policy.chat.stop
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id in stop:
        spare = [
            token
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special and number not in stop and str(token) not in tokenizer.chat_template
        ]
        spare = [token for token in spare if str(token) != tokenizer.bos_token]
        if not spare and policy.loaded.rewritten:
            raise KitError(
                f"{policy.loaded.name} has no token to spare for padding, which Unsloth needs. "
                'Restart Python and pass backend="transformers".'
            )
        tokenizer.pad_token = str(spare[0]) if spare else tokenizer.eos_token


def inspect_model(name: str) -> tuple[Any, Any]:
    """Read a model's small files first, so that a wrong choice fails before the download."""
    from transformers import AutoConfig, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise KitError(
            f"Can't load the model {name!r}. Give a folder, or a Hub name such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct; check the spelling and the connection, and for "
            f"a gated model log in with `hf auth login`.\n({str(error).splitlines()[0]})"
        ) from None
    if not tokenizer.chat_template:
        raise KitError(
            f"{name} has no chat template, so it can't be prompted. Use its instruction-tuned "
            "version (often named -Instruct), or save a chat_template.jinja in its folder."
        )
    return config, tokenizer


def _needs_4bit(config: Any, hardware: Hardware) -> bool:
    import torch
    from transformers import AutoModelForCausalLM

    if getattr(config, "quantization_config", None):
        return True
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    if hardware.needs_4bit(parameters):
        print(f"Loading in 4 bits: {parameters / 1e9:.1f}B parameters are too many for {hardware}.")
    return hardware.needs_4bit(parameters)


def _with_unsloth(
    name: str, dtype: Any, in_4bit: bool, max_length: int, hardware: Hardware, lora: dict[str, Any]
) -> tuple[Any, Any]:
    loader = backends.unsloth().FastLanguageModel
    # Under Accelerate each process keeps a whole copy on its own card.
    shared = hardware.gpu and "LOCAL_RANK" in os.environ
    place = {"device_map": {"": int(os.environ["LOCAL_RANK"])}} if shared else {}
    model, tokenizer = loader.from_pretrained(
        name,
        max_seq_length=max_length,
        dtype=dtype,
        load_in_4bit=in_4bit,
        use_gradient_checkpointing=False,
        **place,
    )
    model = loader.get_peft_model(
        model, target_modules=_LINEAR, use_gradient_checkpointing=False, **lora
    )
    return model, tokenizer


def _with_transformers(
    name: str, dtype: Any, in_4bit: bool, hardware: Hardware, lora: dict[str, Any]
) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options: dict[str, Any] = {}
    if in_4bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    device = int(os.environ.get("LOCAL_RANK", 0)) if hardware.gpu else "cpu"
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, device_map={"": device}, **options
    )
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora)
    return get_peft_model(model, config)
