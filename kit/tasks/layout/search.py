"""Scripted ways to choose an edit."""

from __future__ import annotations

import random
from collections.abc import Iterable
from functools import lru_cache

from kit.tasks.layout.critic import PHASES, phase
from kit.tasks.layout.edits import FINALIZE, VERBS, Edit, attempt, candidates
from kit.tasks.layout.metrics import assess
from kit.tasks.layout.page import Page

_WORTHWHILE = 0.005


@lru_cache(maxsize=4096)
def greedy_edit(page: Page) -> Edit:
    """Return the legal edit that gains the most quality, or `finalize` if none gains."""
    report = assess(page)
    best, bar = FINALIZE, report.quality + _WORTHWHILE
    # Of edits that tie, the first wins: one that suits the phase, if there is one.
    for verb in sorted(VERBS, key=lambda verb: verb not in PHASES[phase(report)]):
        for edit in candidates(page, verb):
            if bar > 1:
                return best
            after = attempt(page, edit)
            if after and (quality := assess(after).quality) > bar:
                best, bar = edit, quality + 1e-6
    return best


def random_edit(page: Page, rng: random.Random, verbs: Iterable[str] = VERBS) -> Edit:
    """Draw a verb evenly among those with a legal edit, then one of its legal edits."""
    names = list(verbs)
    for verb in rng.sample(names, len(names)):
        edits = candidates(page, verb)
        for edit in rng.sample(edits, len(edits)):
            if attempt(page, edit):
                return edit
    return FINALIZE
