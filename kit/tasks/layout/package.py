"""Write the layout gym as an OpenEnv package, to be hosted elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from kit.templating import render
from kit.types import KitError

_FILES = ("openenv.yaml", "server/app.py", "Dockerfile", "README.md")


def export(folder: Path, pack: Callable[[Path], Path]) -> None:
    """Fill a new or empty folder. `pack` writes the kit's wheel into it."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise KitError(f"{folder} isn't empty. Remove it, or choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        # Files move into place only once all are written, so that a failure leaves it empty.
        with TemporaryDirectory(dir=folder) as temporary:
            draft = Path(temporary)
            (draft / "server").mkdir()
            wheel = pack(draft).name
            for name in _FILES:
                text = render(f"tasks/layout/openenv_files/{name}", wheel=wheel)
                (draft / name).write_text(text, "utf-8")
            for path in list(draft.iterdir()):
                path.rename(folder / path.name)
    except OSError as error:
        raise KitError(f"Can't write {folder}: {error.strerror}. Choose another folder.") from None
