"""The exploration rule, which keeps GRPO from settling on a safe reply before it finds a better.

It knows nothing of any task. It reads only the replies that the policy sampled, how their rewards
rank and differ, and whether each succeeded, if that is known. It changes what the update learns
from, and not what the logs show. `optimism` in kit/runs/stopping.py fades it out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean

from kit.rollout import State
from kit.train.experience import Group, Scored, beats
from kit.types import Reply, Retry

_STUCK = 0.25  # the share of a group's replies that must be repeats before it is retried
_ROUNDS = 3  # how many more groups it may then get
_KEPT, _FINDS = 512, 8  # how many openings are kept of the first and last replies, and of finds

Play = Callable[[Sequence[State], Retry], list[Group]]


def optimistic(group: Group, optimism: float) -> Group:
    """Weigh each gap between a group's rewards by the odds against a reply's getting above it.

    In GRPO, the push towards a reply shrinks with its probability, so a good reply that is rare
    can die out before the policy learns when to give it. With an optimism of 1, the push stays
    the same however rare it is, as in supervised learning. Likewise a bad reply is pushed down
    less as it becomes rare, so it is still tried now and then. No rank changes, and between a safe
    reply and a gamble, the one that pays more on average stays the likelier.
    """
    rewards = sorted(group.rewards)
    if not optimism or not rewards:
        return group
    raised = {rewards[0]: 0.0}
    for below, (low, high) in enumerate(pairwise(rewards), 1):
        odds = below / (len(rewards) - below)
        raised[high] = raised[low] + (high - low) * odds**optimism
    shift = fmean(rewards) - fmean(raised[reward] for reward in rewards)
    return group.repaid(lambda reward: raised[reward] + shift)


@dataclass
class Search:
    """Samples again where a group is stuck. Its fields are saved in each checkpoint.

    An opening is the first token of a reply.
    """

    openings: list[int] = field(default_factory=list)  # of the run's first replies
    recent: list[int] = field(default_factory=list)  # of its latest replies
    finds: list[int] = field(default_factory=list)  # of what the latest retries found
    extremes: list[float] = field(default_factory=list)  # the lowest and highest rewards so far

    def remember(self, groups: Sequence[Group]) -> None:
        """Note how a step's replies began, and the range of their rewards."""
        new = [reply.ids[0] for group in groups for m in group.members for reply in _replies(m)]
        self.openings, self.recent = [*self.openings, *new][:_KEPT], [*self.recent, *new][-_KEPT:]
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
        for _ in range(_ROUNDS):
            if not 0 < len(stuck) <= left:
                break
            left -= len(stuck)
            failed = dict.fromkeys(_replies(member)[-1] for i in stuck for member in tried[i])
            again = play([groups[i].state for i in stuck], Retry(tuple(failed), self._lost()))
            for i, other in zip(stuck, again, strict=True):
                tried[i] += other.members
                groups[i] = self._with_best_of(other, groups[i])
            stuck = [i for i in stuck if self._is_stuck(groups[i])]
        return groups

    def _lost(self) -> dict[int, float]:
        """Weigh each opening by how much more the policy once used it than it does now.

        One that was used only once was probably a slip. One that has just rescued a group may well
        rescue the next, so the finds count for as much as the first replies do.
        """
        used = Counter(self.openings) - Counter(set(self.openings))
        used += Counter(self.finds * (_KEPT // _FINDS))
        recent = Counter(self.recent)
        return {token: count / (recent[token] + 1) for token, count in used.items()}

    def _with_best_of(self, other: Group, group: Group) -> Group:
        if not other.rewards or not beats(best := max(other.rewards), max(group.rewards)):
            return group
        members = list(group.members)
        members[_repeats(group)[0]] = find = next(m for m in other.members if m.reward == best)
        if find.success is not False:
            self.finds = [*self.finds, _replies(find)[-1].ids[0]][-_FINDS:]
        return replace(group, members=members)

    def _is_stuck(self, group: Group) -> bool:
        if not group.rewards or len(_repeats(group)) < _STUCK * len(group.members):
            return False
        if group.success is not None:
            return not group.success
        # Nothing says what is good enough, so go by whether any reply is known to have done better.
        lowest, highest = self.extremes
        return beats(highest, max(group.rewards)) or not beats(highest, lowest)


def _replies(member: Scored) -> list[Reply]:
    return [turn.reply for turn in member.episode.turns]


def _repeats(group: Group) -> list[int]:
    """Return the places of the episodes whose replies an earlier one in the group gave too."""
    replies = [_replies(member) for member in group.members]
    return [i for i, own in enumerate(replies) if own in replies[:i]]
