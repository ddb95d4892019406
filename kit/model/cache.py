"""Reading a model's files from the Hub's cache, before asking the Hub."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from unittest.mock import patch

from kit.secrets import hub_token
from kit.types import KitError

T = TypeVar("T")


def resolved(name: str | os.PathLike[str]) -> str:
    """Return a folder's whole path, or a Hub name as it is."""
    return str(Path(name).resolve()) if os.path.isdir(name) else os.fspath(name)


def cache_first(name: str, load: Callable[..., T]) -> T:
    """Ask the Hub only if the cache lacks a file, as a bad connection can stall for minutes."""
    from huggingface_hub import constants

    if Path(name).is_dir():
        return load()
    # Transformers doesn't pass `local_files_only` to all its look-ups, and Unsloth takes it to mean
    # the whole process, where a mirror may be uploading. Every request first calls this function.
    loader, everywhere = threading.get_ident(), constants.is_offline_mode()

    def is_offline() -> bool:
        return everywhere or threading.get_ident() == loader

    not_cached = (OSError, RuntimeError, ValueError, KitError)
    with patch.object(constants, "is_offline_mode", is_offline), suppress(*not_cached):
        return load(local_files_only=True)
    hub_token()  # for a gated model, from a Colab secret that may have been added just now
    return load()
