import shutil

import pytest
import torch
from huggingface_hub import HfApi
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import kit
from kit.bench.workload import noise
from kit.model import adapter
from kit.restore import at_stage
from kit.types import KitError
from tests import tiny

SHORT = {"schedule": "smoke", "warm_start_steps": 0, "steps": 2, "groups": 2, "group_size": 4}
SHORT |= {"max_new_tokens": 3, "warmup_steps": 0, "eval_episodes": 2, "validate_every": 0}
MIXED = {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {"q_proj": 5}, "use_rslora": True}
KINDS = {
    "mixed": ({"target_modules": ["q_proj", "v_proj", "up_proj"], **MIXED}, "fast engine"),
    "one layer": ({"target_modules": ["down_proj"], "layers_to_transform": [1]}, "fast engine"),
    "whole modules": ({"modules_to_save": ["lm_head"], "lora_dropout": 0.5}, "fast engine"),
    "dora": ({"use_dora": True}, "DoRA"),
    "embedding": ({"target_modules": ["embed_tokens", "o_proj"]}, "embed_tokens"),
}


def logits(model):
    return model.eval()(torch.arange(100, 108)[None]).logits.detach()


def save_adapter(base, folder, **options):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(r=3, **options))
    generator = torch.Generator().manual_seed(1)
    for weight in (p for p in model.parameters() if p.requires_grad):
        weight.data = weight.data + 0.05 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return model


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_is_the_base_stage_and_trains_on_without_its_folder(tiny_model, tmp_path, kind):
    options, path = KINDS[kind]
    start = logits(save_adapter(tiny_model, tmp_path / "mine", **options))
    policy = kit.load_model(tmp_path / "mine", backend="transformers")
    assert path in " ".join([policy.engine.name, *policy.loaded.fallbacks])
    torch.testing.assert_close(logits(policy.model), start)

    run = kit.Run(tmp_path / "run", **SHORT)
    kit.grpo(policy, kit.load_task("lookup"), run, rewards=[noise])
    trained = logits(policy.model)
    assert 0 < (trained - start).norm() < 0.1 * start.norm()
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    exported = PeftModel.from_pretrained(base, run.path / "adapter")
    torch.testing.assert_close(logits(exported), trained)

    shutil.rmtree(tmp_path / "mine")
    again = kit.load_model(run)
    assert again.loaded == policy.loaded
    torch.testing.assert_close(logits(again.model), trained)
    with at_stage(again, run, "base"):
        torch.testing.assert_close(logits(again.model), start)
    kit.grpo(again, kit.load_task("lookup"), kit.Run(run.path, steps=3), rewards=[noise])
    assert 0 < (logits(again.model) - trained).norm() < 0.1 * start.norm()


def test_an_adapter_comes_from_the_hub(tiny_model, tmp_path, hub):
    start, api = logits(save_adapter(tiny_model, tmp_path / "mine")), HfApi()
    name = api.create_repo("mine").repo_id
    api.upload_folder(repo_id=name, folder_path=tmp_path / "mine", allow_patterns="adapter_*")
    policy = kit.load_model(name, backend="transformers")
    torch.testing.assert_close(logits(policy.model), start)
    assert policy.loaded.adapter == name


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_an_adapter_that_cant_be_used_gets_the_fix(tiny_model, tmp_path):
    def load(name, **options):
        return kit.load_model(name, backend="transformers", **options)

    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), IA3Config()).save_pretrained(
        tmp_path / "ia3"
    )
    with pytest.raises(KitError, match=r"isn't a LoRA adapter.*Merge"):
        load(tmp_path / "ia3")
    save_adapter(shutil.copytree(tiny_model, tmp_path / "base"), tmp_path / "mine")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(KitError, match=r"can't be found.*adapter="):
        load(tmp_path / "mine")
    assert all(
        w.any()
        for w in adapter.snapshot(load(tiny_model, adapter=tmp_path / "mine").model).values()
    )
    shallow = tiny.build(tmp_path / "shallow", like=tiny_model, num_hidden_layers=1)
    with pytest.raises(KitError, match="layers are those of another model"):
        load(shallow, adapter=tmp_path / "mine")


def test_a_base_models_template_and_thinking_are_kept_by_the_run_and_its_export(
    tiny_model, tmp_path
):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    template = tiny.TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"
    (file := tmp_path / "mine.jinja").write_text(template)
    policy = kit.load_model(base, backend="transformers", chat_template=file, thinking=True)
    run, task = kit.Run(tmp_path / "run", **SHORT), kit.load_task("lookup")
    kit.grpo(policy, task, run, rewards=[noise], teachers=[base])
    file.unlink()

    assert run.record.model.options()["chat_template"] == template
    assert kit.load_model(run)("Hi").startswith("<think>")
    exported = type(policy.tokenizer).from_pretrained(run.path / "adapter")
    assert exported.apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False
    ).endswith("<think>")
    borrowed = kit.load_model(base, backend="transformers", chat_template=tiny_model)
    with pytest.raises(KitError, match=r"(?s)thinking was True.*another chat_template"):
        kit.evaluate(borrowed, task, run)
    with pytest.raises(KitError, match="neither a Jinja template"):
        kit.load_model(base, backend="transformers", chat_template=tmp_path / "nothing")
