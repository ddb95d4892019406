"""The two copies of a mirrored run: which is further on, and whether they are one run."""

from __future__ import annotations

import math
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile
from huggingface_hub.utils.tqdm import disable_progress_bars

from kit.hub.mirror.files import (
    STEPS,
    WARM_STEPS,
    Tree,
    inside,
    install,
    is_mirrored,
    matches,
    names_in,
    sealed,
)
from kit.runs import checkpoints
from kit.runs.checkpoints import OPTIMIZER
from kit.runs.files import read_json, read_rows, saving, write_bytes
from kit.runs.record import FORMAT
from kit.types import KitError

_UNFINISHED = ".restoring"


@dataclass(frozen=True)
class Copy:
    """`history` has the loss and reward of each (stage, step) that a checkpoint holds."""

    info: Mapping[str, Any]
    step: int
    progress: tuple[float, ...]
    history: Mapping[tuple[str, int], tuple[Any, Any]]


@dataclass(frozen=True)
class Head:
    """The run's files in a repo at one commit."""

    commit: str
    tree: Tree
    info: Mapping[str, Any]


def _describe(folder: Path, whole: Collection[str], names: Collection[str]) -> Copy:
    newest, warming = (
        max((name for name in whole if name.startswith(series)), default=f"{series}0")
        for series in (STEPS, WARM_STEPS)
    )
    step = checkpoints.step_of(Path(newest))
    warmed = math.inf if "checkpoints/sft" in whole else checkpoints.step_of(Path(warming))
    evaluated = len((read_json(folder / "eval.json") or {}).get("policies", {}))
    history = {
        (row["stage"], row["step"]): (row.get("loss"), row.get("reward"))
        for row in read_rows(folder / "metrics.jsonl")
        if row["step"] <= (warmed if row["stage"] == "sft" else step)
    }
    progress = (step, f"{newest}/{OPTIMIZER}" in names, warmed, "adapter" in whole, evaluated)
    return Copy(read_json(folder / "run.json") or {}, step, progress, history)


def local_copy(run: Path) -> Copy:
    names = names_in(run)
    whole = [folder for folder in sealed(names) if not checkpoints.damage(run / folder)]
    return _describe(run, whole, names)


def remote_copy(api: HfApi, repo: str) -> tuple[Head, Copy]:
    commit = str(api.model_info(repo).sha)
    tree = {
        file.path: file.lfs.sha256 if file.lfs else file.blob_id
        for file in api.list_repo_tree(repo, recursive=True, revision=commit)
        if isinstance(file, RepoFile) and is_mirrored(file.path)
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _download(api, repo, commit, {"run.json", "eval.json", "metrics.jsonl"} & {*tree}, folder)
        try:
            info = read_json(folder / "run.json")
        except KitError:
            info = None
        if tree and not (isinstance(info, dict) and isinstance(info.get("format"), int)):
            raise KitError(
                f"{repo} has {min(tree)}, but no grpo-kit run. Mirror to a repo of its own."
            )
        if info and info["format"] > FORMAT:
            raise KitError(f"{repo} was saved by a newer grpo-kit. Upgrade the kit to open it.")
        return Head(commit, tree, info or {}), _describe(folder, sealed(tree), tree)


def _download(api: HfApi, repo: str, commit: str, names: Iterable[str], folder: Path) -> None:
    with disable_progress_bars(), saving(folder):
        for name in names:
            api.hf_hub_download(repo, name, revision=commit, local_dir=folder)


def replaces(here: Mapping[str, Any], there: Mapping[str, Any], run: Path, repo: str) -> bool:
    """Say whether the local run is a restart of the mirror's. Refuse two unrelated runs."""
    if not here or not there or here.get("id") == there.get("id"):
        return False
    if there.get("id") in here.get("replaces", []):
        return True
    restarted = here.get("id") in there.get("replaces", [])
    raise KitError(
        f"{repo} holds a different run from {run}"
        f"{', which was started anew on another machine' * restarted}. Nothing was changed. "
        "To carry on the mirror's run, use an empty folder. To keep this one, name another mirror."
    )


def check_one_history(here: Copy, there: Copy, run: Path, repo: str) -> None:
    for (stage, step), row in here.history.items():
        if there.history.get((stage, step), row) != row:
            raise KitError(
                f"{run} and {repo} began as one run, but were trained separately from {stage} "
                f"step {step}. Nothing was changed. To carry on the mirror's, use an empty "
                "folder. To keep this one, name another mirror."
            )


def fetch(api: HfApi, repo: str, run: Path, refresh: bool = False) -> tuple[Head, bool]:
    """Bring `run` up to the repo if it is behind, or with `refresh` level. Hold the run's lock."""
    head, there = remote_copy(api, repo)
    here = local_copy(run)
    if not there.info or replaces(here.info, there.info, run, repo):
        return head, False
    if not here.info and (strays := names_in(run)):
        raise KitError(f"{run} has {strays[0]} but no run.json. Use an empty folder.")
    check_one_history(here, there, run, repo)
    unfinished, staging = run / _UNFINISHED, run / ".download"
    level = there.progress == here.progress and (refresh or unfinished.exists())
    wanted = not here.info or there.progress > here.progress or level
    shutil.rmtree(staging, ignore_errors=True)
    if wanted:
        try:
            _download(api, repo, head.commit, _lacking(run, head.tree), staging)
            write_bytes(unfinished, b"")
            for folder in install(staging, run, head.tree):
                print(f"Warning: {folder} in {repo} is damaged, and was left out.", file=sys.stderr)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    unfinished.unlink(missing_ok=True)
    return head, wanted


def _lacking(run: Path, tree: Tree) -> set[str]:
    """Name the files to download: run.json, those that differ, and the rest of their checkpoint."""
    names = {
        name
        for name, digest in tree.items()
        if not ((run / name).is_file() and matches((run / name).read_bytes(), digest))
    }
    touched = [folder for folder in sealed(tree) if inside(folder, names)]
    return {"run.json", *names, *(name for folder in touched for name in inside(folder, tree))}
