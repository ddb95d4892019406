import shutil
import subprocess
import sys

import pytest

import kit
from kit.model import adapter
from kit.model.backend import choose
from kit.model.cache import cache_first
from kit.types import KitError, Query, Sampling
from tests import tiny
from tests.policies import load


def test_importing_the_kit_loads_no_ml_library():
    code = (
        "import sys, kit; kit.load_task('layout'); kit.load_model, kit.grpo, kit.Run\n"
        "print({'torch', 'transformers', 'trl', 'peft', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_run_loads_as_its_trained_policy(trained_run):
    loaded = adapter.snapshot(kit.load_model(kit.Run(trained_run)).model)
    saved = adapter.read(trained_run / "adapter")
    assert all(weight.any() and weight.equal(saved[name]) for name, weight in loaded.items())


def test_a_wrong_model_name_gets_the_fix(tmp_path):
    with pytest.raises(KitError, match=r"Can't load the model.*check the spelling"):
        kit.load_model(tmp_path / "nothing", backend="transformers")


def test_a_missing_chat_template_gets_the_fix(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(KitError, match=r"no chat template.*-Instruct"):
        kit.load_model(folder, backend="transformers")


def test_a_wrong_import_order_gets_the_fix(policy):
    with pytest.raises(KitError, match=r"Unsloth must be imported before transformers.*Restart"):
        choose("unsloth")


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gpt_neox", {}, "architecture `gpt_neox`"),
    ],
)
def test_a_model_that_cant_be_served_falls_back_with_one_line_and_trains(
    tiny_model, tmp_path, capsys, model_type, settings, reason
):
    from kit.bench.workload import noise
    from kit.model import adapter

    policy = load(tiny.build(tmp_path / "model", model_type, tiny_model, **settings))
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Using the general engine") and reason in line
    run = kit.Run(tmp_path / "run", steps=3, groups=2, group_size=4, max_new_tokens=4)
    kit.grpo(policy, kit.load_task("layout"), run, rewards=[noise])
    assert all(weight.any() for weight in adapter.read(run.path / "adapter").values())


def test_auto_is_the_default_back_end(monkeypatch):
    monkeypatch.setattr("kit.model.backend.default_backend", lambda: "transformers")
    assert choose("auto") == choose("") == choose(None) == "transformers"


def test_a_template_without_a_system_role_gets_it_in_the_first_turn(policy):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    policy.tokenizer.chat_template = refusal + tiny.TEMPLATE
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    reply = policy.sample([Query(messages)], 1, Sampling(1))[0][0]
    assert "user\nBe brief.\n\nHi" in policy.tokenizer.decode(list(reply.prompt_ids))


def test_a_cached_model_is_read_from_its_folder_unless_a_part_is_missing(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (folder := tmp_path / "models--some--model/snapshots/abc").mkdir(parents=True)
    (refs := folder.parents[1] / "refs").mkdir()
    (refs / "main").write_text("abc")
    assert cache_first("some/model", str) == "some/model"
    (folder / "config.json").write_text("{}")
    assert cache_first("some/model", str) == str(folder)

    def lacks_weights(place):
        return place if place == "some/model" else (folder / "model.safetensors").read_bytes()

    assert cache_first("some/model", lacks_weights) == "some/model"


def test_a_run_keeps_the_layers_that_it_began_with(tiny_model, tmp_path):
    run = kit.Run(tmp_path, schedule="smoke", warm_start_steps=1)
    kit.warm_start(load(tiny_model, lora_layers=["o_proj"]), kit.load_task("lookup"), run)
    assert len(adapter.parameters(kit.load_model(run).model)) == 4


def test_a_checkpoint_in_4_bits_computes_in_the_precision_of_the_machine(tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
    folder = tiny.build(tmp_path / "whole", like=tiny_model, hidden_size=64)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16", quantization_config=bits)
    shutil.copytree(folder, tmp_path / "4", ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(tmp_path / "4")
    policy = load(tmp_path / "4", precision="fp16")
    dtypes = {str(m.compute_dtype) for m in policy.model.modules() if hasattr(m, "compute_dtype")}
    assert dtypes == {"torch.float16"} and "4-bit, fast engine" in repr(policy)


def test_apple_silicon_gets_the_back_end_that_has_torch_models(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert choose(None) == "transformers"
    with pytest.raises(KitError, match="Apple Silicon"):
        choose("unsloth")


def test_with_two_cards_in_view_one_process_trains_on_one(policy, tmp_path, monkeypatch):
    from transformers import TrainingArguments

    from kit.bench.workload import noise

    def with_two_cards(self):
        real(self)
        self._n_gpu = 2

    real = TrainingArguments.__post_init__
    monkeypatch.setattr(TrainingArguments, "__post_init__", with_two_cards)
    sizes = {"warm_start_steps": 2, "steps": 2, "groups": 2, "group_size": 4, "max_new_tokens": 3}
    task, run = kit.load_task("lookup"), kit.Run(tmp_path, schedule="smoke", **sizes)
    kit.warm_start(policy, task, run)
    kit.grpo(policy, task, run, rewards=[noise])
    assert [row["step"] for row in run.metrics()] == [1, 2, 1, 2]
