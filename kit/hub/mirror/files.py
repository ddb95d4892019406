"""Read a run folder that a trainer is writing, and fill one so that a kill does no harm."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from kit.runs import checkpoints
from kit.runs.checkpoints import MARKER, OPTIMIZER
from kit.runs.files import read_json, write_bytes, write_json

LOGS = ("metrics.jsonl", "samples.jsonl")
STEPS = "checkpoints/step-"
WARM_STEPS = "checkpoints/sft-step-"
_NAME = r"[^./\\][^/\\]*"
_MIRRORED = re.compile(
    rf"(run|eval(-\w+)?)\.json|(metrics|samples)\.jsonl|episodes/{_NAME}\.json"
    rf"|(adapter|checkpoints/(sft|(sft-)?step-\d{{6}}))(/{_NAME})+"
)

# A file's path in the run, and its SHA-256 or, as the Hub gives for small files, its git hash.
Tree = Mapping[str, str]


def is_mirrored(name: str) -> bool:
    """Only the run's own files travel, whatever else shares its folder or its repo."""
    return bool(_MIRRORED.fullmatch(name))


def matches(data: bytes, digest: str | None) -> bool:
    if digest is None:
        return False
    if len(digest) == 64:
        return hashlib.sha256(data).hexdigest() == digest
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest() == digest


def names_in(run: Path) -> list[str]:
    """List a run's files. os.walk passes over a folder that is pruned meanwhile."""
    tops = [run / top for top in ("episodes", "adapter", "checkpoints")]
    paths = [Path(at, name) for top in tops for at, _, names in os.walk(top) for name in names]
    paths += run.glob("*.json*")
    return sorted(filter(is_mirrored, (path.relative_to(run).as_posix() for path in paths)))


def sealed(names: Collection[str]) -> list[str]:
    """Return the folders that have a marker, with the steps in order."""
    return sorted(name.removesuffix(f"/{MARKER}") for name in names if name.endswith(f"/{MARKER}"))


def newest_step(names: Collection[str], series: str = STEPS) -> str:
    return max((folder for folder in sealed(names) if folder.startswith(series)), default="")


def inside(folder: str, names: Collection[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{folder}/")]


@dataclass(frozen=True)
class Changes:
    """One commit. Markers come last in `added`."""

    run_id: str | None
    added: dict[str, bytes]
    deleted: list[str]

    def applied_to(self, tree: Tree) -> Tree:
        kept = {name: digest for name, digest in tree.items() if name not in self.deleted}
        return kept | {name: hashlib.sha256(data).hexdigest() for name, data in self.added.items()}


class Moved(Exception):
    """The trainer changed the folder while it was read."""


def changes(run: Path, tree: Tree, replacing: bool) -> Changes:
    """Return what makes `tree` a state that the run can resume from, or raise Moved.

    Results are read before the checkpoints that they describe, and logs after them, so results
    are never ahead of the weights and logs never behind. When `replacing`, `tree` is another
    run's, and none of it stays.
    """
    listed = names_in(run)
    results = [name for name in listed if not name.startswith(("adapter/", "checkpoints/"))]
    values = {name: read_json(run / name) for name in ("run.json", *results) if name not in LOGS}
    values = {name: value for name, value in values.items() if value is not None}
    if "run.json" not in values:
        raise Moved
    files: dict[str, bytes | None] = {
        name: json.dumps(value, indent=1).encode() for name, value in values.items()
    }
    listed = names_in(run)
    for folder in reversed(sealed(listed)):
        files |= _checkpoint(run, folder, tree)

    whole, newest = sealed(files), newest_step(files)
    resumable, now = f"{newest}/{OPTIMIZER}" in files, names_in(run)
    for series in (STEPS, WARM_STEPS):
        outrun = newest_step(now, series) > newest_step(listed, series)
        if outrun and f"{newest_step(files, series)}/{OPTIMIZER}" not in files:
            raise Moved
    # What is being rewritten here, or is damaged, keeps its sound copy in the mirror.
    held = [
        folder
        for folder in ([] if replacing else sealed(tree))
        if (folder not in whole and inside(folder, listed))
        or (folder.startswith(STEPS) and not resumable)
    ]
    kept = {name for folder in held for name in inside(folder, tree)}
    if any(folder.startswith(STEPS) and folder > newest for folder in held):
        kept |= set(LOGS)
    else:
        logs = {name: _read(run / name) for name in LOGS if name in listed}
        files |= {name: data[: data.rfind(b"\n") + 1] for name, data in logs.items()}
    run_id = values["run.json"].get("id")
    if (read_json(run / "run.json") or {}).get("id") != run_id:
        raise Moved

    order = sorted(files, key=lambda name: (name.endswith(MARKER), name))
    read = {name: data for name in order if (data := files[name]) is not None}
    added = {name: data for name, data in read.items() if not matches(data, tree.get(name))}
    return Changes(run_id, added, sorted(set(tree) - set(files) - kept))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise Moved from None


def _checkpoint(run: Path, folder: str, tree: Tree) -> dict[str, bytes | None]:
    """Return a checkpoint's files, None for each that is mirrored, or nothing if it isn't whole."""
    marker = _read(run / folder / MARKER)
    listing = checkpoints.listing(run / folder)
    if listing is None:
        return {}
    known = matches(marker, tree.get(f"{folder}/{MARKER}"))
    files: dict[str, bytes | None] = {f"{folder}/{MARKER}": marker}
    for file, expected in listing.items():
        name = f"{folder}/{file}"
        if not is_mirrored(name) or (file == OPTIMIZER and not (run / name).exists()):
            continue
        if known and name in tree:
            files[name] = None
            continue
        data = _read(run / name) if (run / name).exists() else b""
        if not matches(data, expected["sha256"]):
            files = {}
            break
        files[name] = data
    if _read(run / folder / MARKER) != marker:
        raise Moved
    return files


def install(source: Path, run: Path, tree: Tree) -> list[str]:
    """Make `run` equal to `tree`, whose files that differ are in `source`.

    Every step leaves a run that can resume: it first gets its identity, logs come before
    checkpoints, markers after their files, results after the weights and deletions last. Returns
    the checkpoints that were left out because they are damaged.
    """
    write_json(run / "run.json", read_json(source / "run.json"))
    for name in LOGS:
        if (source / name).exists():
            _extend(run / name, (source / name).read_bytes())
    damaged = []
    for folder in sorted(sealed(tree), key=lambda f: (f == "adapter", f.startswith(STEPS), f)):
        if not (source / folder).exists():
            continue
        if checkpoints.damage(source / folder):
            damaged.append(folder)
            continue
        checkpoints.remove(run / folder)
        for name in sorted(inside(folder, tree), key=lambda name: name.endswith(MARKER)):
            write_bytes(run / name, (source / name).read_bytes())
    for name in (*inside("episodes", tree), *(name for name in tree if name.startswith("eval"))):
        if (source / name).exists():
            write_json(run / name, read_json(source / name))
    if not damaged:
        for folder in set(sealed(names_in(run))) - set(sealed(tree)):
            checkpoints.remove(run / folder)
        for name in set(names_in(run)) - set(tree):
            (run / name).unlink()
    return damaged


def _extend(log: Path, data: bytes) -> None:
    """Rewrite a log from where it differs, so that a kill can't lose the rows before that."""
    old = log.read_bytes() if log.exists() else b""
    shared = len(os.path.commonprefix([old, data]))  # noqa: RUF071 (these are no paths)
    if shared < len(old):
        os.truncate(log, shared)
    write_bytes(log, data[shared:], mode="ab")
