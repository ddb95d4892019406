"""A tiny model is really trained, per episode and through an OpenEnv server."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import kit
from kit.config import Config
from kit.restore import at_stage
from kit.rubric import Rubric
from kit.tasks.guess import GuessEnv, GuessTask
from kit.train.experience import Experience
from kit.train.rollout import Rollout

SETTINGS = {
    "warm_start_steps": 2,
    "demonstrations": "expert",
    "steps": 4,
    "groups": 3,
    "group_size": 8,
    "learning_rate": 3e-3,
    "curriculum": "adaptive",
    "guards": False,
}


class WordyEnv(GuessEnv):
    def step(self, reply):
        step = super().step(reply)
        return replace(step, reward=len(reply) / 10 if step.done else 0.0)


class Wordy(GuessTask):
    """A random model never wins the game, so this one pays for a long last reply."""

    def start(self, problem):
        return WordyEnv(**problem.data)


@pytest.fixture(scope="module")
def policy(tiny_model):
    return kit.load_model(str(tiny_model), backend="transformers")


def train(policy, task, path, **settings):
    run = kit.Run(path, **SETTINGS | settings)
    kit.warm_start(policy, task, run)
    kit.grpo(policy, task, run)
    return run


def weights(run, folder="adapter"):
    tensors = load_file(run.path / folder / "adapter_model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def rewards(run):
    return [row["reward"] for row in run.metrics() if row["stage"] == "grpo"]


@pytest.fixture(scope="module")
def local(policy, tmp_path_factory):
    return train(policy, Wordy(), tmp_path_factory.mktemp("guess"))


def test_a_reward_paid_at_the_end_moves_the_weights(local):
    assert sum(row.get("groups/used", 0) for row in local.metrics()) > 0
    assert not torch.allclose(weights(local), weights(local, "checkpoints/sft"))


def test_both_replies_carry_loss_and_the_hint_does_not(policy, local):
    task = Wordy()
    experience = Experience(Rubric(task), Config(groups=2, group_size=4))
    states = experience.draw_states(2)
    with at_stage(policy, local, "grpo"):
        groups = experience.reward(states, experience.sample(policy, states, (1, 0)))
    rows = experience.trajectories(groups)
    episodes = [member.episode for group in groups for member in group.members]
    assert len(rows) == 8
    for row, episode in zip(rows, episodes, strict=True):
        first, second = episode.turns
        marked = list(zip(row.completion, row.mask, strict=True))
        assert [t for t, own in marked if own] == [*first.reply.ids, *second.reply.ids]
        others = policy.renderer.tokenizer.decode([t for t, own in marked if not own])
        assert second.prompt[-1]["content"] in others


def test_training_through_a_server_gives_the_same_weights(policy, local, tmp_path):
    pytest.importorskip("openenv")
    with kit.serve(Wordy(), sessions=5) as server:
        remote = train(policy, kit.load_task(f"openenv:{server.url}"), tmp_path)
    assert rewards(remote) == rewards(local)
    assert torch.allclose(weights(remote), weights(local), atol=1e-5)


def test_a_resumed_run_draws_and_learns_the_same(policy, local, tmp_path, monkeypatch):
    real = Rollout.__call__

    def stopping(rollout, slots, trainer):
        return 1 / 0 if trainer.state.global_step == 2 else real(rollout, slots, trainer)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Rollout, "__call__", stopping)
        train(policy, Wordy(), tmp_path)
    resumed = train(policy, Wordy(), tmp_path)
    assert rewards(resumed) == rewards(local)
    assert torch.allclose(weights(resumed), weights(local), atol=1e-5)
