"""The two copies of a mirrored run: which is further on, and whether they are the same run."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile
from huggingface_hub.utils.tqdm import disable_progress_bars

from kit.hub.mirror import files
from kit.runs import checkpoints, record
from kit.runs.files import read_json, read_rows, saving
from kit.runs.record import RunRecord
from kit.types import KitError

_CHOICE = (
    "Nothing was changed. To carry on the mirror's run, use an empty folder. To keep this one, "
    "name another mirror."
)


@dataclass(frozen=True)
class Copy:
    """How far one copy of a run has come."""

    place: str
    record: RunRecord | None
    step: int
    progress: tuple[float, ...]  # greater for a copy that is further on
    history: Mapping[tuple[str, int], Any]  # the loss and reward of each (stage, step) saved


@dataclass(frozen=True)
class Head:
    """The run's files in a repo at its newest commit."""

    commit: str
    hashes: files.Hashes
    record: RunRecord | None


def local_copy(run: Path) -> Copy:
    names = files.names_in(run)
    damaged = [folder for folder in files.checkpoints_in(names) if checkpoints.damage(run / folder)]
    whole = set(names).difference(*(files.inside(folder, names) for folder in damaged))
    return _describe(str(run), record.read(run), run, whole)


def remote_copy(api: HfApi, repo: str) -> tuple[Head, Copy]:
    commit = str(api.model_info(repo).sha)
    hashes = {
        file.path: file.lfs.sha256 if file.lfs else file.blob_id
        for file in api.list_repo_tree(repo, recursive=True, revision=commit)
        if isinstance(file, RepoFile) and files.is_mirrored(file.path)
    }
    if hashes and record.FILE not in hashes:
        raise KitError(
            f"{repo} has {min(hashes)}, but no grpo-kit run. Mirror to a repo of its own."
        )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        download(api, repo, commit, {record.FILE, "eval.json", "metrics.jsonl"} & {*hashes}, folder)
        saved = record.parse(read_json(folder / record.FILE), repo) if hashes else None
        return Head(commit, hashes, saved), _describe(repo, saved, folder, hashes)


def download(api: HfApi, repo: str, commit: str, names: Iterable[str], folder: Path) -> None:
    with disable_progress_bars(), saving(folder):
        for name in names:
            api.hf_hub_download(repo, name, revision=commit, local_dir=folder)


def _describe(place: str, saved: RunRecord | None, folder: Path, names: Collection[str]) -> Copy:
    whole, step = files.checkpoints_in(names), files.last_step(names)
    sft_step = math.inf if "checkpoints/sft" in whole else files.last_step(names, files.SFT_STEPS)
    has_optimizer = f"{files.newest(names)}/{checkpoints.OPTIMIZER}" in names
    evaluated = len((read_json(folder / "eval.json") or {}).get("policies", {}))
    history = {
        (row["stage"], row["step"]): (row.get("loss"), row.get("reward"))
        for row in read_rows(folder / "metrics.jsonl")
        if row["step"] <= (sft_step if row["stage"] == "sft" else step)
    }
    progress = (step, has_optimizer, sft_step, "adapter" in whole, evaluated)
    return Copy(place, saved, step, progress, history)


def is_restart(here: RunRecord | None, there: RunRecord | None, run: Path, repo: str) -> bool:
    """Say whether the local run was started anew from the mirror's. Refuse two unrelated runs."""
    if here is None or there is None or here.id == there.id:
        return False
    if there.id in here.replaces:
        return True
    why = ", which was started anew on another machine" if here.id in there.replaces else ""
    raise KitError(f"{repo} holds a different run from {run}{why}. {_CHOICE}")


def check_same_history(here: Copy, there: Copy) -> None:
    for (stage, step), row in here.history.items():
        if there.history.get((stage, step), row) != row:
            raise KitError(
                f"{here.place} and {there.place} began as one run, but were trained separately "
                f"from {stage} step {step}. {_CHOICE}"
            )
