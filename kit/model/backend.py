"""Choosing the back end. This module loads no ML library until Unsloth has had its turn."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import os
import sys
from typing import Any

from kit.hardware import default_backend, on_apple_silicon
from kit.types import KitError

BACKENDS = ("unsloth", "transformers")
_RESTART = "Restart Python (in Colab: Runtime > Restart session)"


# On import, torchao warns about its own enums and bitsandbytes about an unused kernel. On a GPU,
# Unsloth prints a banner each time that any trainer starts. SmolVLM's config warns about
# a default that it doesn't use, and a trainer about copying the tokenizer's special tokens.
_NOISE = {
    "torch.utils._pytree": "an Enum subclass",
    "bitsandbytes.backends.cpu.ops": "gemm_4bit",
    "transformers.configuration_utils": "and 31999), got 128002",
    "transformers.trainer": "==((====))==",
    "transformers.trainer_utils": "new PAD/BOS/EOS tokens",
}


def _matters(record: logging.LogRecord) -> bool:
    return _NOISE[record.name] not in record.getMessage()


def choose(backend: str | None, sharded: bool = False) -> str:
    """Settle the back end, importing Unsloth if it is the one. "auto" is the same as None."""
    backend = backend if backend and backend != "auto" else default_backend()
    if backend not in BACKENDS:
        raise KitError(f"There is no back end {backend!r}. Use auto, {' or '.join(BACKENDS)}.")
    backend = "transformers" if sharded else backend  # Unsloth's kernels need whole weights
    if backend == "unsloth" and on_apple_silicon():
        raise KitError('On Apple Silicon, Unsloth has no torch models. Use backend="transformers".')
    for name in _NOISE:
        logging.getLogger(name).addFilter(_matters)
    os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")  # its request can stall for minutes
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then takes fewer page faults
    if backend == "unsloth":
        unsloth()
    elif getattr(sys.modules.get("unsloth"), "DEVICE_TYPE", "cpu") != "cpu":
        raise KitError(
            "Unsloth has already patched Transformers' models in this process, so the transformers "
            f'back end can\'t run in it. {_RESTART}, and load with backend="transformers" first.'
        )
    return backend


def unsloth() -> Any:
    if "unsloth" in sys.modules:
        return sys.modules["unsloth"]
    if early := [name for name in ("transformers", "trl", "peft") if name in sys.modules]:
        raise KitError(
            f"Unsloth must be imported before {', '.join(early)}, which came first. {_RESTART} and "
            'call kit.load_model() before those imports, or pass backend="transformers".'
        )
    cache = os.path.expanduser("~/.cache/grpo-kit/unsloth")  # or it lands in the working folder
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", cache)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # its banner
            return importlib.import_module("unsloth")
    except (ImportError, NotImplementedError) as error:
        raise KitError(
            f"Unsloth didn't load: {error}\nInstall requirements.txt, or pass "
            'backend="transformers" (--backend transformers).'
        ) from error
