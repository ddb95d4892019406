"""An aid for tasks that set `exploration`, which keeps a policy trying where successes are rare.

It rescores failures by their verb, and inserts legal words that the policy didn't sample. So a run
that uses it isn't textbook GRPO. Logs and evaluation see the true rewards.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from statistics import median

from kit.model.tree import Tokens
from kit.train.trajectory import Trajectory


def penalize_common_failures(
    group: Sequence[Trajectory], verbs: Sequence[Hashable], solved: Sequence[bool], strength: float
) -> list[Trajectory]:
    """Keep the safest failure from crowding out every other reply before a success is found.

    A failure is charged for how common it and its verb are, and counts as at most a little worse
    than the usual one.
    """
    replies = [t.completion for t in group]
    charges = [
        strength * (math.log(verbs.count(verb)) + math.log(replies.count(reply)) / 3)
        for verb, reply in zip(verbs, replies, strict=True)
    ]
    failed = {i: t.reward for i, t in enumerate(group) if not solved[i] and t.reward is not None}
    changed = list(group)
    for i, reward in failed.items():
        floor = median(failed.values()) - strength
        charge = max(charges) if verbs[i] is None else charges[i]  # nonsense is always novel
        changed[i] = replace(group[i], reward=max(reward, floor) - charge)
    return changed


def untried_words(replies: Iterable[str], legal: Iterable[str]) -> list[tuple[str, str]]:
    """Return words that could have come next but never did, each after the words that lead to it.

    Verbs and options take turns. A second word names a target, which the prompt should decide.
    """
    tried = {tuple(reply.split()[:n]) for reply in replies for n in (1, 2, 3)}
    verbs, options = {}, {}
    for words in (tuple(text.split()) for text in legal if text.strip()):
        if words[:1] not in tried:
            verbs[words[0]] = ("", words[0])
        elif words[:2] in tried and words[:3] not in tried:
            options[words[:3]] = (" ".join(words[:2]), f" {words[2]}")
    return [pair for both in zip_longest(verbs.values(), options.values()) for pair in both if pair]


def insert_words(
    group: Sequence[Trajectory], words: Iterable[tuple[Tokens, Tokens]], reward: float
) -> list[Trajectory]:
    """Put untried words in place of repeated replies, in up to a quarter of a group.

    A charge can't bring back a word that is never sampled, since that has no gradient.
    """
    replies = [t.completion for t in group]
    repeats = [i for i, reply in enumerate(replies) if reply in replies[:i]]
    changed = list(group)
    for i, (lead, word) in zip(repeats[::-1][: len(group) // 4], words, strict=False):
        mask = (0,) * len(lead) + (1,) * len(word)
        changed[i] = replace(group[i], completion=lead + word, mask=mask, reward=reward)
    return changed
