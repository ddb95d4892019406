"""Two CPU processes that split a model's weights. One launch serves every test."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

import kit
from kit.model import adapter
from tests import tiny
from tests.train import sharded


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    tiny.build(folder / "fast", "qwen3", tiny_model, tie_word_embeddings=True)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    tiny.build(folder / "general", "qwen3_moe", tiny_model, **experts)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    done = subprocess.run(
        [sys.executable, "-m", *launch.split(), "-m", sharded.__name__, folder, folder / "two"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert "SIGKILL" in done.stderr and (folder / "two/killed").exists(), done.stderr[-6000:]
    sharded.compared(folder, folder / "one")
    return folder


@pytest.mark.parametrize("name", ["fast", "general", "taught"])
def test_the_update_is_one_processs_though_batches_differ_and_groups_tie(name, folder):
    one, two = (kit.Run(folder / count / name) for count in ("one", "two"))
    for key in ("reward", "grad_norm", "groups/used", "validation"):
        values = ([row.get(key, 0) for row in run.metrics()] for run in (one, two))
        assert next(values) == pytest.approx(next(values), rel=2e-3), key
    assert one.metrics()[-1]["groups/used"] == 2
    start, end = (adapter.read(one.path / part) for part in ("checkpoints/sft", "adapter"))
    moved = max(float((end[key] - start[key]).abs().max()) for key in end)
    assert moved > 1e-3
    torch.testing.assert_close(adapter.read(two.path / "adapter"), end, atol=moved / 50, rtol=0)


def test_each_process_holds_about_half_of_the_weights(folder):
    for rank in (0, 1):
        held = dict(json.loads((folder / "two" / f"held-{rank}.json").read_text()))
        assert held == pytest.approx({"fast engine": 0.5, "general engine": 0.5}, abs=0.02)


def test_a_run_whose_process_was_killed_goes_on_unsharded(folder):
    before = kit.Run(folder / "two/killed").metrics()
    assert (before[-1]["stage"], before[-1]["step"]) == ("grpo", 3)
    sharded.train("killed", folder, folder / "two", sharded.fatal, steps=5)
    after = kit.Run(folder / "two/killed").metrics()
    assert after[: len(before)] == before and [row["step"] for row in after[-2:]] == [4, 5]
