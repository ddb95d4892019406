"""Make the notebooks open anywhere: point them at a source, or put the kit inside them."""

from __future__ import annotations

import base64
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from kit.hub import bundle
from kit.types import KitError

Notebook = dict[str, Any]

_COLAB = "https://colab.research.google.com"
_BADGE = f"[![Open in Colab]({_COLAB}/assets/colab-badge.svg)]"
_BADGE_LINE = re.compile(rf"\n*{re.escape(_BADGE)}\(\S*\)")
_README_BADGES = re.compile(r"(?s)(<!-- badges -->).*?(<!-- /badges -->)")
_FIELD = re.compile(r"(?m)^KIT_SOURCE = .*?(?=  # @param)")
_GITHUB = re.compile(
    r"(?:git\+)?(?:https://|ssh://git@)github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?(?:@(\S+))?"
)
_HUB = re.compile(r"https://huggingface\.co/((?:spaces/)?[\w.-]+/[\w.-]+)")
_HUB_NAME = re.compile(r"(spaces/)?\w[\w.-]*/[\w.-]+")
_CARRIER = """\
# @title The kit, packed {{ display-mode: "form" }}
# @markdown This cell holds the kit itself, and the next one installs it.
import base64
from pathlib import Path

_ = Path("{name}").write_bytes(base64.b64decode("{data}"))"""


def colab_link(source: str, name: str) -> str | None:
    """Return the address that opens a hosted notebook. Colab reads only GitHub and the Hub."""
    source = _as_url(source)
    if github := _GITHUB.fullmatch(source):
        return f"{_COLAB}/github/{github[1]}/blob/{github[2] or 'main'}/notebooks/{quote(name)}"
    if hub := _HUB.fullmatch(source):
        file = f"https://huggingface.co/{hub[1]}/blob/main/notebooks/{name}"
        return f"{_COLAB}/#fileId={quote(file)}"
    return None


def set_source(project: Path, source: str) -> list[Path]:
    """Set KIT_SOURCE and the badges in a project's notebooks and README. "" clears them."""
    _check(source)
    source = _as_url(source)
    paths = sorted((project / "notebooks").glob("*.ipynb"))
    if not paths:
        raise KitError(f"{project.resolve()} has no notebooks/. Run this in the project's folder.")
    changed = {path: _sourced(_read(path), source, colab_link(source, path.name)) for path in paths}
    for path, notebook in changed.items():
        _write(path, notebook)
    readme = project / "README.md"
    if readme.is_file():
        links = {path.stem: colab_link(source, path.name) for path in paths}
        badges = "".join(f"- {_BADGE}({link}) {name}\n" for name, link in links.items() if link)
        text = _README_BADGES.sub(lambda m: f"{m[1]}\n{badges}{m[2]}", readme.read_text("utf-8"))
        readme.write_text(text, "utf-8")
    return paths


def standalone(folder: str | os.PathLike[str], wheel: Path | None = None) -> list[Path]:
    """Write copies of the kit's notebooks that carry the kit inside them."""
    folder, originals = Path(folder), bundle.notebooks()
    if not originals:
        raise KitError("This copy of the kit has no notebooks. Install it from the whole project.")
    for path in (folder / original.name for original in originals):
        if path.exists() and b'"packed-kit"' not in path.read_bytes():
            raise KitError(f"{path} exists and isn't a standalone notebook. Choose another folder.")
    with tempfile.TemporaryDirectory() as scratch:
        wheel = wheel or bundle.wheel(scratch)
        code = _CARRIER.format(name=wheel.name, data=base64.b64encode(wheel.read_bytes()).decode())
    carrier = {
        "cell_type": "code",
        "execution_count": None,
        "id": "packed-kit",
        "metadata": {"cellView": "form", "jupyter": {"source_hidden": True}},
        "outputs": [],
        "source": code.splitlines(keepends=True),
    }
    for path in originals:
        notebook = _sourced(_read(path), wheel.name, None)
        cells = notebook["cells"]
        cells.insert([cell.get("id") for cell in cells].index("setup"), carrier)
        _write(folder / path.name, notebook)
    return [folder / path.name for path in originals]


def _as_url(source: str) -> str:
    """Spell out the short forms of an address that the set-up cell doesn't read."""
    source = re.sub(r"^(git@[^:]+):", r"ssh://\1/", source.rstrip("/"))
    source = source.replace("https://hf.co/", "https://huggingface.co/")
    return re.sub(r"^(?=spaces/.+/)", "https://huggingface.co/", source)


def _check(source: str) -> None:
    address = urlsplit(source)
    if address.password or address.query or (address.username and "http" in address.scheme):
        raise KitError(
            "The source holds a login or a query, and would be saved in every notebook. "
            "Give the address alone."
        )
    known = address.scheme or source.startswith("git@") or source.endswith(".whl")
    if source and (re.search(r"[\s\"()]", source) or not (known or _HUB_NAME.fullmatch(source))):
        raise KitError(f"{source!r} isn't a git URL, Hub repo or wheel. Give the whole address.")


def _sourced(notebook: Notebook, source: str, link: str | None) -> Notebook:
    """Set the notebook's KIT_SOURCE, and put a badge for `link` under its title."""
    cells = notebook["cells"]
    setup = next(cell for cell in cells if cell.get("id") == "setup")
    code = _FIELD.sub(lambda _: f"KIT_SOURCE = {json.dumps(source)}", "".join(setup["source"]))
    setup["source"] = code.splitlines(keepends=True)
    for title in [cell for cell in cells if cell["cell_type"] == "markdown"][:1]:
        heading, newline, rest = _BADGE_LINE.sub("", "".join(title["source"])).partition("\n")
        badge = f"\n\n{_BADGE}({link})" if link else ""
        title["source"] = f"{heading}{badge}{newline}{rest}".splitlines(keepends=True)
    return notebook


def _read(path: Path) -> Notebook:
    try:
        notebook: Notebook = json.loads(path.read_bytes())
        ids = [cell.get("id") for cell in notebook["cells"]]
    except (ValueError, KeyError, TypeError):
        raise KitError(f"{path} isn't a notebook. Restore it, or move it away.") from None
    if "setup" not in ids:
        raise KitError(f"{path} has no cell with the id `setup`. Copy one in, or move it away.")
    return notebook


def _write(path: Path, notebook: Notebook) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(notebook, indent=1, ensure_ascii=False) + "\n", "utf-8")
    except OSError as error:
        raise KitError(f"Can't write {path}: {error.strerror}. Choose another folder.") from None
