"""What a Hugging Face job runs: `python -m kit.cli.worker FOLDER`, on its extracted archive."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import torch

from kit import api, ranks
from kit.hub.jobs import archive
from kit.hub.mirror.sync import mirror_of
from kit.model.backend import choose
from kit.runs.folder import Run
from kit.teacher import Teacher
from kit.types import KitError


def train(home: Path) -> None:
    print(f"The kit is in {Path(__file__).parents[1]}.")
    job = archive.read_job(home)
    if (found := torch.cuda.device_count()) < job["gpus"]:
        raise KitError(
            f"The job pays for {job['gpus']} GPU(s), but PyTorch finds {found}, so it stops now. "
            "Launch it again, or choose another flavor."
        )
    # The user's code may import transformers, and Unsloth must be imported before that.
    loading = job["loading"] | {"server": os.environ.get(archive.SERVER)}
    choose(loading.get("backend"), loading.get("shard", False) and ranks.count() > 1)
    task, rewards = archive.unpack(home)
    run = Run(home / "run", on_change=job["on_change"], **job["config"])
    teachers = [Teacher(**one) if isinstance(one, dict) else one for one in job.get("teachers", ())]
    api.train(task, run, rewards=rewards, teachers=teachers, **loading)
    if ranks.index() > 0:
        return
    mirror = mirror_of(run.path, run.config.mirror)
    mirror.push()
    if not mirror.close():  # the job's disk is about to go
        raise KitError("The end of the run didn't reach the mirror. Launch again to resume.")
    print(f"The run is in {mirror.repo}.")


if __name__ == "__main__":
    try:
        train(Path(sys.argv[1]))
    except KitError as error:
        sys.exit(f"Error: {error}")
