"""Real training, killed with its disk. KIT_KILLS=20 is the long form."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time

import kit
from kit import api
from kit.rewards.source import load_reward
from kit.runs.checkpoints import MARKER, WEIGHTS
from tests.hub.loopback_jobs import wait_until

KILLS = int(os.environ.get("KIT_KILLS", 1))
SETTINGS = {
    "warm_start_steps": 8,
    "warm_start_batch": 2,
    "warm_start_learning_rate": 1e-2,
    "steps": 4 * KILLS + 3,
    "groups": 2,
    "group_size": 8,
    "learning_rate": 3e-3,
    "eval_episodes": 2,
    "validate_every": 5,
    "validation_episodes": 1,
    "save_every": 1,
}

# A tiny model outruns its uploads, so each life stops at a given step and waits to be killed.
TRAIN = """
import sys, threading
from kit.cli import main
from kit.hub.mirror import sync as mirror
from kit.rewards.source import load_reward
from kit.runs.checkpoints import folder_of

last, push, mirror.SPACING = int(sys.argv.pop(1)), mirror.Mirror.push, 0

def held(self):
    push(self)
    if folder_of(self.path, last).exists():
        threading.Event().wait()

mirror.Mirror.push = held
main()
"""


def saved(hub, prefix):
    files = hub.files("tester/run") if ("model", "tester/run") in hub.repos else {}
    return {name for name in files if name.startswith(prefix) and name.endswith(MARKER)}


def learned(run):
    return [(row["stage"], row["step"], row["loss"], row.get("reward")) for row in run.metrics()]


def test_a_run_killed_with_its_folder_ends_as_one_never_interrupted(hub, tiny_model, tmp_path):
    def train(folder, **more):
        run = kit.Run(folder, **SETTINGS, guards=False, **more)
        loading = {"model": str(tiny_model), "backend": "transformers"}
        api.train(kit.load_task("layout"), run, rewards=[load_reward(reward)], **loading)
        return run

    # Replies must score differently, or GRPO would have nothing to learn and to lose.
    (tmp_path / "odd.py").write_text(
        "def odd(completion):\n    return sum(completion.encode()) % 5"
    )
    reward = f"{tmp_path / 'odd.py'}:odd"
    folder, log, rng = tmp_path / "run", tmp_path / "log", random.Random(0)
    words = ["train", "--mirror", "run", "--no-guards", "--reward", reward]
    words += ["--model", tiny_model, "--backend", "transformers", "--out", folder]
    words += [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    for kill in range(KILLS):
        # The last kill waits for GRPO; earlier ones may come in the warm start.
        prefix = "checkpoints/step-" if kill == KILLS - 1 else "checkpoints/"
        before = saved(hub, prefix)
        command = [sys.executable, "-c", TRAIN, str(4 * (kill + 1)), *words]
        with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
            try:
                wait_until(
                    lambda: saved(hub, prefix) - before,  # noqa: B023
                    unless=lambda: process.poll() is not None and log.read_text(),
                )
                time.sleep(rng.uniform(0, 0.3))
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        assert b'"grpo"' not in hub.files("tester/run").get("adapter/state.json", b"")
        shutil.rmtree(folder)

    mirrored = hub.files("tester/run")
    kept = int(max(saved(hub, "checkpoints/step-")).split("/")[1].removeprefix("step-"))
    resumed, whole = train(folder, mirror="run"), train(tmp_path / "whole")
    rows = mirrored["metrics.jsonl"].splitlines()[: SETTINGS["warm_start_steps"] + kept]
    assert (folder / "metrics.jsonl").read_bytes().startswith(b"\n".join(rows))  # times and all
    assert learned(resumed) == learned(whole)
    assert resumed.samples() == whole.samples()
    assert resumed.evaluations() == whole.evaluations()
    result = (whole.path / "adapter" / WEIGHTS).read_bytes()
    assert result != (whole.path / "checkpoints" / "sft" / WEIGHTS).read_bytes()
    assert result == (folder / "adapter" / WEIGHTS).read_bytes()
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    assert {path.relative_to(folder).as_posix(): path.read_bytes() for path in files} == {
        name: data for name, data in hub.files("tester/run").items() if name != ".gitattributes"
    }
