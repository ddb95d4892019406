"""Where every reply of a group failed, the task's true reply joins it, to be learned from.

The true reply is rewarded like any other, so it is taught only as far as the rewards prefer it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kit.model.policy import LoraPolicy
from kit.train.demonstrations import true_episode
from kit.train.experience import Experience, Group


def with_true_replies(
    groups: Sequence[Group], policy: LoraPolicy, experience: Experience, **for_rewards: Any
) -> tuple[list[Group], int]:
    """Return the groups, and how many of them have a true reply in place of their last."""
    task, config, helped = experience.task, experience.config, list(groups)
    known = {
        place: episode
        for place, group in enumerate(groups)
        if group.success == 0 and (episode := true_episode(policy, task, group.state, config))
    }
    if not known:
        return helped, 0
    states = [groups[place].state for place in known]
    shown = experience.reward(states, [[episode] for episode in known.values()], **for_rewards)
    right = {place: one for place, one in zip(known, shown, strict=True) if one.success}
    for place, one in right.items():
        helped[place] = replace(one, members=[*groups[place].members[:-1], *one.members])
    return helped, len(right)
