"""Fixed samples, and the gradients that a trainer takes from them."""

from dataclasses import dataclass

import torch
from transformers import TrainerCallback

import kit
from kit.bench.stock import stock_trainer
from kit.config import Config
from kit.model import adapter
from kit.train.rollout import Rollout
from kit.train.stage_trainers import TaskTrainer, training
from kit.train.teachers import Teachers
from kit.train.trajectory import Trajectory
from kit.train.trl import scoring_on

END, LIMIT = 2, 6


def group(prompt, *members):
    return [
        Trajectory(prompt, ids, mask or (1,) * len(ids), reward) for ids, reward, mask in members
    ]


ROWS = [
    *group(  # a repeated reply, and one that was cut off
        (5, 6, 7, 8, 9, 10, 11, 12),
        ((20, 21, END), 1.0, None),
        ((20, 21, END), 0.8, None),
        ((20, 22, 23, 24, 25, 26), 0.0, None),
        ((END,), -0.5, None),
    ),
    *group(  # tied
        (5, 6, 7, 30),
        ((31, END), 0.5, None),
        ((32, 33, END), 0.5, None),
        ((31, END), 0.5, None),
        ((34, 35, 36, 37, 38, 39), 0.5, None),
    ),
    *group(  # the environment's tokens, and a reply that no reward applies to
        (40, 41, 42, 43, 44, 45),
        ((50, 51, 52, 53, END), 2.0, (1, 0, 0, 1, 1)),
        ((50, 54, END), None, None),
        ((55, END), 0.0, None),
        ((56, 57, 58, END), 1.0, None),
    ),
]


def config(**settings):
    shape = {"steps": 2, "groups": 3, "group_size": 4, "max_new_tokens": LIMIT}
    return Config(
        **shape
        | {"learning_rate": 3e-3, "temperature": 0.9, "warmup_steps": 0, "scale_rewards": "group"}
        | settings
    )


class Gradients(TrainerCallback):
    def __init__(self, policy):
        self.policy, self.steps = policy, []

    def on_pre_optimizer_step(self, *args, **kwargs):
        parameters = adapter.parameters(self.policy.model).values()
        self.steps.append(torch.cat([parameter.grad.flatten() for parameter in parameters]))


def take_steps(policy, trainer):
    """Return each step's gradient, unclipped, and its log."""
    trainer.args.max_grad_norm = 1e9
    trainer.add_callback(gradients := Gradients(policy))
    trainer.train()
    return gradients.steps, [row for row in trainer.state.log_history if "loss" in row]


@dataclass
class FixedRollout(Rollout):
    """Gives a step fixed rows, and leaves the graph of their prompts behind as sampling does."""

    rows: tuple = ()

    def play(self, count, trainer):
        requests = [(row.prompt, 0) for row in self.rows]
        self.policy.sampler.draw(requests, self.config.sampling(None), (), trainer.recording)
        return self.rows


def kit_steps(policy, settings, rows=ROWS, teachers=(), task=None):
    rollout = FixedRollout(policy, settings, None, adapter.snapshot(policy.model), rows=rows)
    teachers = Teachers(teachers, policy, task or kit.Task())
    with training(policy):
        return take_steps(policy, TaskTrainer(rollout, teachers, LIMIT))


def stock_steps(policy, settings, rows_at_once=4):
    def rollout(prompts, trainer):
        return {
            "prompt_ids": [list(row.prompt) for row in ROWS],
            "completion_ids": [list(row.completion) for row in ROWS],
            "env_mask": [list(row.mask) for row in ROWS],
            "logprobs": None,
        }

    def reward(**_):
        return [row.reward for row in ROWS]

    trainer = stock_trainer(policy, settings, "abc", reward, rows_at_once, rollout)
    with scoring_on(trainer.args.device, entropy_gradient=True):
        return take_steps(policy, trainer)


def assert_close(ours, theirs, tolerance=2e-3):
    for step, (gradient, wanted) in enumerate(zip(ours, theirs, strict=True)):
        # After a step of Adam, rounding in near-zero gradients has moved the weights apart.
        assert wanted.norm() > 0
        assert (gradient - wanted).norm() < (tolerance if step else 1e-4) * wanted.norm()
