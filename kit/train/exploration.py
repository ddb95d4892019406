"""The exploration rule, which keeps GRPO from settling on the safest failure.

It knows nothing of any task: it reads only the replies that the policy sampled, their rewards, and
whether each succeeded. It changes what the update learns from, and not what the logs show.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from kit.rollout import State
from kit.train.experience import Group
from kit.types import Retry

_STUCK = 0.25  # the share of a group's replies that must be repeats before it is retried
RETRIES = 2  # how many more groups it then gets
_OPENINGS = 512

Play = Callable[[Sequence[State], Retry], list[Group]]


def remember(openings: Sequence[int], groups: Sequence[Group]) -> list[int]:
    """Keep the first tokens of a run's first replies, from before training has narrowed them."""
    replies = (turn.reply for group in groups for m in group.members for turn in m.episode.turns)
    return [*openings, *(reply.ids[0] for reply in replies)][:_OPENINGS]


def retry(groups: Sequence[Group], play: Play, openings: Sequence[int]) -> list[Group]:
    """Where a group only fails and repeats itself, sample among the replies that it hasn't tried.

    The successes take the place of repeats. The new failures are left out, because pushing down
    replies that are unlikely already would make them still harder to find.
    """
    groups = list(groups)
    repeats = {i: _repeats(group) for i, group in enumerate(groups) if not group.success}
    stuck = [i for i, places in repeats.items() if len(places) >= _STUCK * len(groups[i].members)]
    if not stuck:
        return groups
    failed = dict.fromkeys(m.episode.turns[-1].reply for i in stuck for m in groups[i].members)
    states = [groups[i].state for i in stuck] * RETRIES
    again = play(states, Retry(tuple(failed), tuple(openings)))
    for place, i in enumerate(stuck):
        members = list(groups[i].members)
        successes = [m for group in again[place :: len(stuck)] for m in group.members if m.solved]
        for repeat, success in zip(repeats[i], successes, strict=False):
            members[repeat] = success
        groups[i] = replace(groups[i], members=members)
    return groups


def _repeats(group: Group) -> list[int]:
    """Return the places of the episodes whose replies an earlier one in the group gave too."""
    replies = [[turn.reply for turn in member.episode.turns] for member in group.members]
    return [i for i, own in enumerate(replies) if own in replies[:i]]


def rescore(groups: Sequence[Group]) -> list[Group]:
    """Let successes lead the update. In a step with none, the rewards are all there is to go by."""
    if not any(group.success for group in groups):
        return list(groups)
    return [_rescored(group) for group in groups]


def _rescored(group: Group) -> Group:
    """Forgive what failures cost, and weigh the successes by how rare they are.

    Partial credit stays, and no reply comes to earn more than one that earned more than it.
    """
    paid = [(m.reward, m.solved) for m in group.members if m.reward is not None]
    bar = min((reward for reward, solved in paid if solved), default=float("inf"))
    failures = [reward for reward, _ in paid if reward < bar]
    if not failures:
        return group
    floor = min(0.0, max(failures))
    usual = fmean(max(reward, floor) for reward in failures)

    def rescored(reward: float) -> float:
        if reward < bar:
            return max(reward, floor)
        return usual + (reward - usual) * len(paid) / (len(paid) - len(failures))

    members = [
        m if m.reward is None else replace(m, reward=rescored(m.reward)) for m in group.members
    ]
    return replace(group, members=members)
