"""Pack the running kit as a wheel, so that a Space, a job or a notebook can carry it."""

from __future__ import annotations

import importlib.metadata
import os
import tomllib
from email import message_from_string
from pathlib import Path
from unittest.mock import patch

from kit.types import KitError

PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = "notebook/shipped"  # where pyproject.toml installs notebooks/
_ROOT = PACKAGE.parent
_SUFFIXES = {".py", ".jinja", ".css", ".js", ".json", ".csv", ".typed"}
_WHEEL = "Wheel-Version: 1.0\nGenerator: grpo-kit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def notebooks() -> list[Path]:
    """Return the kit's notebooks, from an installed copy or a checkout."""
    installed = PACKAGE / SHIPPED
    folder = installed if installed.is_dir() else _ROOT / "notebooks"
    return sorted(folder.glob("[!.]*.ipynb"))


def wheel(folder: str | os.PathLike[str]) -> Path:
    """Write a wheel of the running kit into a folder, with no network and no build tool.

    The same kit gives the same bytes, so the Hub sees no change in a second upload.
    """
    from wheel.wheelfile import WheelFile  # The set-up cell imports this module before installing.

    metadata = _installed_metadata() or _checkout_metadata()
    stem = f"grpo_kit-{message_from_string(metadata)['Version']}"
    files = {f"{SHIPPED}/{path.name}": path for path in notebooks()}
    for path in PACKAGE.rglob("*"):
        name = path.relative_to(PACKAGE).as_posix()
        if path.suffix in _SUFFIXES and "/." not in f"/{name}":
            files[name] = path

    target = Path(folder) / f"{stem}-py3-none-any.whl"
    target.parent.mkdir(parents=True, exist_ok=True)
    # Without a fixed date, each file would be stamped with the present time.
    with patch.dict(os.environ, SOURCE_DATE_EPOCH="0"), WheelFile(target, "w") as archive:
        for name in sorted(files):
            archive.writestr(f"kit/{name}", files[name].read_bytes())
        archive.writestr(f"{stem}.dist-info/METADATA", metadata)
        archive.writestr(f"{stem}.dist-info/WHEEL", _WHEEL)
    return target


def requirements() -> list[str]:
    """Return the kit's pins, without those of its extras. A bare copy of kit/ has none."""
    if metadata := _installed_metadata():
        needs = message_from_string(metadata).get_all("Requires-Dist", [])
        return [need for need in needs if "extra ==" not in need]
    file = _ROOT / "requirements.txt"
    lines = file.read_text("utf-8").splitlines() if file.is_file() else []
    return [pin for line in lines if (pin := line.partition("#")[0].strip())]


def _installed_metadata() -> str | None:
    installed = importlib.metadata.distributions(name="grpo-kit", path=[str(_ROOT)])
    return next(filter(None, (each.read_text("METADATA") for each in installed)), None)


def _checkout_metadata() -> str:
    if not ((_ROOT / "pyproject.toml").is_file() and requirements()):
        raise KitError(
            f"The kit in {PACKAGE} has no pyproject.toml and requirements.txt beside it, so it "
            "can't be packed. Copy the whole project, or install it with pip."
        )
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {project['name']}",
        f"Version: {project['version']}",
        f"Summary: {project['description']}",
        f"Requires-Python: {project['requires-python']}",
        *(f"Requires-Dist: {pin}" for pin in requirements()),
    ]
    for extra, needs in project["optional-dependencies"].items():
        lines.append(f"Provides-Extra: {extra}")
        lines += [f'Requires-Dist: {need}; extra == "{extra}"' for need in needs]
    return "\n".join(lines) + "\n"
