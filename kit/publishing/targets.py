"""Put files in a folder or a Hub repo, replacing only what an earlier publish put there."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, SpaceHardware
from huggingface_hub.errors import RepositoryNotFoundError
from pydantic import BaseModel, ValidationError

from kit.hub.auth import sign_in
from kit.hub.errors import explain, explained, status_of
from kit.runs.files import saving
from kit.types import KitError

Files = Mapping[str, bytes | Path]

MANIFEST = "published.json"
BLOG, README = "Blog.md", "README.md"
_NEW_REPO = {".gitattributes", README, "index.html", "style.css"}  # what the Hub starts with


class Manifest(BaseModel):
    """What a publish wrote, so that the next can tell that from what people added or edited."""

    files: list[str] = []
    run: str | None = None  # the run's id
    blog: str = ""  # the fingerprints of the two documents
    readme: str = ""
    metadata: dict[str, Any] | None = None  # the kit's own part of the README's YAML header


@dataclass(frozen=True)
class Contents:
    """What a folder or a repo holds now. `texts` has its Blog.md and README.md."""

    place: str
    manifest: Manifest = field(default_factory=Manifest)
    texts: Mapping[str, str] = field(default_factory=dict)


def read_contents(folder: Path, place: str) -> Contents:
    manifest, path = Manifest(), folder / MANIFEST
    try:
        if path.is_file():
            manifest = Manifest.model_validate_json(path.read_text("utf-8-sig"))
        found = [name for name in (BLOG, README) if (folder / name).is_file()]
        texts = {name: (folder / name).read_text("utf-8-sig") for name in found}
    except ValidationError:
        raise KitError(f"{MANIFEST} in {place} is damaged. Publish somewhere else.") from None
    except UnicodeDecodeError:
        raise KitError(f"{BLOG} or {README} in {place} isn't UTF-8. Save it as UTF-8.") from None
    return Contents(place, manifest, texts)


def folder_contents(folder: Path) -> Contents:
    """Read a folder to build in, and refuse one that holds other work."""
    if folder.exists() and not folder.is_dir():
        raise KitError(f"{folder} is a file. Name a folder.")
    if any(folder.glob("[!.]*")) and not (folder / MANIFEST).is_file():
        raise KitError(f"{folder} holds other files. Choose a new or an empty folder.")
    return read_contents(folder, str(folder))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with saving(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def write(files: Files, folder: Path, old: Manifest | None = None) -> None:
    """Replace a folder's files, but only once all the new ones have been written out whole."""
    with saving(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as staging:
            staged = {name: Path(staging, str(number)) for number, name in enumerate(files)}
            for name, content in files.items():
                if isinstance(content, Path):
                    shutil.copyfile(content, staged[name])
                else:
                    staged[name].write_bytes(content)
            if MANIFEST in files and not (folder / MANIFEST).exists():
                # Claim a new folder, so that the next publish knows it if this one is killed.
                claim = Path(staging, MANIFEST)
                claim.write_text(Manifest(files=list(files)).model_dump_json())
                claim.replace(folder / MANIFEST)
            for name, path in staged.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                path.replace(folder / name)
        for name in set(old.files if old else ()) - set(files):
            if not Path(name).anchor and ".." not in Path(name).parts:
                (folder / name).unlink(missing_ok=True)


class Repo:
    """A Space with the given `sdk`, or without one a model repo. Making one only reads the Hub."""

    def __init__(self, name: str, sdk: str | None, private: bool | None) -> None:
        account = sign_in(f"publish {name}")
        self.id, self._api, self._sdk = account.repo_id(name), account.api, sdk
        self._kind = "space" if sdk else "model"
        self._info: Any = None  # what the Hub says of the repo, if it exists
        self._names: set[str] = set()
        with explained(f"publish {self.id}"):
            self.contents = self._read()
        self.was_private = bool(self._info.private) if self._info else None
        self.private = self.was_private is not False if private is None else private
        self.url = f"{self._api.endpoint}/{'spaces/' if sdk else ''}{self.id}"

    def _read(self) -> Contents:
        try:
            self._info = self._api.repo_info(self.id, repo_type=self._kind)
        except RepositoryNotFoundError:
            return Contents(self.id)
        self._names = {file.rfilename for file in self._info.siblings or ()}
        if MANIFEST not in self._names and (others := self._names - _NEW_REPO):
            raise KitError(
                f"The {self._kind} repo {self.id} holds files that the kit didn't publish, such as "
                f"{min(others)}. Choose another name."
            )
        if self._sdk and self._info.sdk not in (None, self._sdk):
            raise KitError(
                f"{self.id} is a {self._info.sdk} Space, and the Hub fixes that when a Space is "
                f"made. Nothing was changed. Publish this {self._sdk} Space under another name."
            )
        with scratch_folder() as copy:
            for name in (MANIFEST, BLOG, README):
                self.download(name, copy)
            return read_contents(copy, self.id)

    def download(self, name: str, folder: Path) -> Path | None:
        """Copy a file into a folder, if the repo has it."""
        if name not in self._names:
            return None
        with explained(f"publish {self.id}"):
            self._api.hf_hub_download(
                self.id, name, repo_type=self._kind, revision=self._info.sha, local_dir=folder
            )
        return folder / name

    def upload(self, files: Mapping[str, Path]) -> None:
        """Make one commit, so that a visitor sees the old files or the new, never a mix."""
        stale = self._names.intersection(self.contents.manifest.files) - set(files)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in sorted(stale)),
            *(CommitOperationAdd(name, path) for name, path in files.items()),
        ]
        with explained(f"publish {self.id}"):
            if self._info is None:
                self._create(files[README].parent)
            elif self.private and not self.was_private:
                self._api.update_repo_settings(self.id, repo_type=self._kind, private=True)
            self._api.create_commit(
                self.id,
                operations,
                repo_type=self._kind,
                commit_message="Publish with grpo-kit",
                # An edit made on the Hub since it was read stops the commit, and isn't lost.
                parent_commit=self._info.sha if self._info else None,
            )
            if self.was_private and not self.private:
                self._api.update_repo_settings(self.id, repo_type=self._kind, private=False)

    def _create(self, folder: Path) -> None:
        live = self._sdk == "gradio"
        try:
            self._api.create_repo(
                self.id,
                repo_type=self._kind,
                private=self.private,
                space_sdk=self._sdk,
                space_hardware=SpaceHardware.ZERO_A10G if live else None,
            )
        except Exception as error:
            if not (live and status_of(error) in (402, 403)):
                raise
            raise KitError(
                f"Can't make the live Space {self.id}: {explain(error)}\nGradio Spaces need a paid "
                "plan, though a verified account over 30 days old gets two on ZeroGPU. The static "
                "Space is free, and has the results and the replays: publish again without "
                f"live=True (--live). The live app is in {folder}, where `python app.py` runs it."
            ) from None
