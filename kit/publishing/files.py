"""Put a set of files in a folder or a Hub repo, touching only what an earlier publish put there."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from kit.runs.files import saving
from kit.types import KitError

Files = Mapping[str, bytes | Path]

MANIFEST = "published.json"
_NEW_REPO = {".gitattributes", "README.md", "index.html", "style.css"}  # what the Hub starts with


@dataclass(frozen=True)
class Earlier:
    """What a folder or repo holds from the last publish."""

    files: tuple[str, ...] = ()
    blog: str | None = None  # Blog.md as it is there now
    blog_mark: str = ""  # the fingerprint that it had when it was published
    info: Any = None  # the Hub's record, if the repo exists


def sealed(files: Files, blog_mark: str = "") -> Files:
    """Add the list of files that the next publish may replace."""
    manifest = {"files": sorted(files), "blog": blog_mark}
    return {**files, MANIFEST: json.dumps(manifest, indent=1).encode()}


def in_folder(folder: Path) -> Earlier:
    if folder.exists() and not folder.is_dir():
        raise KitError(f"{folder} is a file. Name a folder.")
    if (folder / MANIFEST).is_file():
        return _earlier(folder, str(folder))
    if any(folder.glob("[!.]*")):
        raise KitError(f"{folder} holds other files. Choose a new or an empty folder.")
    return Earlier()


def write(files: Files, folder: Path, earlier: Earlier) -> None:
    """Write the manifest first, so that an interrupted write leaves a folder known as ours."""
    try:
        with saving(folder):
            for name in set(earlier.files) - set(files):
                (folder / name).unlink(missing_ok=True)
            for name in sorted(files, key=lambda name: name != MANIFEST):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content := files[name], Path):
                    shutil.copyfile(content, folder / name)
                else:
                    (folder / name).write_bytes(content)
    except OSError as error:
        raise KitError(f"Can't write {folder}: {error.strerror}. Choose another folder.") from error


def on_hub(api: HfApi, repo: str, kind: str) -> Earlier:
    try:
        info: Any = api.repo_info(repo, repo_type=kind)
    except RepositoryNotFoundError:
        return Earlier()
    names = {file.rfilename for file in info.siblings or ()}
    if MANIFEST not in names:
        if others := sorted(names - _NEW_REPO):
            raise KitError(
                f"The {kind} repo {repo} holds files that the kit didn't publish, such as "
                f"{others[0]}. Choose another name."
            )
        return Earlier(info=info)
    with tempfile.TemporaryDirectory() as copy:
        for name in names & {MANIFEST, "Blog.md"}:
            api.hf_hub_download(repo, name, repo_type=kind, revision=info.sha, local_dir=copy)
        found = _earlier(Path(copy), repo)
    return Earlier(tuple(names & set(found.files)), found.blog, found.blog_mark, info)


def upload(api: HfApi, repo: str, kind: str, files: Files, earlier: Earlier, private: bool) -> None:
    """Make one commit, so that a visitor sees the old files or the new, never a mix."""
    was_private = earlier.info.private if earlier.info else private
    if private and not was_private:
        api.update_repo_settings(repo, repo_type=kind, private=True)
    api.create_commit(
        repo,
        [
            *(CommitOperationDelete(name) for name in earlier.files if name not in files),
            *(CommitOperationAdd(name, content) for name, content in files.items()),
        ],
        repo_type=kind,
        commit_message="Publish with grpo-kit",
        # An edit made on the Hub since it was read stops the commit, and isn't lost.
        parent_commit=earlier.info.sha if earlier.info else None,
    )
    if was_private and not private:
        api.update_repo_settings(repo, repo_type=kind, private=False)


def _earlier(folder: Path, place: str) -> Earlier:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        names, mark = tuple(_inside(manifest["files"])), str(manifest["blog"])
    except (ValueError, KeyError, TypeError):
        raise KitError(f"{MANIFEST} in {place} is damaged. Publish somewhere else.") from None
    return Earlier(names, read_text(folder / "Blog.md", f"Blog.md in {place}"), mark)


def _inside(names: Iterable[str]) -> list[str]:
    return [name for name in names if not Path(name).anchor and ".." not in Path(name).parts]


def read_text(path: Path, what: str) -> str | None:
    try:
        return path.read_text("utf-8-sig") if path.is_file() else None
    except UnicodeDecodeError:
        raise KitError(f"{what} isn't UTF-8 text. Save it as UTF-8.") from None
