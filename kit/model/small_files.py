"""A model's config, tokenizer and template. They are read first, to fail before the download."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kit.model.cache import cache_first, resolved
from kit.types import KitError


def read_config(name: str) -> Any:
    from transformers import AutoConfig

    return _read(name, AutoConfig.from_pretrained)


def can_see(config: Any) -> bool:
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as SEEING

    return type(config) in SEEING and getattr(config, "vision_config", None) is not None


def model_class(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if can_see(config) else AutoModelForCausalLM


def read_processor(name: str, edge: int) -> Any:
    """Return what prepares a model's pictures of up to `edge` pixels a side, if it has one."""
    from transformers import AutoProcessor

    def read(source: str, **options: bool) -> Any:
        processor = AutoProcessor.from_pretrained(source, **options)
        if not hasattr(processor, "image_processor"):
            raise FileNotFoundError("It has no image processor.")
        return processor

    try:
        processor = _read(name, read, "preprocessor_config.json")
    except ImportError as error:
        print(f"This model can't be given pictures here: {' '.join(str(error).split())[:200]}")
        return None
    except KitError:
        if Path(name).is_dir():  # a checkpoint that was saved for text alone
            return None
        raise
    # These would first enlarge any picture, and then cut it into as many as 17 tiles.
    if tile := getattr(processor.image_processor, "max_image_size", None):
        processor.image_processor.do_image_splitting = edge > tile["longest_edge"]
        processor.image_processor.size = {"longest_edge": max(edge, tile["longest_edge"])}
    return processor


def read_tokenizer(name: str, wants_template: bool = False) -> Any:
    from transformers import AutoTokenizer

    def read(source: str, **options: bool) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(source, **options)
        if source != name and (
            len(tokenizer) < 256 or (wants_template and not tokenizer.chat_template)
        ):
            raise FileNotFoundError("The cache may lack the vocabulary's or the template's file.")
        return tokenizer

    return _read(name, read, "tokenizer_config.json")


def chat_tokenizer(name: str, adapter: Path | None, template: str, processor: Any = None) -> Any:
    """Return an adapter's tokenizer, or else its model's, with the template that is to be used."""
    has_own = adapter and (adapter / "tokenizer_config.json").exists()
    if processor and not has_own:  # its template knows pictures, and the tokenizer's may not
        template = template or processor.chat_template
    tokenizer = read_tokenizer(str(adapter) if has_own else name, wants_template=not template)
    tokenizer.chat_template = template or tokenizer.chat_template
    if has_own and not tokenizer.chat_template:
        tokenizer.chat_template = read_tokenizer(name, wants_template=True).chat_template
    if not tokenizer.chat_template:
        raise KitError(
            f"{name} has no chat template, so it can't be prompted. Use its instruction-tuned "
            "version (often named -Instruct), or pass chat_template= (--chat-template) with a "
            "template's file, or the name of a model to take it from."
        )
    if processor:
        processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template
    return tokenizer


def template_text(given: str | os.PathLike[str]) -> str:
    """Return the Jinja of a chat template that is given as text, as a file or as a model."""
    source = os.fspath(given)
    if "{{" in source:
        return source
    if os.path.isfile(source):
        return Path(source).read_text("utf-8-sig")
    with suppress(KitError, ValueError):
        return str(read_tokenizer(resolved(source), wants_template=True).get_chat_template())
    raise KitError(
        f"chat_template={source[:80]!r} is neither a Jinja template, nor its file, nor a model "
        "that has one. Check the spelling, and for a model on the Hub the connection."
    )


def _read(name: str, read: Callable[..., Any], file: str = "config.json") -> Any:
    try:
        return cache_first(name, partial(read, trust_remote_code=False), file)
    except (OSError, ValueError) as error:
        raise KitError(
            f"Can't load the model {name!r}. Give a folder, or a Hub name such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct; check the spelling and the connection, and for "
            f"a gated model log in with `hf auth login`.\n({str(error).splitlines()[0]})"
        ) from None
