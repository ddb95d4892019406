import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import kit
from kit import KitError, Teacher
from kit.bench.workload import noise
from kit.model import adapter
from kit.train import teacher_models
from kit.train.teachers import Teachers
from tests import tiny
from tests.policies import load, plainest_engine
from tests.train.fixed import ROWS, assert_close, config, kit_steps

SMALL = {"steps": 3, "groups": 2, "group_size": 4, "max_new_tokens": 3, "warmup_steps": 0}


@pytest.fixture(scope="module")
def other_model(tiny_model, tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("other"), "mistral", like=tiny_model, hidden_size=48)


def saved_adapter(base, folder, **settings):
    """Save an adapter as PEFT alone would, in a shape that the kit's don't have."""
    torch.manual_seed(1)
    lora = {"r": 2, "lora_alpha": 7, "target_modules": ["q_proj", "down_proj"]} | settings
    model = AutoModelForCausalLM.from_pretrained(base)
    get_peft_model(model, LoraConfig(init_lora_weights=False, **lora)).save_pretrained(folder)
    return folder


def scores_by_peft(base, folder=None):
    model = AutoModelForCausalLM.from_pretrained(base)
    with torch.no_grad():
        model = PeftModel.from_pretrained(model, folder) if folder else model
        return plainest_engine(model).scores([row.pair for row in ROWS], 0.9)[..., 0]


def first_gradient(policy, teachers, rows=ROWS, task=None, **settings):
    return kit_steps(policy, config(steps=1, **settings), rows, teachers, task)[0][0]


def gradient_by_hand(policy, term_of):
    """Differentiate the teacher's part of dapo's loss, row by row on the general engine."""
    student = plainest_engine(policy.model).scores([row.pair for row in ROWS], 0.9)[..., 0]
    mask = torch.nn.utils.rnn.pad_sequence([torch.tensor(row.mask) for row in ROWS], True)
    loss = -(term_of(student.detach()) * student * mask).sum() / mask.sum()
    parts = torch.autograd.grad(loss, list(adapter.parameters(policy.model).values()))
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize("settings", [{}, {"beta": 0.5}, {"gradient_checkpointing": True}], ids=str)
@pytest.mark.parametrize("shared", [True, False], ids=["the student's base", "another base"])
def test_each_mode_adds_its_term_to_every_token_even_in_tied_groups(
    tiny_model, other_model, tmp_path, shared, settings
):
    base = tiny_model if shared else other_model
    folder = saved_adapter(base, tmp_path)
    after, before = scores_by_peft(base, folder), scores_by_peft(base)
    plain = first_gradient(load(tiny_model), [], **settings)
    for teachers, term_of in (
        ([Teacher(folder, weight=0.7)], lambda student: 0.7 * (after - student)),
        ([Teacher(folder, "shift", -0.4)], lambda student: -0.4 * (after - before)),
        (
            [Teacher(folder, weight=2, floor=-0.1)],
            lambda student: 2 * (after - student).clamp(min=-0.1),
        ),
        ([Teacher(base), Teacher(folder, "shift")], lambda student: after - student),
    ):
        policy = load(tiny_model)
        policy.budget.tokens = 30 if shared else policy.budget.tokens
        added = first_gradient(policy, teachers, **settings) - plain
        assert_close([added], [gradient_by_hand(load(tiny_model), term_of)])


def test_each_teacher_serves_its_own_task_from_one_copy_of_their_base(
    tiny_model, other_model, tmp_path, monkeypatch
):
    one = saved_adapter(other_model, tmp_path / "one")
    two = saved_adapter(other_model, tmp_path / "two", r=5, use_rslora=True)
    loaded, real = [], teacher_models.load_model
    monkeypatch.setattr(
        teacher_models, "load_model", lambda n, **k: loaded.append(n) or real(n, **k)
    )
    rows = [replace(row, task="abc"[i // 4]) for i, row in enumerate(ROWS)]
    mixture = kit.load_task({name: kit.load_task("lookup") for name in "abc"})
    teachers = [Teacher(one, task="a"), Teacher(two, task="b"), Teacher(tiny_model, task="a")]
    added = first_gradient(load(tiny_model), teachers, rows, mixture)
    added -= first_gradient(load(tiny_model), [])
    first = scores_by_peft(other_model, one) + scores_by_peft(tiny_model)
    second = scores_by_peft(other_model, two)

    def term_of(student):
        return torch.cat([(first - 2 * student)[:4], (second - student)[4:8], 0 * student[8:]])

    assert_close([added], [gradient_by_hand(load(tiny_model), term_of)])
    assert loaded == [str(other_model)]


def test_a_run_teaches_its_grpo_weights_and_shifts_from_its_warm_start(tiny_model, tmp_path):
    settings = {"warm_start_steps": 2, "learning_rate": 1e-2}
    kit.warm_start(load(tiny_model), kit.load_task("lookup"), kit.Run(tmp_path, **SMALL | settings))
    run = train(tiny_model, tmp_path, **settings)
    teachers = Teachers([Teacher(run, "shift")], load(tiny_model), kit.Task())
    after = scores_by_peft(tiny_model, tmp_path / "adapter")
    wanted = after - scores_by_peft(tiny_model, tmp_path / "checkpoints" / "sft")
    assert wanted.abs().max() > 0.01
    terms = teachers.terms(ROWS, 1, 0.9, {})
    for i, row in enumerate(ROWS):
        own = wanted[i, : len(row.completion)] * torch.tensor(row.mask)
        assert torch.allclose(terms[i], own, atol=1e-4)


def train(model, folder, teachers=(), rewards=(noise,), **settings):
    # The exploration rule is paced by `steps`, which these tests raise to resume a run.
    run = kit.Run(folder, **SMALL | {"exploration": "off"} | settings)
    kit.grpo(load(model), kit.load_task("lookup"), run, rewards=rewards, teachers=teachers)
    return run


def weights(run):
    return (run.path / "adapter" / "adapter_model.safetensors").read_bytes()


def test_weight_0_is_plain_grpo_to_the_byte(tiny_model, other_model, tmp_path):
    plain = weights(train(tiny_model, tmp_path / "plain"))
    assert weights(train(tiny_model, tmp_path / "zero", [Teacher(other_model, weight=0)])) == plain
    assert weights(train(tiny_model, tmp_path / "one", [other_model])) != plain


def test_a_bare_source_has_weight_2_and_floor_0_unless_the_run_began_with_others(
    tiny_model, other_model, tmp_path
):
    def options(run):
        return [(t.weight, t.floor) for t in run.record.teachers]

    assert options(train(tiny_model, tmp_path / "new", [other_model], steps=1)) == [(2, 0)]
    # This is what a bare source meant in the first release.
    train(tiny_model, tmp_path / "old", [Teacher(other_model)], steps=1)
    resumed = train(tiny_model, tmp_path / "old", [other_model], steps=2)
    assert options(resumed) == [(1, None)]
    assert len(resumed.metrics()) == 2


def test_a_weight_fades_and_a_resumed_run_ends_the_same(tiny_model, other_model, tmp_path):
    fading = Teacher(other_model, weight=-2, fade=2)
    assert [fading.weight_at(step) for step in (1, 2, 3, 9)] == [-2, -1, 0, 0]
    whole = train(tiny_model, tmp_path / "whole", [fading])
    assert ["teacher/term" in row for row in whole.metrics()] == [True, True, False]
    train(tiny_model, tmp_path / "parts", [fading], steps=1)
    assert weights(train(tiny_model, tmp_path / "parts", [fading])) == weights(whole)
    with pytest.raises(KitError, match=r"had weight -2 and now has 1\.0"):
        train(tiny_model, tmp_path / "parts", [Teacher(other_model, fade=2)], steps=4)
    with pytest.raises(KitError, match="was removed"):
        train(tiny_model, tmp_path / "parts", steps=4)


def test_with_only_tied_groups_the_student_nears_its_teacher_and_no_guard_stops_it(
    tiny_model, tmp_path
):
    source = saved_adapter(tiny_model, tmp_path / "teacher")
    settings = {"steps": 40, "learning_rate": 1e-3, "group_size": 64, "max_new_tokens": 1}
    run = train(tiny_model, tmp_path / "run", [Teacher(source)], [lambda completion: 0], **settings)
    assert len([row["teacher/term"] for row in run.metrics()]) == 40

    start, task = load(tiny_model), kit.load_task("lookup")
    chats = [task.start(task.problem("validation", 0, i)).prompt() for i in range(8)]
    prompts = [start.tokenizer.apply_chat_template(c, add_generation_prompt=True) for c in chats]

    def first_token(model):
        rows = [model(torch.tensor([prompt["input_ids"]])).logits[0, -1] for prompt in prompts]
        return torch.stack(rows).log_softmax(-1).detach()

    taught, trained = (
        first_token(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), f))
        for f in (source, run.path / "adapter")
    )
    before, after = ((p.exp() * (p - taught)).sum() for p in (first_token(start.model), trained))
    assert after < 0.5 * before
    with pytest.raises(KitError, match="Training stopped"):
        train(tiny_model, tmp_path / "alone", [], [lambda completion: 0], **settings)


def test_a_teacher_that_cant_teach_is_refused_before_anything_is_written(
    tiny_model, trained_run, tmp_path
):
    foreign = shutil.copytree(tiny_model, tmp_path / "foreign")
    saved = json.loads((foreign / "tokenizer.json").read_text())
    words = saved["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    (foreign / "tokenizer.json").write_text(json.dumps(saved))
    untrained = shutil.copytree(trained_run, tmp_path / "untrained")
    for folder in (untrained / "adapter", *untrained.glob("checkpoints/step-*")):
        shutil.rmtree(folder)
    for teachers, message in (
        ([foreign], "different tokenizer"),
        ([tmp_path / "absent"], "must be a run folder, an adapter or a model"),
        ([Teacher(tiny_model, "shift")], "is a whole model"),
        ([Teacher(untrained, "shift")], "hasn't been trained with GRPO"),
        ([Teacher(tiny_model, task="sums")], "this run has only lookup"),
        ([saved_adapter(tiny_model, tmp_path / "dora", use_dora=True)], "isn't a plain LoRA"),
        (str(tiny_model), "as a list"),
        ([load(tiny_model)], "A teacher is a run"),
    ):
        with pytest.raises(KitError, match=message):
            train(tiny_model, tmp_path / "run", teachers)
        assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("wrong", [{"mode": "copy"}, {"weight": float("nan")}, {"fade": -1}])
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(KitError, match=f"teacher's {next(iter(wrong))} is"):
        Teacher("runs/small", **wrong)
