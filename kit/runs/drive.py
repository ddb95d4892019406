"""Runs on Google Drive, which outlives a Colab machine."""

from __future__ import annotations

import importlib
import os
from pathlib import Path

from kit.types import KitError

MOUNT = Path("/content/drive")


def on_drive(path: Path) -> Path:
    """Mount Drive if need be, and return the place for `path` on it."""
    root = MOUNT / "MyDrive"
    if not root.is_dir():
        try:
            drive = importlib.import_module("google.colab.drive")
        except ImportError:
            raise KitError(
                "drive=True works only in Colab. Elsewhere, give the run a path in a synced folder."
            ) from None
        drive.mount(str(MOUNT))
    if path.is_absolute() and not path.is_relative_to(root):
        raise KitError(f"{path} isn't on Drive. With drive=True, give a path such as runs/layout.")
    return root / "grpo-kit" / path


def holds(path: Path) -> bool:
    return path.resolve().is_relative_to(MOUNT)


def flush() -> None:
    """Wait until Drive has all that was written. Colab waits for that only when it unmounts."""
    here = os.getcwd()
    try:
        drive = importlib.import_module("google.colab.drive")
    except ImportError:
        return
    print("Waiting for Google Drive to receive the run.")
    try:
        drive.flush_and_unmount()
        drive.mount(str(MOUNT))
        os.chdir(here)  # a working directory on Drive doesn't outlive the old mount
    except Exception as error:  # the stage's own result or error matters more
        print(f"Warning: Drive wasn't flushed and mounted again ({error}). Mount it to go on.")
