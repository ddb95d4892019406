"""What the `trl` setting passes on changes the update as in stock TRL. The rest is refused."""

import dataclasses

import pytest
import torch

import kit
from kit import passthrough
from kit.bench.workload import noise
from kit.config import Config
from kit.model import adapter
from tests.policies import load
from tests.train import fixed

KL = {"steps": 3, "beta": 0.5, "learning_rate": 1e-2}
CASES = [
    {"optim": "sgd"},
    {"weight_decay": 5.0},
    {"adam_beta1": 0.0},
    {"adam_beta2": 0.5},
    {"adam_epsilon": 0.01},
    {"max_grad_norm": 1e-7},
    {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
    {"use_bias_correction_kl": False},
]


def weights(policy):
    named = adapter.parameters(policy.model).items()
    return torch.cat([p.detach().flatten() for name, p in named if ".ref." not in name])


@pytest.fixture(scope="module")
def trained(tiny_model):
    def train(policy, trainer):
        trainer.train()
        return weights(policy)

    def trained(steps, **settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fixed, "take_steps", train)
            return steps(load(tiny_model), fixed.config(**KL | settings))

    return trained


@pytest.fixture(scope="module")
def usual(trained):
    return trained(fixed.kit_steps)


@pytest.mark.parametrize("trl", CASES, ids=str)
def test_an_argument_changes_the_weights_as_in_stock_trl(trained, usual, trl):
    ours, theirs = (trained(steps, trl=trl) for steps in (fixed.kit_steps, fixed.stock_steps))
    assert (ours - theirs).norm() < 0.05 * (theirs - usual).norm()


def test_every_argument_that_affects_training_has_a_case():
    assert {name for case in CASES for name in case} == set(passthrough.PASSED) - {"run_name"}


def test_each_schedule_and_its_options_shape_the_learning_rate():
    from transformers import get_scheduler

    def rates(name, **options):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        shape = get_scheduler(name, optimizer, 2, 10, options).lr_lambdas[0]
        return [shape(step) for step in range(10)]

    for name, options in passthrough.SCHEDULES.items():
        for option in options:
            floor = {"min_lr": 0.1} if option == "num_cycles" and "min_lr" in name else {}
            assert rates(name, **floor, **{option: 0.3}) != rates(name, **floor, **{option: 3})


@pytest.mark.parametrize("optim", ["sgd", "adagrad", "rmsprop"])
def test_another_optimizer_resumes_exactly(tiny_model, tmp_path, optim):
    def after(folder, *stages):
        for steps in stages:
            settings = {"steps": steps, "groups": 1, "group_size": 4, "max_new_tokens": 2}
            settings["exploration"] = "off"  # the rule is paced by the number of steps
            run = kit.Run(tmp_path / folder, schedule="smoke", trl={"optim": optim}, **settings)
            kit.grpo(policy := load(tiny_model), kit.load_task("lookup"), run, rewards=[noise])
        return weights(policy)

    assert torch.equal(after("whole", 3), after("resumed", 2, 3))


def test_every_other_field_of_trls_config_is_refused_with_a_reason():
    from kit.train.trl import GRPOConfig

    fields = {field.name for field in dataclasses.fields(GRPOConfig) if field.init}
    assert fields > set(passthrough.PASSED)
    for name in fields - set(passthrough.PASSED):
        with pytest.raises(kit.KitError, match=f"`{name}` (can't take effect|has a setting)"):
            Config(trl={name: 1})


@pytest.mark.parametrize(
    ("trl", "said"),
    [
        ({"num_generations": 4}, "Give `group_size`"),
        ({"loss_type": "cispo"}, "Give `loss_type`"),
        ({"lr_scheduler_type": "linear"}, "`lr_schedule`"),
        ({"epsilon_high": 0.28, "use_vllm": True}, r"(?s)`epsilon_high`.*ratio.*`use_vllm`"),
        ({"weight_decy": 0.1}, "Did you mean `weight_decay`"),
        ({"tools": []}, r"load_task\("),
        ({"adam_beta1": 1}, "below 1"),
        ({"max_grad_norm": "1"}, "must be a number"),
        ({"optim": "adamw_8bit"}, "one of adamw_torch_fused"),
        ({"optim": "sgd", "weight_decay": 0.1}, "`weight_decay` can't take effect without AdamW"),
        ({"use_bias_correction_kl": False}, "`beta`"),
        ({"run_name": "mine"}, "`report_to`"),
        ({"lr_scheduler_kwargs": {"power": 2}}, "takes power"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "either min_lr or min_lr_rate"),
    ],
    ids=str,
)
def test_a_refusal_comes_before_the_run_exists(tmp_path, trl, said):
    with pytest.raises(kit.KitError, match=said):
        kit.Run(tmp_path / "run", trl=trl)
    assert not (tmp_path / "run").exists()


def test_an_argument_given_as_a_setting_is_pointed_to_trl():
    with pytest.raises(kit.KitError, match=r"trl=\{'weight_decay': 0.1\}"):
        Config(weight_decay=0.1)
