"""Blog.md as a part of the Space's page, and the pictures that it shows."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from markdown_it import MarkdownIt
from markdown_it.token import Token

from kit.publishing.documents import earlier_folders
from kit.publishing.targets import Repo, scratch_folder, write
from kit.runs.folder import Run
from kit.secrets import has_secret
from kit.templating import data_address
from kit.types import KitError

CURVES = "curves.png"  # the one picture that the kit draws itself
_MOST_BYTES, _MOST_BYTES_IN_ALL = 5_000_000, 20_000_000
_KINDS = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
}
_PARSER = MarkdownIt("js-default")  # it keeps HTML as text


class _LeftOut(Exception):
    """Why a picture isn't shown. The rest of the Space is still published."""


def pictures_of(run: Run, blog: str, built: Path, repo: Repo | None) -> dict[str, bytes]:
    """Return the files that a write-up shows, by name, and say which are left out and why.

    Blog.md may have been edited in any of its copies. So a file that the run's folder lacks is
    taken from beside one of those, and saved in the run's folder.
    """
    folders = [run.path, built, *earlier_folders(run)[::-1]]
    pictures, total = {}, 0
    for image in _images(_parse(blog)):
        name = _name(image)
        if name == CURVES or _is_inline(image):
            continue
        try:
            pictures[name] = _read(name, folders, repo)
        except _LeftOut as error:
            print(f"The picture {unquote(str(image.attrs['src']))} in Blog.md is left out: {error}")
            continue
        total += len(pictures[name])  # the page holds a copy for each use
        if total > _MOST_BYTES_IN_ALL:
            raise KitError(
                f"The pictures in Blog.md come to over {_MOST_BYTES_IN_ALL // 10**6} MB. "
                "Use fewer, or make them smaller."
            )
    for name, data in pictures.items():
        if has_secret(data.decode(errors="replace")):
            raise KitError(f"The picture {name} holds what looks like a token. Remove it.")
        if not (path := run.path / name).exists() and _is_inside(path, run.path):
            write({name: data}, run.path)
    return pictures


def write_up_html(blog: str, files: Mapping[str, bytes]) -> str:
    """Render the write-up with its pictures inside it. One that `files` lacks becomes its text."""
    tokens = _parse(blog)
    for token in tokens:
        if token.nesting == 1 and token.level == 0:
            token.attrSet("dir", "auto")
    for image in _images(tokens):
        name = PurePosixPath(_name(image))
        if str(name) in files and (kind := _KINDS.get(name.suffix.lower())):
            image.attrSet("src", data_address(files[str(name)], kind))
        elif not _is_inline(image):
            image.type, image.content = "text", f"[{image.content or 'A picture'}]"
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def _parse(blog: str) -> list[Token]:
    return _PARSER.parse(re.sub(r"(?s)<!--.*?-->", "", blog))


def _images(tokens: Sequence[Token]) -> list[Token]:
    return [child for token in tokens for child in token.children or () if child.type == "image"]


def _name(image: Token) -> str:
    return str(PurePosixPath(unquote(re.split("[?#]", str(image.attrs["src"]))[0])))


def _is_inline(image: Token) -> bool:
    return str(image.attrs["src"]).startswith("data:image/")


def _is_inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _read(name: str, folders: Sequence[Path], repo: Repo | None) -> bytes:
    parts = PurePosixPath(name).parts
    if name.startswith("/") or ".." in parts or re.search(r"[:\\]", name):
        raise _LeftOut(f"only a file inside {folders[0]} is shown. Copy it there.")
    if PurePosixPath(name).suffix.lower() not in _KINDS:
        raise _LeftOut(f"its name must end in one of {', '.join(_KINDS)}.")
    # An OSError comes of a name that is too long, or of a file that can't be read.
    with scratch_folder() as scratch, suppress(OSError):
        own = (f / name for f in folders if (f / name).is_file() and _is_inside(f / name, f))
        path = next(own, None) or (repo.download(name, scratch) if repo else None)
        if path and path.stat().st_size > _MOST_BYTES:
            raise _LeftOut(f"it is over {_MOST_BYTES // 10**6} MB. Make it smaller.")
        if path:
            return path.read_bytes()
    raise _LeftOut(f"there is no such file inside {folders[0]}. Copy it there.")
