"""The second half of every notebook's set-up cell: install the libraries that the kit needs.

The cell fetches the kit alone, and loads this module as an IPython extension. At that point only
Jupyter is sure to be installed, so nothing here may import the kit's libraries.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from typing import Any

from packaging.requirements import Requirement

from kit.display import waiting
from kit.hub import bundle
from kit.types import KitError

# Replacing any of these in Colab costs gigabytes or a restart.
_HELD_TORCH = ("torch", "torchvision", "torchaudio", "triton")
_HELD_SCIENCE = ("numpy", "pandas", "scipy", "matplotlib", "pillow")
_HELD_JUPYTER = ("ipython", "ipykernel", "ipywidgets")
# Installing upgrades these, and Python can't replace a module that is already loaded.
_UPGRADED = ("pyarrow", "huggingface_hub", "transformers", "peft")
_INSTALL_SECONDS = 180  # for every library, torch included; pip gives no estimate of its own


def load_ipython_extension(shell: Any) -> None:
    """Install the pinned libraries, except into an environment that its owner has set up."""
    if _in_colab() or shell.user_ns.get("KIT_SOURCE") or not importlib.util.find_spec("trl"):
        require(*bundle.requirements())
    _plain_progress_bars()
    shell.push({"pip_install": pip_install})
    print(f"The kit is ready, in {bundle.PACKAGE}.")


def _plain_progress_bars() -> None:
    """Give the kit's bar to the libraries imported from now on, in place of tqdm's widget."""
    import tqdm.auto

    from kit.progress import Bar

    tqdm.auto.tqdm = Bar


def require(*pins: str) -> None:
    """Install packages, such as "openenv==0.10.*", unless all are there in fitting versions."""
    if not all(_is_met(Requirement(pin)) for pin in pins):
        pip_install(*pins)


def pip_install(*arguments: str) -> None:
    """Run `pip install`. In Colab, the large preinstalled libraries keep their versions."""
    held = [*_HELD_TORCH, *_HELD_SCIENCE, *_HELD_JUPYTER] if _in_colab() else []
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        constraints.writelines(f"{name}=={_version(name)}\n" for name in held if _version(name))
        constraints.flush()
        command = [sys.executable, "-m", "pip", "install", "-c", constraints.name, *arguments]
        with waiting("Installing libraries", _INSTALL_SECONDS):
            done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise KitError(f"Installing failed. pip said:\n{(done.stdout + done.stderr)[-1500:]}")
    importlib.invalidate_caches()
    for name in _UPGRADED:
        if name in sys.modules and sys.modules[name].__version__ != _version(name):
            raise KitError(f"An older {name} is loaded. Restart the session and run all again.")


def _in_colab() -> bool:
    return "COLAB_RELEASE_TAG" in os.environ


def _is_met(need: Requirement) -> bool:
    if need.marker and not need.marker.evaluate():
        return True
    version = _version(need.name)
    return version is not None and need.specifier.contains(version, prereleases=True)


def _version(name: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=name)), None)
