import sys
import time
import types

import pytest
import torch

import kit
from kit import api, hardware
from kit.bench import compare
from kit.bench.deep import variants
from kit.hardware import GIB, Hardware
from tests.conftest import QUICK

T4 = Hardware("Tesla T4", 14.7, (7, 5))
L4 = Hardware("NVIDIA L4", 22.2, (8, 9))
A100 = Hardware("NVIDIA A100", 39.6, (8, 0))
CPU = Hardware("CPU", 12.7)

# Qwen2.5 in half precision: its weights, and what a backward pass holds for each token.
HALF_BILLION = (int(0.92 * GIB), 24 * (8 * 896 + 4 * 4864) * 3)
THREE_BILLION = (int(5.75 * GIB), 36 * (8 * 2048 + 4 * 11008) * 3)


@pytest.mark.parametrize(
    ("card", "precision", "small", "large"),
    [(T4, "fp16", 3840, 512), (L4, "bf16", 5888, 1280), (A100, "bf16", 10752, 2560)],
)
def test_precision_and_batch_follow_the_card(card, precision, small, large):
    assert card.precision == precision
    for (weights, token), tokens in ((HALF_BILLION, small), (THREE_BILLION, large)):
        assert card.batch_tokens(weights, token) == tokens
        assert weights + tokens * token < 0.75 * card.memory_gb * GIB


def test_4_bits_are_used_only_where_memory_needs_them():
    needs = [card.needs_4bit(7_600_000_000, card.precision) for card in (T4, L4, A100)]
    assert needs == [True, True, False]
    assert not T4.needs_4bit(3_100_000_000, "fp16") and T4.needs_4bit(3_100_000_000, "fp32")
    assert CPU.needs_4bit(3_100_000_000, "fp32") and not CPU.needs_4bit(3_100_000_000, "bf16")


def test_the_deep_check_never_asks_a_t4_for_bf16():
    assert variants(T4) == [("fp16", False), ("fp16", True)]
    assert variants(A100) == [("bf16", False), ("fp16", False), ("bf16", True)]


@pytest.fixture
def cpu_with(monkeypatch):
    def pretend(instructions, capability):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)

    return pretend


@pytest.mark.parametrize(
    ("instructions", "capability", "precision"),
    [(True, "AVX512", "bf16"), (False, "AVX512", "fp32"), (True, "AVX2", "fp32")],
)
def test_a_cpu_uses_bf16_only_if_torch_can(cpu_with, instructions, capability, precision):
    cpu_with(instructions, capability)
    assert hardware.detect(cpu=True).precision == precision


def test_a_cpu_with_bf16_is_checked_and_timed_in_fp32_too():
    machine = Hardware("CPU", 12.7, cpu_has_bf16=True)
    assert variants(machine) == [("bf16", False), ("fp32", False), ("bf16", True)]
    timed = {name: how["precision"] for name, how in compare.contenders(machine).items()}
    assert (timed["kit"], timed["trl"], timed["trl, fp32"]) == ("bf16", "bf16", "fp32")
    assert "trl, fp32" not in compare.contenders(CPU)


def test_a_cpu_with_bf16_trains_in_it_and_a_run_in_fp32_stays_so(
    trained_run, tiny_model, cpu_with, tmp_path
):
    cpu_with(True, "AVX512")
    run = kit.Run(tmp_path / "run", **QUICK)
    policy = api.train(kit.load_task("layout"), run, model=str(tiny_model), backend="transformers")
    environment = run.record.environment
    assert (environment.precision, list(environment.fallbacks)) == ("bf16", [])
    assert policy.model.get_input_embeddings().weight.dtype == torch.bfloat16
    losses = [row["loss"] for row in run.metrics() if row["stage"] == "sft"]
    exact = [row["loss"] for row in kit.Run(trained_run).metrics() if row["stage"] == "sft"]
    assert losses[-1] < losses[0] and losses == pytest.approx(exact, rel=0.05)
    assert kit.load_model(trained_run).loaded.precision == "fp32"
    assert not kit.GRPOConfig(output_dir=str(tmp_path)).bf16


def test_the_offline_benchmark_puts_the_cards_row_first_and_keeps_its_deadline():
    works = compare.heats(T4, None, offline=True)
    assert [model for model, _ in works] == ["random-0.5b", *["random-135m"] * 4]
    rows = compare.race(T4, works, 1, deadline=time.monotonic() + 0.2)
    assert compare.table(rows).count("no time left") == 25 and not compare.failed(rows)


@pytest.mark.parametrize(("machine", "advised"), [(CPU, True), (T4, False)])
def test_colab_without_a_gpu_is_told_how_to_get_one(monkeypatch, capsys, machine, advised):
    monkeypatch.setattr(hardware, "detect", lambda: machine)
    monkeypatch.setitem(sys.modules, "google.colab", types.ModuleType("google.colab"))
    assert kit.check_gpu() == machine
    report = capsys.readouterr().out
    assert all(part in report for part in (machine.name, "GB", machine.precision, "unsloth"))
    assert ("Change runtime type" in report) == advised
