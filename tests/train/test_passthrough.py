"""What the `trl` setting passes on changes the update as in stock TRL. The rest is refused."""

from functools import partial

import pytest
import torch

import kit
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
    {"num_iterations": 2},
    {"num_iterations": 2, "epsilon": 0.01, "epsilon_high": 0.02},
    {"num_iterations": 2, "importance_sampling_level": "sequence"},
    {"top_entropy_quantile": 0.3},
    {"entropy_coef": 0.5},
]


def weights(policy):
    named = adapter.parameters(policy.model).items()
    return torch.cat([p.detach().flatten() for _, p in named])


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
    whole = partial(fixed.stock_steps, rows_at_once=12)  # entropy is averaged by micro-batch
    ours, theirs = (trained(steps, trl=trl) for steps in (fixed.kit_steps, whole))
    assert (ours - theirs).norm() < 0.05 * (theirs - usual).norm()


RESUMED = [
    *({"optim": name} for name in ("sgd", "adagrad", "rmsprop", "adafactor")),
    {"num_iterations": 2, "steps_per_generation": 2, "epsilon_high": 0.28, "min_p": 0.01},
    {"use_adaptive_entropy": True, "entropy_target": 99.0, "entropy_coef_delta": 0.1},
]


@pytest.mark.parametrize("trl", RESUMED, ids=str)
def test_a_run_with_trls_arguments_resumes_exactly(tiny_model, tmp_path, trl):
    def after(folder, *stages):
        for steps in stages:
            settings = {"steps": steps, "groups": 1, "group_size": 4, "max_new_tokens": 2}
            settings["exploration"] = "off"  # the rule is paced by the number of steps
            run = kit.Run(tmp_path / folder, schedule="smoke", beta=0.1, trl=trl, **settings)
            kit.grpo(policy := load(tiny_model), kit.load_task("lookup"), run, rewards=[noise])
        assert [row["step"] for row in run.metrics()] == [1, 2, 3]
        assert list(policy.model.peft_config) == ["default"]
        return weights(policy)

    assert torch.equal(after("whole", 3), after("resumed", 2, 3))


@pytest.mark.parametrize(
    ("trl", "said"),
    [
        ({"num_generations": 4}, "Give `group_size`"),
        ({"loss_type": "cispo"}, "Give `loss_type`"),
        ({"lr_scheduler_type": "linear"}, "`lr_schedule`"),
        ({"use_vllm": True}, "`use_vllm`, which can't take effect"),
        ({"weight_decy": 0.1}, "Did you mean `weight_decay`"),
        ({"adam_beta1": 1}, "Invalid beta"),
        ({"optim": "adamw_9bit"}, "not a valid"),
        ({"steps_per_generation": 7}, "must divide"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, "TRL can't use"),
    ],
    ids=str,
)
def test_a_refusal_comes_before_the_run_starts(policy, tmp_path, trl, said):
    with pytest.raises(kit.KitError, match=said):
        kit.warm_start(policy, kit.load_task("lookup"), kit.Run(tmp_path, trl=trl))
    assert not (tmp_path / "run.json").exists()


def test_an_argument_given_as_a_setting_is_pointed_to_trl():
    with pytest.raises(kit.KitError, match=r"trl=\{'weight_decay'"):
        Config(weight_decay=0.1)
