"""The examples of a warm start: a task's demonstrations, in the policy's tokens."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from kit.config import Config
from kit.curriculum import Curriculum
from kit.model.policy import LoraPolicy
from kit.rollout import State, branch
from kit.seeds import seed_of
from kit.types import Episode, Query, Reply, Sampling, Task, TooLong

# Replies to one prompt share its cost, so a state shows several, unless it has one right answer.
_REPLIES = 16
# How many states in a row may have no demonstration before there are taken to be none. A table's
# rows are quick to try, and few of them may have an answer.
_TRIES_OF_ENVIRONMENT, _TRIES_OF_TABLE = 8, 1000


@dataclass(frozen=True)
class _Demonstrator:
    policy: LoraPolicy
    task: Task
    expert: bool

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        groups = []
        for query in queries:
            rng = random.Random(query.seed)
            texts = [self.task.demonstrate(query.env, rng, self.expert) or "" for _ in range(n)]
            if not all(text.strip() for text in texts):
                raise _NoDemonstration
            groups.append([self.policy.renderer.reply(query, text) for text in texts])
            longest = max(len(reply.ids) for reply in groups[-1])
            self.policy.check_length(groups[-1][0].prompt_ids, longest)
        return groups


class _NoDemonstration(Exception):
    pass


def true_episode(policy: LoraPolicy, task: Task, state: State, config: Config) -> Episode | None:
    """Return what the task's expert does in a state, if that is known."""
    try:
        expert = _Demonstrator(policy, task, expert=True)
        return branch(expert, task, [state], 1, config.sampling(task), config.seed)[0][0]
    except (_NoDemonstration, TooLong):
        return None


def demonstrations(
    policy: LoraPolicy, task: Task, config: Config, wanted: int
) -> Iterator[list[Episode]]:
    """Yield the examples of `wanted` states, or of none if the task has no demonstrations.

    A state that has none, such as a row without an answer, is passed over.
    """
    if config.demonstrations == "none":
        return
    expert = config.demonstrations == "expert"
    seed = seed_of("sft", config.seed)
    curriculum = Curriculum(task, replace(config, seed=seed, curriculum="uniform", states=0))
    # A format is learned as well at any level, but a skill takes the most examples at the hardest.
    draw = curriculum.draw_hard if expert else curriculum.draw
    states = (State(*drawn) for _ in count() for drawn in draw(wanted))
    n = _REPLIES if task.credit == "state" and (task.max_turns > 1 or not expert) else 1
    tries = _TRIES_OF_ENVIRONMENT if task.demonstrates == "moves" else _TRIES_OF_TABLE
    demonstrator, sampling = _Demonstrator(policy, task, expert), config.sampling(task)
    found = missed = 0
    while found < wanted and (found or missed < min(tries, task.size("train") or tries)):
        try:
            yield branch(demonstrator, task, [next(states)], n, sampling, seed_of(seed, found))[0]
            found += 1
        except _NoDemonstration:
            missed += 1
