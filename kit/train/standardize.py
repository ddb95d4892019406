"""Takes the zero and the unit out of a step's rewards, before TRL turns them into advantages.

TRL works in single precision, and adds 0.0001 to the deviation that it divides by. Left to it, a
reward's offset would round its differences away, a tiny reward would be damped and a huge one
would overflow.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean, stdev

from kit.train.experience import Group
from kit.types import KitError, Reward

_LARGEST_UNSCALED = 1e12  # the square of a gradient must fit in single precision


def standardized(groups: Sequence[Group], rewards: Sequence[Reward], scaled: bool) -> list[Group]:
    """Give the step's rewards a mean of 0 and, if they are `scaled`, a standard deviation of 1."""
    groups = [group if group.outcome == "used" else _levelled(group) for group in groups]
    totals = [total for group in groups for total in group.rewards]
    if len(set(totals)) < 2:
        return [group.repaid(lambda total: 0.0) for group in groups]
    mean, unit = fmean(totals), stdev(totals) if scaled else 1.0
    if (spread := max(totals) - min(totals)) > _LARGEST_UNSCALED and not scaled:
        raise KitError(
            f"Reward `{_largest(groups, rewards)}` gives totals that are {spread:.1e} apart, which "
            'is too far to train on with scale_rewards="none". Scale the reward down, or leave '
            "that setting at its default."
        )
    return [group.repaid(lambda total: (total - mean) / unit) for group in groups]


def _levelled(group: Group) -> Group:
    """Make a tie exact, so that scaling can't blow a rounding error up into a signal."""
    return group.repaid(lambda total: group.rewards[0])


def _largest(groups: Sequence[Group], rewards: Sequence[Reward]) -> str:
    def size(reward: Reward) -> float:
        scores = (member.scores[reward.name] for group in groups for member in group.members)
        return max(abs(reward.weight * (score or 0.0)) for score in scores)

    return max(rewards, key=size).name
