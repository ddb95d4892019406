"""Loading a model and adding LoRA. ML libraries are imported late, so that Unsloth comes first."""

from __future__ import annotations

import copy
import gc
import io
import os
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from kit import ranks
from kit.display import waiting
from kit.hardware import Hardware, Precision, detect
from kit.model import backend as backends
from kit.model.cache import cache_first, resolved
from kit.model.server.client import Client
from kit.model.small_files import (
    can_see,
    chat_tokenizer,
    model_class,
    read_config,
    read_processor,
    read_tokenizer,
    template_text,
)
from kit.types import KitError

if TYPE_CHECKING:
    from kit.model.policy import Loaded, LoraPolicy

RANK = 16
MAX_LENGTH = 4096
_SECONDS_EACH = 3e-8  # a rough time to download and load a parameter


def load_model(
    name: str | os.PathLike[str] | None = None,
    *,
    backend: str | None = None,
    load_in_4bit: bool | None = None,
    precision: str | None = None,
    lora_rank: int = RANK,
    lora_alpha: int = 32,
    lora_layers: Sequence[str] | str | None = None,
    max_length: int = MAX_LENGTH,
    thinking: bool | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    image_size: int = 512,
    server: str | None = None,
    shard: bool | None = None,
) -> LoraPolicy:
    """Load a chat model, by Hub name or from a folder, with a new LoRA adapter.

    A run, or its folder, gives that run's model with the weights of its latest stage. A PEFT
    adapter, as `name` or as `adapter`, is trained on from its own weights. What is left as None
    follows the machine. `max_length` bounds a prompt and its reply together. `thinking` is the chat
    template's switch, and `chat_template` is Jinja text, its file, or a model that has it.
    `lora_layers` is PEFT's `target_modules`, and by default every linear layer of the language
    model. A model that sees gets pictures of at most `image_size` pixels a side. `server` is the
    address of a vLLM server to sample from, and `shard` splits the weights among the processes.
    """
    if precision and precision not in get_args(Precision):
        raise KitError(f"There is no precision {precision!r}. Use fp32, fp16 or bf16.")
    if lora_rank < 1:
        raise KitError(f"lora_rank is {lora_rank}, but it must be at least 1.")
    if not (isinstance(image_size, int) and 32 <= image_size <= 4096):
        raise KitError(f"image_size is {image_size!r}, but it must be from 32 to 4096 pixels.")
    if thinking not in (None, True, False):
        raise KitError(f"thinking is {thinking!r}, but it must be True or False.")
    client = Client(server) if server else None
    if shard and ranks.count() == 1:
        print("There is one process, so nothing is sharded. Start several with accelerate launch.")
    shares = ranks.count() if shard else 1
    with waiting("Importing the training libraries", seconds=20):
        backend = backends.choose(backend, sharded=shares > 1)
        from kit.model import own_adapter, shards
        from kit.model.adapter import with_lora
        from kit.model.build import build_policy
        from kit.model.policy import Loaded
        from kit.model.sample import NotFinite
        from kit.model.server import check
        from kit.model.template import Template

    hardware = detect()
    base, own = own_adapter.with_base(resolved(name or ""), resolved(adapter or ""))
    name = base or resolved(hardware.default_model)
    folder = own_adapter.folder_of(own) if own else None
    rank = own_adapter.config_of(folder).r if folder else lora_rank
    if lora_rank not in (RANK, rank):
        print(f"The adapter keeps its own rank, {rank}, so lora_rank={lora_rank} isn't used.")
    template = template_text(chat_template) if chat_template else ""
    config = read_config(name)
    if can_see(config) and not hardware.gpu:  # there, Unsloth would load only the text model
        backend = "transformers"
    processor = read_processor(name, image_size) if can_see(config) else None
    words = chat_tokenizer(name, folder, template, processor)
    Template(words, bool(thinking))  # refuses a wrong choice before the download

    max_length = min(
        max_length, getattr(config.get_text_config(), "max_position_embeddings", 2**62)
    )
    if client:
        with check.explained(client, name, rank, max_length):
            client.models()
    if shares > 1 and (load_in_4bit or _is_quantized(config)):
        raise KitError("Quantised weights can't be sharded. Use whole ones, or leave out `shard`.")
    parameters, precision = _parameters(config), precision or hardware.precision
    if load_in_4bit is None:
        load_in_4bit = shares == 1 and _needs_4bit(config, parameters, precision, hardware)
    loaded = Loaded(
        name,
        backend,
        precision,
        load_in_4bit,
        hardware,
        max_length,
        thinking=bool(thinking),
        chat_template=template,
        adapter=own,
        image_size=image_size,
        shards=shares,
    )
    loader = _with_unsloth if backend == "unsloth" else _with_transformers

    def load(how: Loaded) -> LoraPolicy:
        with waiting(f"Loading {Path(name).name}", seconds=10 + parameters * _SECONDS_EACH):
            model = cache_first(name, partial(loader, how=how, config=config))
            if folder:
                model = own_adapter.attach(model, folder)
            else:
                model = with_lora(model, lora_rank, lora_alpha, lora_layers)
            # It may have come from the cache's folder, which shouldn't be saved as its name.
            model.config.name_or_path = model.peft_config["default"].base_model_name_or_path = name
            if shares > 1:
                shards.split(model, hardware.gpu)
            policy = build_policy(model, words, how, processor)
            if client:
                check.connect(policy, client)
            return policy

    if loaded.precision == "fp16":
        with suppress(NotFinite):
            return load(loaded)
        gc.collect()  # frees the fp16 model
        print(line := "Using fp32, which is slower: this model overflows in fp16.")
        loaded = replace(loaded, precision="fp32", fallbacks=(line,))
    return load(loaded)


def inspect_model(name: str) -> tuple[Any, Any]:
    """Read a model's config and tokenizer, without its weights."""
    return read_config(name), read_tokenizer(name)


def _is_quantized(config: Any) -> bool:
    return bool(getattr(config, "quantization_config", None))


def _parameters(config: Any) -> int:
    import torch

    with torch.device("meta"):
        try:
            return int(model_class(config).from_config(copy.deepcopy(config)).num_parameters())
        except ValueError as error:
            raise KitError(
                f"{config.name_or_path} is a `{config.model_type}` model, which doesn't continue "
                "text. Use a chat model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
            ) from error


def _needs_4bit(config: Any, parameters: int, precision: str, hardware: Hardware) -> bool:
    if _is_quantized(config):
        return True
    if is_too_large := hardware.needs_4bit(parameters, precision):
        print(f"Loading in 4 bits: {parameters / 1e9:.1f}B parameters are too many for {hardware}.")
    return is_too_large


def _with_unsloth(source: str, how: Loaded, config: Any) -> Any:
    from kit.model.build import DTYPES

    loader, options = backends.unsloth().FastLanguageModel, dict[str, Any]()
    if how.hardware.gpu:  # the engine needs the whole model on one card: this process's
        card = int(os.environ.get("LOCAL_RANK", 0))
        options |= {"device_map": {"": card}, "offload_embedding": False}
    with redirect_stdout(io.StringIO()):  # its banner, which would repeat for each model
        model, _ = loader.from_pretrained(
            source,
            max_seq_length=how.max_length,
            dtype=DTYPES[how.precision],
            load_in_4bit=how.load_in_4bit,
            use_gradient_checkpointing=False,
            use_exact_model_name=True,  # and not Unsloth's own copy of it
            **options,
        )
    return model


def _with_transformers(source: str, how: Loaded, config: Any) -> Any:
    from transformers import BitsAndBytesConfig

    from kit.model.build import DTYPES

    dtype, options = DTYPES[how.precision], {}
    if how.load_in_4bit and not _is_quantized(config):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    device = int(os.environ.get("LOCAL_RANK", 0)) if how.hardware.gpu and how.shards == 1 else "cpu"
    loader = model_class(config)
    return loader.from_pretrained(source, dtype=dtype, device_map={"": device}, **options)
