"""Each fault is planted, and loading must notice it and fall back."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import kit
from kit.bench.workload import noise
from kit.model import decoder, engine, kv_cache, linear
from tests import tiny
from tests.policies import load


def scaled(function, factor):
    return lambda *args: function(*args) * factor


def trained(policy, folder):
    run = kit.Run(folder, steps=2, groups=2, group_size=4, max_new_tokens=4, warmup_steps=0)
    kit.grpo(policy, kit.load_task("lookup"), run, rewards=[noise])
    assert all(row["grad_norm"] > 0 for row in run.metrics())
    return run


@pytest.mark.parametrize("fault", ["sampling", "scoring", "gradient", "failed"])
def test_a_fault_in_the_fast_engine_gives_one_line_and_the_general_one(
    tiny_model, tmp_path, monkeypatch, capsys, fault
):
    backward = linear._MergedProduct.backward
    target, name, planted = {
        "sampling": (kv_cache.KVCache, "__call__", scaled(kv_cache.KVCache.__call__, 1.5)),
        "scoring": (engine.Engine, "scores", scaled(engine.Engine.scores, 1.1)),
        "gradient": (linear._MergedProduct, "backward", lambda ctx, g: backward(ctx, g * 1.1)),
        "failed": (decoder.Decoder, "forward", None),
    }[fault]
    monkeypatch.setattr(target, name, planted)
    policy = load(tiny_model)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Using the general engine") and fault in line
    assert "general engine" in repr(policy)
    assert list(trained(policy, tmp_path).record.environment.fallbacks) == [line]


def test_products_that_torch_may_round_keep_the_fast_engine(tiny_model, monkeypatch):
    monkeypatch.setattr(engine.Engine, "scores", scaled(engine.Engine.scores, 1.003))
    assert "general engine" in repr(load(tiny_model))
    torch.set_float32_matmul_precision("high")
    try:
        assert "fast engine" in repr(load(tiny_model))
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("model_type", ["llama", "olmo"])
def test_a_model_that_overflows_fp16_trains_in_fp32(tiny_model, tmp_path, capsys, model_type):
    folder = tiny.build(tmp_path / "model", model_type, tiny_model)
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight *= 3e4
    model.save_pretrained(folder)
    policy = load(folder, precision="fp16")
    lines = capsys.readouterr().out.splitlines()
    assert "overflows in fp16" in lines[0] and len(lines) == 1 + (model_type == "olmo")
    environment = trained(policy, tmp_path / "run").record.environment
    assert (environment.precision, list(environment.fallbacks)) == ("fp32", lines)
