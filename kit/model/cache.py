"""Reading a model's files from the Hub's cache, before asking the Hub."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from kit.secrets import hub_token
from kit.types import KitError

T = TypeVar("T")


def resolved(name: str | os.PathLike[str]) -> str:
    """Return a folder's whole path, or a Hub name as it is."""
    return str(Path(name).resolve()) if os.path.isdir(name) else os.fspath(name)


def cache_first(name: str, load: Callable[[str], T], file: str = "config.json") -> T:
    """Load from the folder in the Hub's cache that has `file`, and only failing that by name.

    Given a name, Transformers and Unsloth ask the Hub, and a bad connection stalls for minutes.
    """
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return load(name)
    with suppress(OSError, RuntimeError, ValueError, TypeError, KitError):  # not all is cached
        if isinstance(cached := try_to_load_from_cache(name, file), str):
            return load(str(Path(cached).parent))
    hub_token()  # for a gated model, from a Colab secret that may have been added just now
    return load(name)
