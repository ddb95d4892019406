"""Measure what keeping a run safe costs. These take minutes, so they aren't routine tests.

python -m tests.scripts.measure_keeping cost FOLDER [SEED]   a smoke run, mirrored on loopback
python -m tests.scripts.measure_keeping memory FOLDER        2,000 steps of a tiny model
"""

import os
import sys
import tempfile
import time
from functools import wraps
from pathlib import Path

import psutil

import kit


def timed(owner, name, clock, spent):
    real = getattr(owner, name)

    @wraps(real)
    def measured(*args, **kwargs):
        start = clock()
        try:
            return real(*args, **kwargs)
        finally:
            spent[name] = spent.get(name, 0) + clock() - start

    setattr(owner, name, measured)


def cost(folder, seed="0"):
    import huggingface_hub.constants as constants

    from kit import api

    began = time.monotonic()
    policy = kit.load_model()  # from the real Hub, before the client is pointed at the loopback

    import pytest

    from kit.hub.mirror.sync import Mirror
    from kit.train import callbacks, grpo, warm_start
    from tests.hub.loopback import Hub

    hub = Hub(Path(tempfile.mkdtemp()), pytest.MonkeyPatch())
    os.environ.update(hub.env)
    constants.ENDPOINT, constants.HF_HUB_DISABLE_XET = hub.url, True
    constants.HUGGINGFACE_CO_URL_TEMPLATE = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE = hub.env["HF_HUB_CACHE"]
    api.load_model = lambda *args, **kwargs: policy

    spent = {}
    for owner, name in (
        (callbacks.Checkpointing, "save"),
        (warm_start, "_save"),
        (grpo, "save_result"),
        (callbacks, "append_rows"),
        (grpo, "append_rows"),
        (Mirror, "restore"),
        (Mirror, "close"),
    ):
        timed(owner, name, time.monotonic, spent)
    timed(Mirror, "_work", time.thread_time, spent)  # the background thread's CPU time
    run = kit.Run(folder, seed=int(seed), mirror="run")
    api.train(kit.load_task("layout"), run)
    total = time.monotonic() - began
    print(kit.compare(run))
    print({name: round(seconds, 1) for name, seconds in spent.items()})
    print(f"{len(hub.files('tester/run'))} files mirrored")
    print(f"{sum(spent.values()):.1f} s of {total:.0f} s: {sum(spent.values()) / total:.1%}")


def memory(folder):
    from kit.bench.workload import noise
    from tests import tiny

    policy = kit.load_model(tiny.build(Path(folder) / "model"), backend="transformers")
    sizes = {}

    def watch(completions, trainer_state, **_):
        if (step := trainer_state.global_step + 1) % 250 == 0:
            sizes[step] = psutil.Process().memory_info().rss // 2**20
        return noise(completions)

    settings = {"groups": 2, "group_size": 4, "max_new_tokens": 2, "validate_every": 0}
    run = kit.Run(Path(folder) / "run", steps=2000, guards=False, **settings)
    kit.grpo(policy, kit.load_task("guess"), run, rewards=[watch])
    print("resident MiB by step:", sizes)


if __name__ == "__main__":
    {"cost": cost, "memory": memory}[sys.argv[1]](*sys.argv[2:])
