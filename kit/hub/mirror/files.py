"""Which of a run's files are mirrored. A file's name is its path within the run folder."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from kit.runs.checkpoints import MARKER

LOGS = ("metrics.jsonl", "samples.jsonl")
GRPO_STEPS = "checkpoints/step-"
SFT_STEPS = "checkpoints/sft-step-"
_NAME = r"[^./\\][^/\\]*"
_MIRRORED = re.compile(
    rf"(run|trained|eval(-\w+)?)\.json|(metrics|samples)\.jsonl|episodes/{_NAME}\.json"
    rf"|(adapter|checkpoints/(base|sft|(sft-)?step-\d{{6}}))(/{_NAME})+"
)

# The hash of each file in a repo: its SHA-256 or, as the Hub gives for small files, its git hash.
Hashes = Mapping[str, str]


def is_mirrored(name: str) -> bool:
    """Only the run's own files are mirrored, whatever else shares its folder or its repo."""
    return bool(_MIRRORED.fullmatch(name))


def has_hash(data: bytes, digest: str | None) -> bool:
    if digest and len(digest) == 64:
        return hashlib.sha256(data).hexdigest() == digest
    return bool(digest) and hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest() == digest


def names_in(run: Path) -> list[str]:
    """List a run's files. Unlike rglob, os.walk passes over a folder that is pruned meanwhile."""
    tops = [run / top for top in ("episodes", "adapter", "checkpoints")]
    paths = [Path(at, name) for top in tops for at, _, names in os.walk(top) for name in names]
    paths += run.glob("*.json*")
    return sorted(filter(is_mirrored, (path.relative_to(run).as_posix() for path in paths)))


def json_files(names: Collection[str]) -> list[str]:
    """Pick out the run's record and its results, which are all but the weights and the logs."""
    return [name for name in names if not name.startswith(("adapter/", "checkpoints/", *LOGS))]


def checkpoints_in(names: Collection[str]) -> list[str]:
    """Return the folders of weights that have their completion marker, with the steps in order."""
    return sorted(name.removesuffix(f"/{MARKER}") for name in names if name.endswith(f"/{MARKER}"))


def newest(names: Collection[str], prefix: str = GRPO_STEPS) -> str:
    """Return the folder of the last checkpoint, or "" if there is none."""
    return max((name for name in checkpoints_in(names) if name.startswith(prefix)), default="")


def last_step(names: Collection[str], prefix: str = GRPO_STEPS) -> int:
    return int(newest(names, prefix).removeprefix(prefix) or 0)


def inside(folder: str, names: Collection[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{folder}/")]
