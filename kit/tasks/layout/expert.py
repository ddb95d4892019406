"""An expert that a small model can imitate: each word of its edits can be read off the prompt.

Greedy search mends one kind of flaw with many edits, by margins that no prompt shows. This expert
mends a mark with that mark's edit, and any wrong position with the place that the brief wants. The
last level prints no marks, but it prints the numbers that they follow from.
"""

from __future__ import annotations

import random
from collections.abc import Container, Iterable
from functools import lru_cache

from kit.tasks.layout.critic import phase
from kit.tasks.layout.edits import FINALIZE, Edit, attempt
from kit.tasks.layout.metrics import assess
from kit.tasks.layout.page import Page
from kit.tasks.layout.prompts import marks
from kit.tasks.layout.search import greedy_edit

MENDS = {
    "faint": ("promote", ""),
    "behind": ("swap_z", ""),
    "undersize": ("resize", "bigger"),
    "oversize": ("resize", "smaller"),
    "distorted": ("snap", ""),
}
_MARK_WEIGHT = 3  # a mark is a certain flaw, and so comes before a guess at a position
_WORTHWHILE = 1.02


def expert_edit(page: Page, rng: random.Random, search: bool = True) -> Edit:
    """Mend any one of the page's flaws. If none has a plain mend, `search` for an edit, or stop."""
    mends = _mends(page) or {greedy_edit(page) if search else FINALIZE: 1}
    return rng.choices(list(mends), list(mends.values()))[0]


def guess(page: Page, touched: Container[str], rng: random.Random) -> Edit:
    """Put any untouched element in its place, as a model does that can't tell which is astray."""
    edits = [edit for edit in _anchors(page) if edit.target not in touched]
    return rng.choice(edits) if edits else expert_edit(page, rng)


def _anchors(page: Page) -> list[Edit]:
    return [Edit("anchor", p.id, p.region) for p in (page.brief.places if page.brief else ())]


@lru_cache(maxsize=64)
def _mends(page: Page) -> dict[Edit, int]:
    report = assess(page)
    if phase(report) == "finalize":
        return {FINALIZE: 1}

    def gaining(edits: Iterable[Edit], least: float = _WORTHWHILE) -> list[Edit]:
        tried = ((edit, attempt(page, edit)) for edit in edits)
        return [e for e, after in tried if after and assess(after).quality > least * report.quality]

    marked = gaining(
        (
            Edit(MENDS[mark][0], element.id, MENDS[mark][1])
            for element in page.elements
            for mark in marks(page, element)
            if mark in MENDS
        ),
        least=1,
    )
    unmarked = (e for e in _anchors(page) if all(e.target != mend.target for mend in marked))
    # A group gathers at its leader, so that waits until every leader is in place.
    placing = gaining(unmarked) or gaining(Edit("reflow", name, "stack") for name in page.groups)
    return dict.fromkeys(marked, _MARK_WEIGHT) | dict.fromkeys(placing, 1)
