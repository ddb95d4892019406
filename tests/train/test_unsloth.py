"""The default back end: Unsloth loads the model, and the kit's engine and TRL train it."""

import json
import os
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import kit
from tests import tiny
from tests.policies import load, on_the_general_engine
from tests.train import fixed


def saved(folder, like, model_type="llama", **loading):
    """Save a tiny model in bf16, as real ones are. Triton's kernels need heads of 16 or more."""
    built = tiny.build(folder / "fp32", model_type, like, hidden_size=64, head_dim=16)
    model = AutoModelForCausalLM.from_pretrained(built, dtype=torch.bfloat16, **loading)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(like).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    llama, own = saved(tmp_path_factory.mktemp("llama"), tiny_model), tmp_path_factory.mktemp("own")
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], use_rslora=True)
    get_peft_model(AutoModelForCausalLM.from_pretrained(llama), lora).save_pretrained(own)
    return {
        "own adapter": str(own),
        "4-bit": saved(tmp_path_factory.mktemp("nf4"), tiny_model, quantization_config=nf4),
        "qwen2": saved(tmp_path_factory.mktemp("qwen2"), tiny_model, "qwen2"),
        "llama": llama,
    }


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def seen(request, models, tmp_path_factory):
    folder, gpu = tmp_path_factory.mktemp(request.param), request.param == "gpu"
    cases = {} if gpu else {"bf16": [models["qwen2"], {"precision": "bf16"}]}
    cases |= {name: [model, {"precision": "fp16"} if gpu else {}] for name, model in models.items()}
    command = [sys.executable, "-m", "tests.train.with_unsloth", request.param, json.dumps(cases)]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "UNSLOTH_COMPILE_LOCATION": str(folder / "cache"),
        "UNSLOTH_CPU_FROZEN_BF16": "training",  # Unsloth's own choice on most CPUs
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    extra = {"gpu": gpu, "run": kit.Run(folder / "run"), "printed": done.stdout + done.stderr}
    return torch.load(folder / "seen.pt") | extra


def test_unsloth_has_patched_what_it_does_for_users_and_the_trainers_are_still_trls(seen):
    assert seen["device"] == ("cuda" if seen["gpu"] else "cpu")
    assert seen["llama"]["forward"].startswith("unsloth") == seen["gpu"]
    assert seen["llama"]["stored"] == (torch.float16 if seen["gpu"] else torch.bfloat16)
    assert "unsloth" in str(seen["trl's"]).lower()
    assert {"trl.trainer.grpo_trainer", "trl.trainer.sft_trainer"} <= set(seen["kit's"])
    assert "unsloth" not in str(seen["kit's"]).lower()


@pytest.mark.parametrize("name", ["llama", "qwen2", "4-bit", "own adapter"])
def test_the_fast_engine_gives_the_update_of_the_plain_one_without_unsloth(seen, models, name):
    assert f"unsloth, {'fp16' if seen['gpu'] else 'fp32'}" in seen[name]["policy"]
    assert "fast engine" in seen[name]["policy"]
    assert ("4-bit" in seen[name]["policy"]) == (name == "4-bit")
    plain = on_the_general_engine(load(models[name]))
    (wanted,), _ = fixed.kit_steps(plain, fixed.config(steps=1))
    tolerance = 0.03 if seen["gpu"] or name == "4-bit" else 1e-4
    assert (seen[name]["gradient"] - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize("seen", ["cpu"], indirect=True)
def test_a_model_with_biases_keeps_the_fast_engine_in_bf16(seen):
    assert "unsloth, bf16, fast engine" in seen["bf16"]["policy"]
    exact = seen["qwen2"]["gradient"]
    assert 0 < (seen["bf16"]["gradient"] - exact).norm() < 0.1 * exact.norm()


def test_a_whole_run_with_a_teacher_loses_no_step_and_prints_no_banner(seen):
    rows = seen["run"].metrics()
    assert [row["stage"] for row in rows] == ["sft"] * 2 + ["grpo"] * 3
    assert all(row["grad_norm"] > 0 for row in rows)
    assert all(row["entropy"] > 0 and "teacher/term" in row for row in rows[2:])
    rounding = 1e-5 if seen["gpu"] else 1e-6  # in fp16, sampling and scoring round differently
    assert abs(rows[2]["kl"]) < rounding < rows[-1]["kl"]
    assert "====" not in seen["printed"] and not seen["run"].record.environment.fallbacks


def test_a_script_with_unsloths_model_and_config_runs_on_the_engine(seen):
    assert seen["script"]["served"] and [norm > 0 for norm in seen["script"]["norms"]] == [True] * 2
    assert ("TRL has no `unsloth_num_chunks`" in seen["printed"]) == seen["gpu"]
