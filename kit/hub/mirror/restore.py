"""Bring a run folder up to its mirror, in an order that makes a kill at any moment harmless."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from huggingface_hub import HfApi

from kit.hub.errors import warn
from kit.hub.mirror import compare, files
from kit.runs import checkpoints, record
from kit.runs.files import read_json, write_bytes, write_json
from kit.types import KitError


def fetch(api: HfApi, repo: str, run: Path, refresh: bool = False) -> tuple[compare.Head, bool]:
    """Download the run if the folder is behind, and say whether it was. Hold the run's lock.

    With `refresh`, also download it when both have the same checkpoints, for its newer logs.
    """
    head, there = compare.remote_copy(api, repo)
    here = compare.local_copy(run)
    if there.record is None or compare.is_restart(here.record, there.record, run, repo):
        return head, False
    if here.record is None and (strays := files.names_in(run)):
        raise KitError(f"{run} has {strays[0]} but no run.json. Use an empty folder.")
    compare.check_same_history(here, there)
    unfinished, downloads = run / ".restoring", run / ".download"
    refreshing = there.progress == here.progress and (refresh or unfinished.exists())
    wanted = here.record is None or there.progress > here.progress or refreshing
    shutil.rmtree(downloads, ignore_errors=True)
    if wanted:
        try:
            compare.download(api, repo, head.commit, _missing(run, head.hashes), downloads)
            write_bytes(unfinished, b"")
            _install(downloads, run, head.hashes, repo)
        finally:
            shutil.rmtree(downloads, ignore_errors=True)
    unfinished.unlink(missing_ok=True)
    return head, wanted


def _missing(run: Path, hashes: files.Hashes) -> set[str]:
    """Name the files to download: run.json, those that differ, and the rest of their checkpoint."""
    names = {
        name
        for name, digest in hashes.items()
        if not ((run / name).is_file() and files.has_hash((run / name).read_bytes(), digest))
    }
    touched = [folder for folder in files.checkpoints_in(hashes) if files.inside(folder, names)]
    return names.union([record.FILE], *(files.inside(folder, hashes) for folder in touched))


def _install(downloads: Path, run: Path, hashes: files.Hashes, repo: str) -> None:
    """Move the downloaded files in, so that the run can resume after each write.

    The order is: the record, the logs, each checkpoint with its marker last, the results, and
    then the deletions. A damaged checkpoint is left out, and then nothing is deleted.
    """
    new = files.names_in(downloads)
    results = [name for name in files.json_files(new) if name.startswith(("eval", "episodes/"))]
    for name in sorted(set(files.json_files(new)) - set(results)):
        write_json(run / name, read_json(downloads / name))
    for name in sorted(set(files.LOGS) & set(new)):
        _extend(run / name, (downloads / name).read_bytes())
    intact = True
    folders = files.checkpoints_in(new)
    for folder in sorted(folders, key=lambda f: (f == "adapter", f.startswith(files.GRPO_STEPS))):
        if checkpoints.damage(downloads / folder):
            warn(f"{folder} in {repo} is damaged, and was left out.")
            intact = False
            continue
        checkpoints.remove(run / folder)
        for name in sorted(files.inside(folder, new), key=lambda n: n.endswith(checkpoints.MARKER)):
            write_bytes(run / name, (downloads / name).read_bytes())
    for name in results:
        write_json(run / name, read_json(downloads / name))
    if intact:
        for folder in files.checkpoints_in(set(files.names_in(run)) - set(hashes)):
            checkpoints.remove(run / folder)
        for name in set(files.names_in(run)) - set(hashes):
            (run / name).unlink()


def _extend(log: Path, data: bytes) -> None:
    """Rewrite a log from where it differs, so that a kill can't lose the rows before that."""
    old = log.read_bytes() if log.exists() else b""
    shared = len(os.path.commonprefix([old, data]))  # noqa: RUF071 (these are no paths)
    if shared < len(old):
        os.truncate(log, shared)
    write_bytes(log, data[shared:], mode="ab")
