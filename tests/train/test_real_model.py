"""The default model and back end, as `make smoke` runs them."""

import os
import subprocess
import sys

from huggingface_hub import hf_hub_download

import kit
from kit.hardware import Hardware
from kit.model import adapter

FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
]

# Runs the command line, and ends it with status 3 if it turns to the network.
OFFLINE = """
import os, runpy, sys, traceback

def watch(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        traceback.print_stack()
        os._exit(3)

sys.addaudithook(watch)
runpy.run_module("kit", run_name="__main__")
"""


def test_the_default_model_takes_two_steps_on_the_fast_engine_and_needs_no_network(tmp_path):
    for name in FILES:  # by name, since a mirror may not list a repo
        hf_hub_download(Hardware.default_model, name)
    (tmp_path / "mine.py").write_text("def length(completion):\n    return len(completion)\n")
    flags = (
        "train --reward mine.py:length --warm-start-steps 1 --warm-start-batch 1 --steps 2 "
        "--groups 1 --group-size 8 --warmup-steps 0 --eval-episodes 0 --out run "
        f"--teacher {Hardware.default_model}"
    )
    done = subprocess.run(
        [sys.executable, "-c", OFFLINE, *flags.split()],
        cwd=tmp_path,
        env=os.environ | {"UNSLOTH_CPU_FROZEN_BF16": "training"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "fast engine" in done.stdout
    run = kit.Run(tmp_path / "run")
    assert (run.record.environment.backend, list(run.record.environment.fallbacks)) == (
        "unsloth",
        [],
    )
    assert [row["grad_norm"] > 0 for row in run.metrics()] == [True] * 3
    warm, trained = (adapter.read(run.path / name) for name in ("checkpoints/sft", "adapter"))
    assert all(not warm[name].equal(trained[name]) for name in warm)
