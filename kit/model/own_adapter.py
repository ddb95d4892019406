"""A user's own PEFT adapter, which training goes on from."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers.utils import find_adapter_config_file

from kit.model import adapter
from kit.model.cache import cache_first, resolved
from kit.types import KitError

_MERGE = "Merge it into its model with PEFT's merge_and_unload(), save that and name the folder."
_CONFIG = "adapter_config.json"
_FILES = ["adapter_*", "tokenizer*", "*.jinja", "*_tokens*.json", "vocab.*", "merges.txt"]


def is_adapter(source: str) -> bool:
    if Path(source).is_dir():
        return Path(source, _CONFIG).exists()
    try:
        if isinstance(try_to_load_from_cache(source, "config.json"), str):  # a whole model
            return isinstance(try_to_load_from_cache(source, _CONFIG), str)
        return cache_first(source, lambda place: bool(find_adapter_config_file(place)), _CONFIG)
    except (OSError, HFValidationError):
        return False  # loading it as a model says what is wrong


def folder_of(source: str) -> Path:
    """Return the folder of an adapter, after downloading it if it is on the Hub."""

    def download(place: str) -> Path:
        folder = Path(snapshot_download(place, allow_patterns=_FILES) if place == source else place)
        if not any(folder.glob("adapter_model.*")):
            raise FileNotFoundError("it has no weights")
        return folder

    if not is_adapter(source):
        raise KitError(f"There is no adapter at {source}: it has no adapter_config.json.")
    try:
        return Path(source) if Path(source).is_dir() else cache_first(source, download, _CONFIG)
    except OSError as error:
        raise KitError(f"Can't download the adapter {source}: {error}") from None


def config_of(folder: Path) -> Any:
    try:
        config = PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError) as error:
        raise KitError(f"Can't read {folder / 'adapter_config.json'}: {error}") from None
    if config.peft_type != "LORA" or config.task_type not in (None, "CAUSAL_LM"):
        raise KitError(
            f"{folder} isn't a LoRA adapter for writing text, so it can't train. {_MERGE}"
        )
    # With dropout, the model that an update sees wouldn't be the one that was sampled from.
    config.task_type, config.lora_dropout = "CAUSAL_LM", 0.0
    return config


def with_base(name: str, source: str) -> tuple[str, str]:
    """Return the model and the adapter that the user means. Either may be empty."""
    if name and not source and is_adapter(name):
        name, source = "", name
    if name or not source:
        return name, source
    name = resolved(config_of(folder_of(source)).base_model_name_or_path or "")
    if not name or (name.startswith(("/", ".")) and not Path(name).is_dir()):
        raise KitError(
            f"The base model of the adapter {source} is {name or 'not named'}, and can't be found. "
            f"Give both, as in kit.load_model(MODEL, adapter={source!r}) or with --adapter."
        )
    return name, source


def attach(base: Any, folder: Path) -> Any:
    """Put the adapter on its base model. Only its LoRA weights train, and it keeps any others."""
    load = partial(PeftModel.from_pretrained, base, str(folder), is_trainable=True)
    config = config_of(folder)
    try:
        if not any(folder.glob("adapter_model.*")):
            raise ValueError("its weights are missing")
        saved = load_peft_weights(str(folder), device="cpu")
        model = load(config=config)
        if {name for name in saved if ".lora_" in name} != set(adapter.parameters(model)):
            raise ValueError("its layers are those of another model")
    except Exception as error:  # PEFT, torch and safetensors each have errors of their own
        raise KitError(
            f"The adapter in {folder} can't be put on its base model: {str(error)[:300]}\nIf that "
            f"is the wrong model, use kit.load_model(MODEL, adapter=...). Otherwise: {_MERGE}"
        ) from None
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".lora_" in name)
    if frozen := [name for name in saved if ".lora_" not in name]:
        print(f"Only LoRA trains. The adapter's other weights, such as {frozen[0]}, are kept.")
    # Copied, because the file is mapped into memory and its owner may overwrite it.
    model.own_weights = {name: weight.clone() for name, weight in saved.items()}
    return model
