"""Blog.md: the kit keeps the figures current, and everything that the author wrote stays."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from kit.publishing.facts import Facts
from kit.publishing.files import Earlier, read_text
from kit.publishing.formatting import render
from kit.publishing.recipe import recipe_of
from kit.secrets import has_secret
from kit.types import KitError

# A block of figures carries the hash of what the kit wrote, which tells whether it was edited.
_BLOCK = re.compile(r"(?s)<!-- kit:(\w+)(?: (\w+))? -->\n((?:(?!<!-- kit:).)*?)<!-- /kit -->")


def _hash(text: str) -> str:
    return hashlib.sha256("".join(text.split()).encode()).hexdigest()[:8]


def _untouched(block: re.Match[str]) -> bool:
    return block[2] == _hash(block[3])


def mark(text: str) -> str:
    """Fingerprint the author's part of a write-up."""
    return _hash(_BLOCK.sub(lambda block: block[1] if _untouched(block) else block[0], text))


def draft(facts: Facts) -> str:
    text = render("Blog.md", facts=facts, recipe=recipe_of(facts))
    return _BLOCK.sub(lambda b: f"<!-- kit:{b[1]} {_hash(b[3])} -->\n{b[3]}<!-- /kit -->", text)


def refreshed(text: str, fresh: str) -> str:
    """Bring the blocks that the author hasn't edited up to date."""
    new = {block[1]: block for block in _BLOCK.finditer(fresh)}

    def refresh(block: re.Match[str]) -> str:
        current = new.get(block[1], block)
        if not _untouched(block) and current[2] != block[2]:
            print(f"You edited the `{block[1]}` part of Blog.md, so it keeps its earlier figures.")
        return current[0] if _untouched(block) else block[0]

    return _BLOCK.sub(refresh, text)


def update(path: Path, facts: Facts, copies: Mapping[str, Earlier]) -> str:
    """Update the run's Blog.md, taking in edits made to its published copies."""
    fresh = draft(facts)
    text = read_text(path, str(path))
    text = fresh if text is None else text
    for place, copy in copies.items():
        if copy.blog is None or mark(copy.blog) == mark(text):
            continue
        # A run that was trained anew has no edits of its own, so it takes those on the Hub.
        if mark(text) == copy.blog_mark or (copy.info and mark(text) == mark(fresh)):
            text = copy.blog
        elif mark(copy.blog) != copy.blog_mark:
            kept = path.with_name(f"Blog-{mark(copy.blog)}.md")
            kept.write_text(copy.blog, "utf-8")
            print(f"Blog.md was also edited in {place}. That version is saved as {kept}.")
    text = refreshed(text, fresh)
    if has_secret(text):
        raise KitError(
            f"Blog.md holds what looks like a token. Remove it from {path} and its copies."
        )
    path.write_text(text, "utf-8")
    return text
