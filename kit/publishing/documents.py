"""Blog.md and README.md: the kit keeps their figures current, and the author's edits stay.

The kit's own text lies in marked blocks. Each carries the hash of what the kit wrote, which tells
whether it has been edited since.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from kit.publishing.targets import BLOG, README, Contents, read_contents, write
from kit.runs import record
from kit.runs.folder import Run
from kit.secrets import has_secret
from kit.types import KitError

_BLOCK = re.compile(r"(?s)<!-- kit:(\w+)(?: (\w+))? -->\n((?:(?!<!-- kit:).)*?)<!-- /kit -->")
_HEADER = re.compile(r"(?s)\s*---\n(.*?)\n---[ \t]*(?:\n+|\Z)")


@dataclass(frozen=True)
class Document:
    """A text, and for a README the entries of its YAML header that the author set."""

    body: str
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        """A hash of the author's part alone, which stays the same when figures are refreshed."""
        own = _BLOCK.sub(lambda block: block[0] if _is_edited(block) else block[1], self.body)
        return _hash(own + (yaml.safe_dump(dict(self.metadata)) if self.metadata else ""))

    def text(self, kit_metadata: Mapping[str, Any]) -> str:
        header = yaml.safe_dump({**kit_metadata, **self.metadata}, allow_unicode=True)
        return f"---\n{header}---\n\n{self.body}" if kit_metadata else self.body


def update_blog(run: Run, draft: str, built: Contents, hub: Contents | None) -> Document:
    """Refresh the run's Blog.md, taking in the edits made to its copies, and save it."""
    own = read_contents(run.path, str(run.path))
    copies = [own, *_set_aside(run, BLOG, own, built, ""), built, hub]
    blog = _merge(run, BLOG, draft, {}, copies)
    if blog.body != own.texts.get(BLOG):
        write({BLOG: blog.body.encode(errors="replace")}, run.path)
    return blog


def update_readme(
    run: Run, draft: str, metadata: Mapping[str, Any], built: Contents, hub: Contents | None
) -> Document:
    """Refresh the README.md of the built folder, taking in the edits made on the Hub."""
    copies = [built, *_set_aside(run, README, built, built, Path(built.place).name), hub]
    return _merge(run, README, draft, metadata, copies)


def earlier_folders(run: Run) -> list[Path]:
    """Return where on_change="restart" put the runs that this one replaced, the oldest first."""
    here, ids = run.path.resolve(), run.record.replaces
    beside = here.parent.iterdir() if ids else ()
    folders = (path for path in beside if path.name.startswith(f"{here.name}-old"))
    earlier = {saved.id: path for path in folders if (saved := record.read(path))}
    return [earlier[id] for id in ids if id in earlier]


def _set_aside(run: Run, name: str, own: Contents, built: Contents, within: str) -> list[Contents]:
    """Find the document in an earlier run's folder, when a run is first published anew."""
    if name in own.texts or built.manifest.run == run.record.id:
        return []
    found = [path / within for path in earlier_folders(run) if (path / within / name).is_file()]
    return [read_contents(path, str(path)) for path in found[-1:]]


def _merge(
    run: Run, name: str, text: str, metadata: Mapping[str, Any], copies: Sequence[Contents | None]
) -> Document:
    """Choose the copy with the newest edits, and refresh its blocks.

    `copies` starts with the main one, which wins a conflict, and ends with the Hub's.
    """
    draft = Document(
        _BLOCK.sub(lambda b: f"<!-- kit:{b[1]} {_hash(b[3])} -->\n{b[3]}<!-- /kit -->", text)
    )
    run_id, chosen = run.record.id, draft
    for copy in copies:
        if copy is None or name not in copy.texts:
            continue
        theirs = _parse(run, name, copy, draft, metadata)
        published = copy.manifest.blog if name == BLOG else copy.manifest.readme
        same_run = copy.manifest.run == run_id
        has_no_edits = chosen.fingerprint == draft.fingerprint
        # A new run, or a run on a new machine, takes over the edits that were made before.
        inherits = has_no_edits and (not same_run or (chosen is draft and copy is copies[-1]))
        if copy is copies[0] or chosen.fingerprint == published or inherits:
            chosen = theirs
        elif theirs.fingerprint not in (chosen.fingerprint, draft.fingerprint):
            is_outdated = same_run and theirs.fingerprint == published and not has_no_edits
            if not is_outdated:
                _keep(run, name, copy, "has edits that the one being published lacks")
    chosen = replace(chosen, body=_refreshed(name, chosen.body, draft.body))
    if has_secret(chosen.text(metadata)):
        raise KitError(f"{name} holds what looks like a token. Remove it from each of its copies.")
    return chosen


def _parse(
    run: Run, name: str, copy: Contents, draft: Document, metadata: Mapping[str, Any]
) -> Document:
    text, written = copy.texts[name], copy.manifest.metadata
    if name == BLOG:
        return Document(text)
    header = _HEADER.match(text)
    body = text[header.end() :] if header else text
    try:
        entries = dict((yaml.safe_load(header[1]) if header else None) or {})
    except (yaml.YAMLError, TypeError, ValueError):
        raise KitError(f"The header of {name} in {copy.place} isn't YAML. Correct it.") from None
    if written is None:
        # Without the kit's blocks, its old figures can't be told from the author's words.
        if body.strip():
            _keep(run, name, copy, "has no marked blocks, so it is written anew")
        body, written = draft.body, {key: entries.get(key) for key in metadata}
    edits = {k: v for k, v in entries.items() if v not in (written.get(k), metadata.get(k))}
    return Document(body, edits)


def _keep(run: Run, name: str, copy: Contents, reason: str) -> None:
    kept = f"{Path(name).stem}-{_hash(copy.texts[name])}.md"
    write({kept: copy.texts[name].encode()}, run.path)
    print(f"{name} in {copy.place} {reason}. That version is saved as {run.path / kept}.")


def _refreshed(name: str, text: str, draft: str) -> str:
    """Bring the blocks that the author hasn't edited up to date."""
    new = {block[1]: block for block in _BLOCK.finditer(draft)}

    def refresh(block: re.Match[str]) -> str:
        current = new.get(block[1], block)
        if _is_edited(block) and current[2] != block[2]:
            print(f"You edited the `{block[1]}` part of {name}, so it keeps its earlier figures.")
        return block[0] if _is_edited(block) else current[0]

    return _BLOCK.sub(refresh, text)


def _hash(text: str) -> str:
    return hashlib.sha256("".join(text.split()).encode(errors="replace")).hexdigest()[:8]


def _is_edited(block: re.Match[str]) -> bool:
    return block[2] != _hash(block[3])
