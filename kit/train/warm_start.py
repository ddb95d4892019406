"""The SFT warm start, on a task's demonstrations."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.config import Config
from kit.curriculum import Curriculum
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.rollout import State, branch, started
from kit.runs import checkpoints, stages
from kit.runs.folder import Run
from kit.train import ranks, update
from kit.train.callbacks import Checkpointing, Logging, train
from kit.train.trajectory import Trajectory, trajectory_of
from kit.train.trl import Batch, Metrics, WarmStartTrainer, lent
from kit.types import KitError, Query, Reply, Sampling, Task, seed_of

# Replies to one prompt share its cost, so a state shows several, unless it has one right answer.
_REPLIES = 16


@dataclass(frozen=True)
class _Demonstrator:
    """A task's demonstrations, in the tokens that the policy would have written."""

    policy: LoraPolicy
    task: Task
    expert: bool

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        chat, groups = self.policy.chat, []
        for query in queries:
            prompt, rng = chat.prompt(query), random.Random(query.seed)
            texts = [self.task.demonstrate(query.env, rng, self.expert) or "" for _ in range(n)]
            groups.append([Reply(text, (*chat.encode(text), chat.end), prompt) for text in texts])
            self.policy.check_length(prompt, max(len(reply.ids) for reply in groups[-1]))
        return groups


def demonstrations(
    policy: LoraPolicy, task: Task, config: Config, states_each: int
) -> list[Trajectory]:
    """Return the examples of the whole warm start, or none if the task has no demonstrations."""
    expert = config.demonstrations == "expert"
    plan = replace(config, seed=seed_of("sft", config.seed), curriculum="uniform", states=0)
    count = config.warm_start_steps * states_each * ranks.count()
    curriculum = Curriculum(task, plan)
    # A format is learned as well at any level, but a skill takes the most examples at the hardest.
    states = [State(*d) for d in (curriculum.draw_hard if expert else curriculum.draw)(count)]
    if not states:
        return []
    with started(task, states[0]) as env:
        if task.demonstrate(env, random.Random(0), expert) is None:
            return []
    n = _REPLIES if task.credit == "state" and (task.max_turns > 1 or not expert) else 1
    demonstrator, examples = _Demonstrator(policy, task, expert), []
    for i, state in enumerate(states):
        (group,) = branch(
            demonstrator, task, [state], n, config.sampling(task), seed_of(plan.seed, i)
        )
        examples += [trajectory_of(episode) for episode in group]
    return examples


def _step(policy: LoraPolicy, config: Config, examples: Sequence[Trajectory]) -> Metrics:
    """Take the gradient of the mean cross-entropy of the demonstrated tokens."""
    tokens_each = sum(ranks.on_all(lambda: sum(sum(e.mask) for e in examples))) / ranks.count()

    def loss_of(some: slice, log_probs: Tensor) -> Tensor:
        mask = pad_sequence([torch.tensor(e.mask) for e in examples[some]], batch_first=True)
        return -(log_probs * mask.to(log_probs.device)).sum() / tokens_each

    return update.backward(policy, config, [e.pair for e in examples], loss_of)


def _save(policy: LoraPolicy, run: Run, steps: int) -> None:
    files = adapter.files(policy.model, policy.loaded.name)
    files[checkpoints.STATE] = json.dumps({"step": steps}).encode()
    checkpoints.write(stages.warm_start_folder(run.path), files)
    for folder in checkpoints.completed(run.path, "sft"):
        checkpoints.remove(folder)


def is_done(run: Run) -> bool:
    damage = checkpoints.damage(stages.warm_start_folder(run.path))
    if damage and checkpoints.completed(run.path):
        raise KitError(
            f"GRPO in {run.path} rests on a warm start that can't be read: {damage}. Restore "
            f"{stages.warm_start_folder(run.path)}, or train in another folder."
        )
    return damage is None


def starting_weights(policy: LoraPolicy, run: Run) -> adapter.Weights:
    """Return what GRPO starts from and is held to: the warm start, or else the base model."""
    if not ranks.on_first(lambda: is_done(run)):
        if checkpoints.completed(run.path, "sft"):
            raise KitError(
                f"The warm start in {run.path} isn't finished. Run kit.warm_start again."
            )
        adapter.assign(policy.model, adapter.fresh(policy.model, run.config.seed))
        ranks.on_first(lambda: _save(policy, run, 0))
    return adapter.read(stages.warm_start_folder(run.path))


def warm_start(policy: LoraPolicy, task: Task, run: Run, on_save: Callable[[], object]) -> None:
    config = run.config
    if ranks.on_first(lambda: is_done(run)):
        print("The warm start is already done.")
        adapter.assign(policy.model, starting_weights(policy, run))
        return
    adapter.assign(policy.model, adapter.fresh(policy.model, config.seed))
    states_each = -(-config.warm_start_batch // ranks.count())
    examples = demonstrations(policy, task, config, states_each)
    if not examples and config.warm_start_steps:
        print(f"No warm start: `{task.name}` has no {config.demonstrations} demonstrations.")
    checkpointing = Checkpointing(policy, run, "sft", on_save)
    progress = checkpointing.progress

    def step(_: object, batch: Batch) -> Metrics:
        return _step(policy, config, [examples[i] for i in batch["index"].tolist()])

    if examples and progress.step < config.warm_start_steps:
        per_step = len(examples) // config.warm_start_steps
        remaining = range(progress.step * per_step, len(examples))
        with lent(policy):
            trainer = WarmStartTrainer(policy, config, step, remaining, per_step // ranks.count())
            train(trainer, Logging(run, "sft"), checkpointing)
    ranks.on_first(lambda: _save(policy, run, progress.step))
