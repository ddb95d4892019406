"""Scoring that waits for a judge's server to come back, and never takes its silence for a mark."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from kit.rewards.hashes import judges_of
from kit.rewards.scoring import Scores, score
from kit.types import KitError, Reward, Sample

PAUSES = (1.0, 4.0, 10.0, 15.0)  # seconds, after each of which a server that is down is tried again
_TRIES = 4  # a judge keeps the marks that it has given, so each try asks only for the others


class Outage(KitError):
    """A judge's server doesn't answer."""


class MissingMarks(KitError):
    """A judge answers, but some replies still have no mark from it."""


def score_patiently(
    rewards: Sequence[Reward],
    samples: Sequence[Sample],
    complete: bool,
    for_rewards: Mapping[str, Any],
) -> Scores:
    """Score samples. If they must be `complete`, one judgement that keeps failing is an error."""
    for _ in range(_TRIES):
        scores = score(rewards, samples, **for_rewards)
        failed = [r for r in rewards if r.name in scores.failures and (r.weight or complete)]
        waited = [_wait_for(reward, scores.failures[reward.name]) for reward in failed]
        if not failed or not (complete or any(waited)):
            return scores
    if not complete:
        return scores
    name = failed[0].name
    raise MissingMarks(
        f"Reward `{name}` gave no mark to {scores.components[name].count(None)} of {len(samples)} "
        f"replies in {_TRIES} tries ({scores.failures[name]}), so this evaluation isn't kept. Run "
        "it again. If the judge's verdicts can't be read, give it scale=1 or a stronger model."
    )


def _wait_for(reward: Reward, reason: str) -> bool:
    """Return once the reward's judges answer, and say whether that took a pause."""
    for count, pause in enumerate((*PAUSES, None)):
        if not any(judge.is_down() for judge in judges_of(reward.function)):
            return count > 0
        if not count:
            print(f"The judge of `{reward.name}` is down ({reason}). Waiting for it.")
        if pause is not None:
            time.sleep(pause)
    raise Outage(
        f"The judge of reward `{reward.name}` is still down after {sum(PAUSES):g} s ({reason}). "
        "A run keeps its finished steps and evaluations. Once the judge answers, run this again "
        "to go on."
    )
