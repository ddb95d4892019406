"""The kit's update against stock TRL's, on the same samples."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from kit.config import SETTINGS
from kit.model import score, scorer
from tests.policies import load, on_the_general_engine
from tests.train.fixed import ROWS, assert_close, config, kit_steps, stock_steps


def compare(folder, settings, tokens=None, plain=False):
    policy = load(folder)
    policy.budget.tokens = tokens or policy.budget.tokens
    ours, logs = kit_steps(on_the_general_engine(policy) if plain else policy, settings)
    at_once = 12 if settings.loss_type == "bnpo" else 4  # it divides by a micro-batch's tokens
    theirs, expected = stock_steps(load(folder), settings, at_once)
    assert_close(ours, theirs)
    assert [row["loss"] for row in logs] == pytest.approx([r["loss"] for r in expected], abs=1e-4)
    return logs


@pytest.mark.parametrize("tokens", [None, 14], ids=["one batch", "accumulated"])
@pytest.mark.parametrize("beta", [0.0, 0.5])
@pytest.mark.parametrize("loss_type", get_args(SETTINGS["loss_type"].annotation))
def test_each_loss_gives_stock_trls_update(tiny_model, loss_type, beta, tokens):
    logs = compare(tiny_model, config(loss_type=loss_type, beta=beta), tokens)
    if beta:
        assert logs[0]["kl"] == pytest.approx(0, abs=1e-7) and logs[1]["kl"] > 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"mask_truncated": True},
        {"mask_truncated": True, "loss_type": "grpo", "beta": 0.5},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "beta": 0.5},
        {"scale_rewards": "none"},
        {"scale_rewards": "batch"},
    ],
    ids=str,
)
def test_other_settings_give_stock_trls_update(tiny_model, settings):
    compare(tiny_model, config(**settings), 6 if "gradient_checkpointing" in settings else None)


def test_each_architecture_gives_stock_trls_update(architecture):
    compare(architecture, config())


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_fallback_gives_stock_trls_update(tiny_model, checkpointing):
    settings = config(beta=0.5, gradient_checkpointing=checkpointing)
    compare(tiny_model, settings, tokens=30, plain=True)


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_an_fp16_gradient_survives_any_size_of_reward_and_an_overflow(
    tiny_model, monkeypatch, size
):
    monkeypatch.setattr(scorer, "_LARGEST_WEIGHTS", (1e9, *scorer._LARGEST_WEIGHTS))
    rows = [replace(row, reward=row.reward and row.reward * size) for row in ROWS]
    settings, half = config(steps=1, scale_rewards="none"), load(tiny_model, precision="fp16")
    finite = []
    first = next(p for p in half.model.parameters() if p.requires_grad)
    first.register_hook(lambda grad: finite.append(bool(grad.isfinite().all())))
    (gradient,), _ = kit_steps(half, settings, rows)
    (wanted,), _ = kit_steps(load(tiny_model), settings, rows)
    assert (finite[0], finite[-1]) == (False, True)
    assert (gradient - wanted).norm() < 0.02 * wanted.norm()


def test_running_out_of_memory_midway_halves_the_batch_and_changes_nothing(
    tiny_model, monkeypatch, capsys
):
    expected, _ = kit_steps(load(tiny_model), config())
    policy, calls, real = load(tiny_model), [], score._over_vocabulary
    policy.budget.tokens = 40

    def cramped(*arguments):
        calls.append(policy.budget.tokens)
        if len(calls) == 1:
            torch.empty(2**60, dtype=torch.uint8)
        return real(*arguments)

    monkeypatch.setattr(score, "_over_vocabulary", cramped)
    assert_close(kit_steps(policy, config())[0], expected)
    assert calls[:3] == [40, 20, 20] and "halved to 20" in capsys.readouterr().out


def test_tied_groups_and_repeats_dont_go_back_through_the_model(policy, monkeypatch):
    weighed, real = [], policy.scorer.gradient
    monkeypatch.setattr(
        policy.scorer, "gradient", lambda w, *rest: weighed.extend(w) or real(w, *rest)
    )
    kit_steps(policy, config(steps=1))
    assert sorted(weighed) == sorted(ROWS[i].pair for i in (0, 2, 3, 8, 10))  # 11 is at its mean


def test_a_step_of_only_tied_groups_has_a_zero_gradient(policy):
    gradients, _ = kit_steps(policy, config(), [replace(row, reward=1.0) for row in ROWS])
    assert len(gradients) == 2 and not any(gradient.any() for gradient in gradients)


def test_no_pass_holds_more_tokens_than_the_budget_at_ten_times_the_groups(policy, monkeypatch):
    rows = [replace(row, prompt=(100 + i, *row.prompt)) for i in range(10) for row in ROWS]
    sizes, real = [], policy.engine.decoder.forward

    def measured(layers, tokens, *rest):
        sizes.append(len(tokens) * torch.is_grad_enabled())
        return real(layers, tokens, *rest)

    monkeypatch.setattr(policy.engine.decoder, "forward", measured)
    policy.budget.tokens = 64
    kit_steps(policy, config(groups=30, steps=1), rows)
    assert 0 < max(sizes) <= 64 < sum(sizes)
