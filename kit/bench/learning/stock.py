"""Stock TRL on a task of the kit's, for a fixed time."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from transformers import TrainerCallback

from kit.bench.stock import rows_that_fit, stock_trainer
from kit.config import Config
from kit.curriculum import Curriculum
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.rewards.scoring import score
from kit.rollout import State, branch, first_prompt, samples_of
from kit.train.stage_trainers import training
from kit.train.trajectory import trajectory_of
from kit.train.trl import scoring_on
from kit.types import Query, Reply, Sampling, Task


@dataclass(frozen=True)
class Snapshot:
    seconds: float
    steps: int
    replies: int
    weights: adapter.Weights


class _OutOfTime(Exception):
    """The step in progress can't finish within the budget."""


class _Rollout:
    """A `rollout_func` that plays the kit's states, and has TRL generate every reply."""

    def __init__(self, policy: LoraPolicy, task: Task, config: Config) -> None:
        self.renderer, self.task, self.config = policy.renderer, task, config
        self.curriculum = Curriculum(task, config)
        self.replies = 0

    def __call__(self, prompts: object, trainer: Any) -> dict[str, Any]:
        self.trainer, task, config = trainer, self.task, self.config
        states = [State(*drawn) for drawn in self.curriculum.draw(config.groups)]
        groups = branch(self, task, states, config.group_size, config.sampling(task))
        episodes = [episode for group in groups for episode in group]
        rows = [trajectory_of(episode) for episode in episodes]
        return {
            "prompt_ids": [list(row.prompt) for row in rows],
            "completion_ids": [list(row.completion) for row in rows],
            "env_mask": [list(row.mask) for row in rows],
            "total": score(task.rewards, [samples_of(task, e)[0] for e in episodes]).totals,
            "logprobs": None,
        }

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        renderer = self.renderer
        starts = [start for start in map(renderer.begin, queries) for _ in range(n)]
        # This is the call by which TRL generates when it has no rollout_func.
        drawn, _ = self.trainer._generate_single_turn([list(p) for p, _ in starts], None, {}, n)
        replies = [
            Reply(renderer.decode(ids, begun), ids, prompt, ids[-1] not in renderer.stop)
            for (prompt, begun), ids in zip(starts, map(tuple, drawn), strict=True)
        ]
        self.replies += len(replies)
        return [replies[start : start + n] for start in range(0, len(replies), n)]


def _trainer(policy: LoraPolicy, task: Task, config: Config, rollout: _Rollout) -> Any:
    config = replace(config, steps=10**6, max_new_tokens=config.sampling(task).max_new_tokens)
    problems = [problem for problem, _ in Curriculum(task, config).draw(16)]
    prompts = [policy.renderer.prompt(Query(first_prompt(task, problem))) for problem in problems]
    turns = task.max_turns if task.credit == "episode" else 1
    length = max(map(len, prompts)) + turns * config.max_new_tokens
    at_once = rows_that_fit(config.groups * config.group_size, length, policy.budget.tokens)
    placeholders = [""] * config.groups
    return stock_trainer(policy, config, placeholders, lambda total, **_: total, at_once, rollout)


def train_stock(
    policy: LoraPolicy, task: Task, config: Config, marks: Sequence[float]
) -> dict[float, Snapshot]:
    """Return, for each mark in minutes, the model after the last step that ended by then."""
    rollout = _Rollout(policy, task, config)
    kept = dict.fromkeys(marks, Snapshot(0, 0, 0, adapter.snapshot(policy.model)))

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            seconds, weights = monotonic() - began, adapter.snapshot(policy.model)
            latest = Snapshot(seconds, state.global_step, rollout.replies, weights)
            kept.update({mark: latest for mark in marks if seconds <= 60 * mark})

    def cut_off(*_: object) -> None:
        if monotonic() - began > 60 * max(marks):
            raise _OutOfTime

    with training(policy), scoring_on(policy.engine.device), suppress(_OutOfTime):
        trainer = _trainer(policy, task, config, rollout)
        trainer.add_callback(Clock())
        # Each generated token and each micro-batch passes through the embeddings.
        with policy.model.get_input_embeddings().register_forward_pre_hook(cut_off):
            began = monotonic()
            trainer.train()
    return kept
