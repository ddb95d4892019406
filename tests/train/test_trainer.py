"""`kit.GRPOTrainer` in a TRL script gives stock TRL's update, and says what it leaves to TRL."""

import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback

import kit
from kit.config import SETTINGS
from tests import tiny
from tests.train.script import PROMPTS, arguments, both, even, lora_model, weights

TWICE = {"num_iterations": 2, "epsilon": 0.01, "epsilon_high": 0.02}
ACCUMULATED = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
SERVED = [
    {},
    *(
        {"loss_type": loss, **TWICE, **ACCUMULATED}
        for loss in get_args(SETTINGS["loss_type"].annotation)
    ),
    {"importance_sampling_level": "sequence", "loss_type": "grpo", **TWICE},
    {"beta": 0.5},
    {"beta": 0.5, **TWICE, **ACCUMULATED},
    {"per_device_train_batch_size": 4, "steps_per_generation": 4, "max_steps": 8},
    {"steps_per_generation": 2, **ACCUMULATED},
    {"mask_truncated_completions": True, "top_k": 0, "max_completion_length": 200, "max_steps": 2},
    {"entropy_coef": 0.3, "top_entropy_quantile": 0.5, "top_k": 0},
    {"pad_to_multiple_of": 8, "scale_rewards": "none", "min_p": 0.1},
]


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


@pytest.mark.parametrize("settings", SERVED, ids=str)
def test_the_update_and_the_log_are_stock_trls(tiny_model, settings, capsys):
    ours, stock, gap = both(lambda: lora_model(tiny_model), settings)
    assert ours.sampler and ours.scorer and "grpo-kit:" not in capsys.readouterr().out
    assert gap < 1e-3
    assert ours.state.log_history[0].keys() == stock.state.log_history[0].keys()
    for name in ("loss", "entropy", "kl", "reward", "clip_ratio/region_mean"):
        assert logged(ours, name) == pytest.approx(logged(stock, name), abs=1e-4)


def test_a_models_name_and_a_peft_config_with_a_kl_term_and_evaluation(tiny_model):
    lora = LoraConfig(r=2, target_modules=["q_proj", "down_proj"])
    settings = {"beta": 0.5, "eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    parts = {"peft_config": lora, "eval_dataset": PROMPTS.select(range(4))}
    ours, stock, gap = both(lambda: str(tiny_model), settings, **parts)
    assert isinstance(ours, trl.GRPOTrainer) and ours.scorer and gap < 1e-3
    assert len(logged(ours, "eval_kl")) == 3
    assert logged(ours, "eval_kl") == pytest.approx(logged(stock, "eval_kl"), abs=1e-5)


def test_fresh_samples_go_through_the_model_once_however_they_are_accumulated(tiny_model):
    trainer = kit.GRPOTrainer(lora_model(tiny_model), even, arguments(**ACCUMULATED), PROMPTS)
    passes, engine = [], trainer.scorer.engine
    real = engine.scores
    engine.scores = lambda *args, **kwargs: passes.append(1) or real(*args, **kwargs)
    trainer.train()
    assert len(passes) == 4


@pytest.mark.parametrize(
    ("lora", "settings", "said"),
    [
        (None, {}, "samples and scores, because the engine trains only a LoRA"),
        (None, {"beta": 0.1, "entropy_coef": 0.1}, "samples and scores"),
        ({"modules_to_save": ["norm"]}, {}, "samples and scores, because .* nothing else"),
        ({"lora_dropout": 0.1}, {}, "scores, because the engine has no dropout"),
        ({}, {"repetition_penalty": 1.2}, "samples, because `repetition_penalty` is set"),
        ({}, {"generation_kwargs": {"min_new_tokens": 5}}, "samples, because `generation_kwargs`"),
        ({}, {"neftune_noise_alpha": 5}, "samples and scores, because `neftune_noise_alpha`"),
    ],
    ids=str,
)
def test_what_the_engine_cant_serve_goes_to_trl_with_one_line(
    tiny_model, capsys, lora, settings, said
):
    def model():
        return str(tiny_model) if lora is None else lora_model(tiny_model, **lora)

    *_, gap = both(model, settings | {"max_steps": 2})
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "grpo-kit:" in line]
    assert gap < 1e-3 and re.search(f"TRL's own code {said}", line)


def test_dora_has_trls_update_on_the_general_engine(tiny_model, capsys):
    *_, gap = both(lambda: lora_model(tiny_model, use_dora=True), {"max_steps": 2})
    assert gap < 1e-3 and "Using the general engine" in capsys.readouterr().out


def test_an_architecture_that_the_engine_doesnt_know_trains_with_no_arguments(
    tiny_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    model = lora_model(tiny.build(tmp_path / "neox", "gpt_neox", tiny_model))
    trainer = kit.GRPOTrainer(model=model, reward_funcs=even, train_dataset=PROMPTS.select([1]))
    trainer.max_completion_length = trainer.generation_config.max_new_tokens = 4
    start = weights(trainer)
    trainer.train()
    assert not weights(trainer).equal(start) and "`gpt_neox`" in capsys.readouterr().out


def test_a_model_in_4_bits_keeps_its_adapter_in_fp32(tiny_model):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=nf4)
    lora = LoraConfig(target_modules="all-linear")
    trainer = kit.GRPOTrainer(model, even, arguments(), PROMPTS, peft_config=lora)
    start = weights(trainer)
    trainer.train()
    assert trainer.scorer and start.dtype == torch.float32 and not weights(trainer).equal(start)


def test_a_checkpoint_resumes_exactly_and_callbacks_are_called(tiny_model, tmp_path):
    steps = []

    class Counter(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            steps.append(state.global_step)

    def trained(resume=None):
        args = arguments(tmp_path, save_strategy="steps", save_steps=2, optim="adamw_torch")
        model = lora_model(tiny_model)
        trainer = kit.GRPOTrainer(model, even, args, PROMPTS, callbacks=[Counter()])
        trainer.train(resume_from_checkpoint=resume)
        return weights(trainer)

    assert trained().equal(trained(str(tmp_path / "checkpoint-2")))
    assert steps == [1, 2, 3, 4, 3, 4]


def add(a: int) -> int:
    """Add one.

    Args:
        a: A number.
    """
    return a + 1


def test_trls_tools_are_run_and_their_results_carry_no_loss(tiny_model, tmp_path):
    words = AutoTokenizer.from_pretrained(tiny_model)
    templates = Path(find_spec("trl").origin).with_name("chat_templates")
    words.chat_template = (templates / "qwen2_5.jinja").read_text()
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    words.add_tokens([call, "<|im_start|>", "<|im_end|>"])
    words.eos_token = "<|im_end|>"
    words.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tiny.build(tmp_path, like=tmp_path))
    head, likely = model.lm_head.weight.data, words.convert_tokens_to_ids([call, "<|im_end|>"])
    head *= 0.1  # so that a call and the end of a turn are each the likeliest about half the time
    head[likely] = torch.randn(2, 32, generator=torch.Generator().manual_seed(1))
    model.save_pretrained(tmp_path)

    chats = Dataset.from_dict(
        {"prompt": [[{"role": "user", "content": f"{n}?"}] for n in range(8)]}
    )
    settings = {"max_completion_length": 150, "max_tool_calling_iterations": 2, "beta": 0.5}
    settings |= {"max_steps": 2, "temperature": 2.0}
    ours, _, gap = both(lambda: lora_model(tmp_path), settings, train_dataset=chats, tools=[add])
    assert ours.sampler and ours.scorer and gap < 1e-3
    assert max(logged(ours, "tools/call_frequency")) > 0


def test_two_processes_give_stock_trls_update(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    command = [sys.executable, "-m", *launch.split(), "-m", "tests.train.script", tiny_model]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
