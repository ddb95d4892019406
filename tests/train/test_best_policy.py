"""GRPO, with its defaults, ends on the best policy of small tasks where that is known."""

import random

import pytest
import torch

import kit
from kit.model import adapter
from tests import tiny

# Each is one token of the tiny model's, so a few steps of warm start make it toss a coin.
SAFE, RISKY = "a", "b"
CUES = ("title " * 6, "logo " * 6)


class Bet:
    def __init__(self, task, seed):
        self.task, self.rng = task, random.Random(seed)
        self.cued = self.rng.random() < task.cued
        self.luck = self.rng.random()

    def prompt(self):
        return CUES[self.cued]

    def step(self, reply):
        risked = self.task.pays(self.cued, self.luck)
        paid = {SAFE: 0, RISKY: risked}.get(reply, -3)
        info = {"solved": paid > 0} if self.task.tells else {}
        return kit.Step(self.task.scale * paid + self.task.shift, done=True, info=info)


class Bets(kit.Task):
    """The safe reply earns 0. What the risky one earns depends on a cue, and on hidden luck."""

    credit, max_turns, max_new_tokens = "state", 1, 1

    def __init__(self, pays, cued=0.5, tells=True, scale=1, shift=0):
        self.pays, self.cued, self.tells = pays, cued, tells
        self.scale, self.shift = scale, shift

    def start(self, problem):
        return Bet(self, problem.seed)

    def demonstrate(self, env, rng, expert):
        return rng.choice([SAFE, RISKY])


def guessing(cued, luck):
    return 1 if cued or luck < 0.3 else -3


def jackpot(cued, luck):
    return 1 if cued else 10 if luck < 0.04 else -1


def seldom_right(cued, luck):
    return 1 if luck < (0.9 if cued else 0.1) else -2


TASKS = {
    "abstaining beats guessing": Bets(guessing),
    "the same with no success known": Bets(guessing, tells=False),
    "a rare jackpot loses on average": Bets(jackpot),
    "the reward is always negative": Bets(guessing, tells=False, shift=-10),
    "a gamble is seldom right": Bets(seldom_right, cued=0.15),
}


def train(policy, task, folder, **settings):
    usual = {"warm_start_steps": 20, "warm_start_batch": 8, "warm_start_learning_rate": 1e-2}
    usual |= {"learning_rate": 2e-3, "eval_episodes": 0, "validate_every": 0, "guards": False}
    run = kit.Run(folder, schedule="smoke", **usual | settings)
    kit.warm_start(policy, task, run)
    kit.grpo(policy, task, run)
    return run


@pytest.fixture(scope="module")
def policy(tiny_model, tmp_path_factory):
    """The usual tiny model is too narrow ever to be sure of a token."""
    folder = tiny.build(tmp_path_factory.mktemp("wider"), like=tiny_model, hidden_size=96)
    return kit.load_model(folder, backend="transformers")


@pytest.mark.parametrize("name", TASKS)
def test_the_risk_is_taken_only_where_it_pays_on_average(policy, tmp_path, name):
    run = train(policy, TASKS[name], tmp_path, steps=50)
    assert policy(list(CUES), max_new_tokens=1) == [SAFE, RISKY]
    optimism = [row["optimism"] for row in run.metrics() if row["stage"] == "grpo"]
    assert optimism[:30] == [1] * 30 and optimism[-10:] == [0] * 10


@pytest.mark.parametrize("tells", [True, False])
def test_a_reward_that_is_scaled_or_shifted_gives_the_same_run(policy, tmp_path, tells):
    weights = []
    for scale, shift in ((1, 0), (1e-6, 50), (1e20, 0), (10, -1e9)):
        task = Bets(guessing, tells=tells, scale=scale, shift=shift)
        run = train(policy, task, tmp_path / f"{scale}{shift}", steps=6, temperature=0.3)
        weights.append(torch.cat([w.flatten() for w in adapter.snapshot(policy.model).values()]))
    assert any(row.get("groups/retried") for row in run.metrics())
    assert all(torch.allclose(weights[0], other, atol=1e-5) for other in weights[1:])


def test_a_reward_too_large_to_train_on_unscaled_is_named(policy, tmp_path):
    with pytest.raises(kit.KitError, match=r"Reward `environment` gives totals that are .* apart"):
        train(policy, Bets(guessing, scale=1e20), tmp_path, steps=1, scale_rewards="none")
