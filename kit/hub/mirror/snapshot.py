"""Read a state that can resume out of a run folder, while the trainer goes on writing to it."""

from __future__ import annotations

import json
from pathlib import Path

from kit.hub.mirror import files
from kit.hub.mirror.files import GRPO_STEPS, LOGS, SFT_STEPS, Hashes
from kit.runs import checkpoints, record
from kit.runs.checkpoints import MARKER, OPTIMIZER
from kit.runs.files import read_json

# The contents of each file, or None for one that the mirror is known to have already.
_Contents = dict[str, bytes | None]


class FolderChanged(Exception):
    """The trainer changed the folder while it was being read, so it must be read again."""


def changes(run: Path, mirrored: Hashes, restart: bool) -> tuple[dict[str, bytes], list[str]]:
    """Return the files to add to the mirror, with the markers last, and the files to delete.

    Results are read before the checkpoints that they describe, and logs after them, so results
    are never ahead of the weights and logs never behind. After a `restart` the mirror holds the
    earlier run, and none of that stays.
    """
    contents: _Contents = {
        name: json.dumps(value, indent=1).encode()
        for name in (record.FILE, *files.json_files(files.names_in(run)))
        if (value := read_json(run / name)) is not None
    }
    listed = files.names_in(run)
    for folder in reversed(files.checkpoints_in(listed)):
        contents |= _checkpoint(run, folder, mirrored)

    def can_resume(prefix: str) -> bool:
        return f"{files.newest(contents, prefix)}/{OPTIMIZER}" in contents

    # A checkpoint that was saved meanwhile has taken the optimizer from the one that was read.
    for prefix in (GRPO_STEPS, SFT_STEPS):
        overtaken = files.newest(files.names_in(run), prefix) > files.newest(listed, prefix)
        if overtaken and not can_resume(prefix):
            raise FolderChanged
    # A checkpoint that is being rewritten here, or is damaged, keeps its sound copy in the mirror.
    whole, kept = files.checkpoints_in(contents), []
    for folder in [] if restart else files.checkpoints_in(mirrored):
        unsound = folder not in whole and files.inside(folder, listed)
        if unsound or (folder.startswith(GRPO_STEPS) and not can_resume(GRPO_STEPS)):
            kept += files.inside(folder, mirrored)
    if files.newest(kept) > files.newest(contents):
        kept += LOGS
    else:
        logs = {name: _read(run / name) for name in LOGS if name in listed}
        contents |= {name: data[: data.rfind(b"\n") + 1] for name, data in logs.items()}

    added = {
        name: data
        for name in sorted(contents, key=lambda name: (name.endswith(MARKER), name))
        if (data := contents[name]) is not None and not files.has_hash(data, mirrored.get(name))
    }
    return added, sorted(set(mirrored) - set(contents) - set(kept))


def _checkpoint(run: Path, folder: str, mirrored: Hashes) -> _Contents:
    """Return the files of a checkpoint, or nothing if it isn't whole."""
    marker = _read(run / folder / MARKER)
    listing = checkpoints.listing(run / folder)
    if listing is None:
        return {}
    unchanged = files.has_hash(marker, mirrored.get(f"{folder}/{MARKER}"))
    contents: _Contents = {f"{folder}/{MARKER}": marker}
    for file, expected in listing.items():
        name = f"{folder}/{file}"
        if not files.is_mirrored(name) or (file == OPTIMIZER and not (run / name).exists()):
            continue
        if unchanged and name in mirrored:
            contents[name] = None
            continue
        contents[name] = data = _read(run / name) if (run / name).exists() else b""
        if not files.has_hash(data, expected["sha256"]):
            contents = {}
            break
    if _read(run / folder / MARKER) != marker:
        raise FolderChanged
    return contents


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise FolderChanged from None
