"""A model that is shown some worked examples before each problem, as a baseline."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

from kit.rollout import State, messages_of, started
from kit.types import KitError, Message, Policy, Query, Reply, Sampling, Task

_LOOKED_AT = 20  # training problems for each example that is wanted


@dataclass(frozen=True)
class FewShot:
    policy: Policy
    examples: Sequence[Message]

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        def shown(query: Query) -> Query:
            start = int(query.messages[0]["role"] == "system")
            messages = [*query.messages[:start], *self.examples, *query.messages[start:]]
            return replace(query, messages=messages)

        return self.policy.sample([*map(shown, queries)], n, sampling)


def few_shot(policy: Policy, task: Task, shots: int) -> FewShot:
    """Take the examples from the training split, with as many different replies as there are."""
    if type(shots) is not int or shots < 0:
        raise KitError(f"shots is {shots!r}, but it must be a whole number of at least 0.")
    rng, by_reply = random.Random(0), dict[str, list[Message]]()
    for index in range(min(_LOOKED_AT * shots, task.size("train") or _LOOKED_AT * shots)):
        with started(task, State(task.problem("train", 0, index))) as env:
            if reply := task.demonstrate(env, rng, True):
                by_reply.setdefault(reply, []).append(messages_of(env)[-1])
    pairs = ([(asked, reply) for asked in some] for reply, some in by_reply.items())
    chosen = [*filter(None, chain(*zip_longest(*pairs)))][:shots]
    if len(chosen) < shots:
        raise KitError(
            f"{task.name} has {len(chosen)} training problems with a true reply to show, and "
            f"shots is {shots}. Lower that."
        )
    rng.shuffle(chosen)
    turns = ((asked, {"role": "assistant", "content": reply}) for asked, reply in chosen)
    return FewShot(policy, [*chain(*turns)])
