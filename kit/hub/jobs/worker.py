"""What runs in a job: `python -m kit.hub.jobs.worker start|train|rehearse PARCEL_FOLDER`."""

from __future__ import annotations

import importlib
import json
import os
import random
import sys
from pathlib import Path
from typing import Any

from kit.hub.jobs.parcel import unpack
from kit.hub.mirror.sync import mirror_of
from kit.model.backend import choose
from kit.rewards.scoring import as_rewards, score
from kit.rollout import State, messages_of, samples_of, started, text_of, try_reply
from kit.runs.folder import Run
from kit.types import KitError, Reply, Task

MODULE = "kit.hub.jobs.worker"


def train_command(home: Path, gpus: int) -> list[str]:
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={gpus}"]
    launcher += ["--num_machines=1", "--mixed_precision=no", "--dynamo_backend=no"]
    return [sys.executable, *(launcher if gpus > 1 else []), "-m", MODULE, "train", str(home)]


def start(home: Path) -> None:
    gpus = json.loads((home / "job.json").read_bytes())["gpus"]
    print(f"The kit is in {Path(__file__).parents[2]}. Processes: {max(gpus, 1)}.", flush=True)
    os.execv(sys.executable, train_command(home, gpus))


def train(home: Path) -> None:
    # The user's code may import transformers, and Unsloth must be first.
    choose(json.loads((home / "job.json").read_bytes())["loading"]["backend"])
    settings, task, rewards = unpack(home)
    run = Run(home / "run", on_change=settings["on_change"], **settings["config"])
    # `api` is a layer above this one; a job enters it from outside, as the command line does.
    importlib.import_module("kit.api").train(task, run, rewards=rewards, **settings["loading"])
    if int(os.environ.get("RANK", 0)) > 0:
        return
    mirror = mirror_of(run.path, run.config.mirror)
    mirror.push()
    if not mirror.close():  # the job's disk is about to go
        raise KitError("The end of the run didn't reach the mirror. Launch again to resume.")
    print(f"The run is in {mirror.repo}.")


def outline(task: Task) -> dict[str, Any]:
    """Describe a task by what a copy of it must share."""
    with started(task, State(task.problem("train", 0, 0))) as env:
        prompt = text_of(messages_of(env))
    rewards = [[reward.name, reward.weight] for reward in as_rewards(task.rewards)]
    return {"data": task.fingerprint, "first prompt": prompt, "rewards": rewards}


def rehearse(home: Path) -> None:
    try:
        _, task, rewards = unpack(home)
        state = State(task.problem("train", 0, 0))
        with started(task, state) as env:
            prompt, reply = messages_of(env), task.demonstrate(env, random.Random(0), False)
        episode = try_reply(task, state, prompt, Reply(reply or "0"))
        score(task.rewards if rewards is None else rewards, samples_of(task, episode))
        found = outline(task)
    except Exception as error:
        kind = "" if isinstance(error, KitError) else f"{type(error).__name__}: "
        found = {"error": f"{kind}{error}"}
    (home / "rehearsal.json").write_text(json.dumps(found))


if __name__ == "__main__":
    try:
        {"start": start, "train": train, "rehearse": rehearse}[sys.argv[1]](Path(sys.argv[2]))
    except KitError as error:
        sys.exit(f"Error: {error}")
