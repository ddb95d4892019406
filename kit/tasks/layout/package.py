"""Write the layout gym as an OpenEnv package, to be hosted elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from kit.templating import render
from kit.types import KitError

_FILES = ("openenv.yaml", "server/app.py", "Dockerfile", "README.md")


def export(folder: Path, pack: Callable[[Path], Path]) -> None:
    """Fill a new or empty folder. `pack` writes the kit's wheel into it."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise KitError(f"{folder} isn't empty. Remove it, or choose another folder.")
        (folder / "server").mkdir(parents=True)
        wheel = pack(folder).name
        for name in _FILES:
            text = render(f"tasks/layout/openenv_files/{name}", wheel=wheel)
            (folder / name).write_text(text, "utf-8")
    except OSError as error:
        raise KitError(f"Can't write {folder}: {error.strerror}. Choose another folder.") from None
