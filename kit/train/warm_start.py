"""The SFT warm start, on a task's demonstrations."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kit.config import Config
from kit.curriculum import Curriculum
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.rollout import State, branch, started
from kit.runs import checkpoints, stages
from kit.runs.folder import Run
from kit.train import ranks
from kit.train.keeper import Keeper
from kit.train.rows import Row, row_of
from kit.train.trainers import WarmStartTrainer, borrowed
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


def demonstrations(policy: LoraPolicy, task: Task, config: Config, states_each: int) -> list[Row]:
    """Return rows for the whole warm start, or none if the task has no demonstrations."""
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
    teacher, rows = _Demonstrator(policy, task, expert), []
    for i, state in enumerate(states):
        (group,) = branch(teacher, task, [state], n, config.sampling(task), seed_of(plan.seed, i))
        rows += [row_of(episode) for episode in group]
    return rows


def _save(policy: LoraPolicy, run: Run, steps: int) -> None:
    files = adapter.files(policy.model, adapter.snapshot(policy.model), policy.loaded.name)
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
        if not stages.reached(run.path, "grpo"):
            print("The warm start is already done.")
            adapter.assign(policy.model, starting_weights(policy, run))
        else:
            print("The warm start is already done, and the policy keeps GRPO's weights.")
            adapter.assign(policy.model, adapter.read(stages.weights_of(run.path, "grpo")))
        return
    adapter.assign(policy.model, adapter.fresh(policy.model, config.seed))
    states_each = -(-config.warm_start_batch // ranks.count())
    rows = demonstrations(policy, task, config, states_each)
    if not rows and config.warm_start_steps:
        print(f"No warm start: `{task.name}` has no {config.demonstrations} demonstrations.")
    keeper = Keeper(policy, run, "sft", on_save)
    if rows and keeper.progress.step < config.warm_start_steps:
        per_step = len(rows) // config.warm_start_steps
        with borrowed(policy, config):
            remaining = rows[keeper.progress.step * per_step :]
            trainer = WarmStartTrainer(policy, config, remaining, per_step // ranks.count())
            keeper.train(trainer, "Warm start")
    ranks.on_first(lambda: _save(policy, run, keeper.progress.step))
