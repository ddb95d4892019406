"""Loading a model and adding LoRA. ML libraries are imported late, so that Unsloth comes first."""

from __future__ import annotations

import gc
import io
import os
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from kit.hardware import Hardware, Precision, detect
from kit.model import backend as backends
from kit.runs import changes, stages
from kit.runs.folder import Run
from kit.secrets import hub_token
from kit.types import KitError

if TYPE_CHECKING:
    from kit.model.policy import Loaded, LoraPolicy

T = TypeVar("T")

_MAX_LENGTH = 4096
_LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load_model(
    name: str | os.PathLike[str] | None = None,
    *,
    backend: str | None = None,
    load_in_4bit: bool | None = None,
    precision: str | None = None,
    lora_rank: int = 16,
    lora_alpha: int = 32,
    max_length: int = _MAX_LENGTH,
) -> LoraPolicy:
    """Load a chat model, by Hub name or from a folder, with a new LoRA adapter.

    A run, or its folder, gives that run's model with the weights of its latest stage. What is left
    as None follows the machine. `max_length` bounds a prompt and its reply together.
    """
    if name and Path(name, "run.json").is_file():
        limit = None if max_length == _MAX_LENGTH else max_length
        return _trained(Run(name), backend=backend, precision=precision, max_length=limit)
    if precision and precision not in get_args(Precision):
        raise KitError(f"There is no precision {precision!r}. Use fp32, fp16 or bf16.")
    if lora_rank < 1:
        raise KitError(f"lora_rank is {lora_rank}, but it must be at least 1.")
    backend = backends.choose(backend)
    from kit.model.build import build_policy
    from kit.model.policy import Loaded
    from kit.model.sample import NotFinite

    hardware = detect()
    name = resolved(name or hardware.default_model)
    config, _ = inspect_model(name)
    loaded = Loaded(
        name,
        backend,
        precision or hardware.precision,
        _needs_4bit(config, hardware) if load_in_4bit is None else load_in_4bit,
        hardware,
        min(max_length, getattr(config, "max_position_embeddings", max_length)),
    )
    lora = {"r": lora_rank, "lora_alpha": lora_alpha, "lora_dropout": 0.0}
    loader = _with_unsloth if backend == "unsloth" else _with_transformers

    def load(how: Loaded) -> LoraPolicy:
        return build_policy(*cache_first(name, partial(loader, how, lora)), how)

    if loaded.precision == "fp16":
        with suppress(NotFinite):
            return load(loaded)
        gc.collect()  # frees the fp16 model
        print(line := "Using fp32, which is slower: this model overflows in fp16.")
        loaded = replace(loaded, precision="fp32", fallbacks=(line,))
    return load(loaded)


def load_as_before(run: Run, name: str | None = None, **loading: Any) -> LoraPolicy:
    """Load a run's base model as it was loaded before, apart from what is given here."""
    saved, before = run.record.model, run.record.environment
    if name and Path(name, "run.json").is_file():
        raise KitError(
            f"{name} is a run, and a new run starts from a whole model. Pass it as --teacher, or "
            f"make it a model with `python -m kit publish {name} --merged`."
        )
    if not name and changes.is_lost(saved):
        raise KitError(
            f"The run's model was in {saved.name}, which is gone. Give its new place with --model."
        )
    kept = saved.model_dump(exclude={"name", "fingerprint"}) if saved.name else {}
    if name and name != saved.name and not changes.is_lost(saved):
        kept.pop("max_length", None)  # it may have been the old model's own limit
    if before.backend:
        kept["backend"] = before.backend
    # Half precision gives way on a machine that lacks it, as when a job's run comes to a T4.
    if before.precision in detect().precisions:
        kept["precision"] = before.precision
    given = {key: value for key, value in loading.items() if value is not None}
    return load_model(name or saved.name or None, **kept | given)


def _trained(run: Run, **loading: Any) -> LoraPolicy:
    policy = load_as_before(run, **loading)
    from kit.model import adapter

    if stage := stages.latest(run.path):
        adapter.assign(policy.model, adapter.read(stages.weights_of(run.path, stage)))
    return policy


def resolved(name: str | os.PathLike[str]) -> str:
    """Return a folder's whole path, or a Hub name as it is."""
    return str(Path(name).resolve()) if Path(name).is_dir() else os.fspath(name)


def cache_first(name: str, load: Callable[..., T]) -> T:
    """Ask the Hub only if the cache lacks a file, as a bad connection can stall for minutes."""
    from huggingface_hub import constants

    if Path(name).is_dir():
        return load()
    # Transformers doesn't pass `local_files_only` to all its look-ups, but each heeds this.
    offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        with suppress(OSError, RuntimeError, ValueError, KitError):
            return load(local_files_only=True)
    finally:
        constants.HF_HUB_OFFLINE = offline
    hub_token()  # for a gated model, from a Colab secret that may have been added just now
    return load()


def inspect_model(name: str) -> tuple[Any, Any]:
    """Read a model's config and tokenizer, so that a wrong choice fails before the download."""
    from transformers import AutoConfig, AutoTokenizer

    def read(**options: bool) -> tuple[Any, Any]:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
        if not tokenizer.chat_template:
            raise KitError(
                f"{name} has no chat template, so it can't be prompted. Use its instruction-tuned "
                "version (often named -Instruct), or save a chat_template.jinja in its folder."
            )
        return config, tokenizer

    try:
        return cache_first(name, read)
    except (OSError, ValueError) as error:
        raise KitError(
            f"Can't load the model {name!r}. Give a folder, or a Hub name such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct; check the spelling and the connection, and for "
            f"a gated model log in with `hf auth login`.\n({str(error).splitlines()[0]})"
        ) from None


def _is_quantized(config: Any) -> bool:
    return bool(getattr(config, "quantization_config", None))


def _needs_4bit(config: Any, hardware: Hardware) -> bool:
    import torch
    from transformers import AutoModelForCausalLM

    if _is_quantized(config):
        return True
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    if hardware.needs_4bit(parameters):
        print(f"Loading in 4 bits: {parameters / 1e9:.1f}B parameters are too many for {hardware}.")
    return hardware.needs_4bit(parameters)


def _with_unsloth(how: Loaded, lora: dict[str, Any], **options: Any) -> tuple[Any, Any]:
    from kit.model.build import DTYPES

    loader = backends.unsloth().FastLanguageModel
    if how.hardware.gpu:  # the engine needs the whole model on one card: this process's
        card = int(os.environ.get("LOCAL_RANK", 0))
        options |= {"device_map": {"": card}, "offload_embedding": False}
    with redirect_stdout(io.StringIO()):  # its banner, which would repeat for each model
        model, tokenizer = loader.from_pretrained(
            how.name,
            max_seq_length=how.max_length,
            dtype=DTYPES[how.precision],
            load_in_4bit=how.load_in_4bit,
            use_gradient_checkpointing=False,
            **options,
        )
        model = loader.get_peft_model(
            model, target_modules=_LINEAR, use_gradient_checkpointing=False, **lora
        )
    return model, tokenizer


def _with_transformers(how: Loaded, lora: dict[str, Any], **options: Any) -> tuple[Any, Any]:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    from kit.model.build import DTYPES

    tokenizer, dtype = AutoTokenizer.from_pretrained(how.name, **options), DTYPES[how.precision]
    if how.load_in_4bit and not _is_quantized(AutoConfig.from_pretrained(how.name, **options)):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    device = int(os.environ.get("LOCAL_RANK", 0)) if how.hardware.gpu else "cpu"
    model = AutoModelForCausalLM.from_pretrained(
        how.name, dtype=dtype, device_map={"": device}, **options
    )
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora)
    return get_peft_model(model, config), tokenizer
