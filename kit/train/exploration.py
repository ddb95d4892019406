"""The exploration rule, which keeps GRPO from settling on a safe reply before it finds a better.

It knows nothing of any task. It reads only the replies that the policy sampled, how their rewards
rank and differ, and whether each succeeded, if that is known. It changes what the update learns
from, and not what the logs show. `optimism` in kit/runs/stopping.py fades it out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean

from kit.rollout import State
from kit.train.experience import Group, Scored, beats
from kit.types import Episode, Reply, Retry

_STUCK = 0.25  # the share of a group's replies that must be repeats before it is retried
_ROUNDS = 3  # how many more groups it may then get
_RECALLED, _LONGEST = 2048, 16  # how many replies of the starting weights, and tokens of each

Play = Callable[[Sequence[State], Retry], list[Group]]


def optimistic(group: Group, optimism: float) -> Group:
    """Widen each gap between a group's rewards by how few of its replies got above that gap.

    In GRPO, the push towards a reply shrinks with its probability, so a good reply that is rare
    can die out before the policy learns when to give it. With an optimism of 1, the push stays
    the same however rare it is, as in supervised learning. No gap shrinks and no rank changes, and
    between a safe reply and a gamble, the one that pays more on average stays the likelier.
    """
    rewards = sorted(group.rewards)
    if not optimism or not rewards:
        return group
    raised = {rewards[0]: 0.0}
    for below, (low, high) in enumerate(pairwise(rewards), 1):
        rarity = len(rewards) / (len(rewards) - below)
        raised[high] = raised[low] + (high - low) * rarity**optimism
    shift = fmean(rewards) - fmean(raised[reward] for reward in rewards)
    return group.repaid(lambda reward: raised[reward] + shift)


@dataclass
class Search:
    """Samples again where a group is stuck. Its fields are saved in each checkpoint."""

    recalled: list[Sequence[int]] = field(default_factory=list)  # replies of the starting weights
    needs_more: bool = False  # of those, because the last retries left a group stuck
    extremes: list[float] = field(default_factory=list)  # the lowest and highest rewards so far

    def recall(self, groups: Sequence[Sequence[Episode]]) -> None:
        """Keep replies of the starting weights, which training hasn't narrowed."""
        turns = (turn for group in groups for episode in group for turn in episode.turns)
        self.recalled = [*self.recalled, *(turn.reply.ids[:_LONGEST] for turn in turns)]

    def note_rewards(self, groups: Sequence[Group]) -> None:
        if seen := [*self.extremes, *(reward for group in groups for reward in group.rewards)]:
            self.extremes = [min(seen), max(seen)]

    def retry(self, groups: Sequence[Group], play: Play) -> list[Group]:
        """Where a group falls short and repeats itself, sample among the replies it hasn't tried.

        The best takes the place of a repeat, if it beats the whole group. More copies would make it
        look common. Worse ones are left out, because pushing down replies that are unlikely
        already would make them harder to find.

        A group is retried until it is no longer stuck, but a step's retries never sample more
        groups than the step has.
        """
        groups, left = list(groups), len(groups)
        stuck = [i for i, group in enumerate(groups) if self._is_stuck(group)]
        tried = {i: list(groups[i].members) for i in stuck}
        earlier = tuple(dict.fromkeys(map(tuple, self.recalled)))
        for _ in range(_ROUNDS):
            if not 0 < len(stuck) <= left:
                break
            left -= len(stuck)
            failed = dict.fromkeys(_replies(member)[-1] for i in stuck for member in tried[i])
            again = play([groups[i].state for i in stuck], Retry(tuple(failed), earlier))
            for i, other in zip(stuck, again, strict=True):
                tried[i] += other.members
                groups[i] = _with_best_of(other, groups[i])
            stuck = [i for i in stuck if self._is_stuck(groups[i])]
        self.needs_more = bool(stuck) and len(self.recalled) < _RECALLED
        return groups

    def _is_stuck(self, group: Group) -> bool:
        if not group.rewards or len(_repeats(group)) < _STUCK * len(group.members):
            return False
        if group.success is not None:
            return not group.success
        # Nothing says what is good enough, so go by whether any reply is known to have done better.
        lowest, highest = self.extremes
        return beats(highest, max(group.rewards)) or not beats(highest, lowest)


def _with_best_of(other: Group, group: Group) -> Group:
    if not other.rewards or not beats(best := max(other.rewards), max(group.rewards)):
        return group
    members = list(group.members)
    members[_repeats(group)[0]] = next(member for member in other.members if member.reward == best)
    return replace(group, members=members)


def _replies(member: Scored) -> list[Reply]:
    return [turn.reply for turn in member.episode.turns]


def _repeats(group: Group) -> list[int]:
    """Return the places of the episodes whose replies an earlier one in the group gave too."""
    replies = [_replies(member) for member in group.members]
    return [i for i, own in enumerate(replies) if own in replies[:i]]
