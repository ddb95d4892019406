"""Make a problem: a good page with seeded flaws, each of which costs visible quality."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from kit.tasks.layout import tools
from kit.tasks.layout.edits import Edit, attempt
from kit.tasks.layout.generate import good_page
from kit.tasks.layout.metrics import assess
from kit.tasks.layout.page import FAINT, FLOATING, REGIONS, Element, Page

# A flaw returns the spoiled element and the edit that mends it, or None where it doesn't apply.
Spoiled = tuple[Element, Edit] | None

FLAWS_AT_LEVEL = (1, 2, 3, 5, 5)
_COST = (0.1, 0.3)
_TRIES = 24


def _misplaced(page: Page, element: Element, rng: random.Random) -> Spoiled:
    for place in page.brief.places if page.brief else ():
        if place.id == element.id:
            moved = tools.anchor(page, element, rng.choice(list(REGIONS)))[0]
            return moved, Edit("anchor", element.id, place.region)
    return None


def _unaligned(page: Page, element: Element, rng: random.Random) -> Spoiled:
    if element.kind == "badge":
        return None  # A round thing has no edge to look out of line by.
    box = element.box.shifted(rng.choice((-1, 1)) * rng.uniform(40, 70), 0)
    return element.placed(box), Edit("align", element.id)


def _weak(page: Page, element: Element, rng: random.Random) -> Spoiled:
    return replace(element, emphasis=FAINT), Edit("promote", element.id)


def _small(page: Page, element: Element, rng: random.Random) -> Spoiled:
    scale = rng.uniform(0.45, 0.6)
    return tools.scaled(page, element, scale, scale), Edit("resize", element.id, "bigger")


def _big(page: Page, element: Element, rng: random.Random) -> Spoiled:
    scale = rng.uniform(2.1, 2.6) if element.kind == "badge" else rng.uniform(1.65, 2.1)
    return tools.scaled(page, element, scale, scale), Edit("resize", element.id, "smaller")


def _hidden(page: Page, element: Element, rng: random.Random) -> Spoiled:
    if element.kind not in FLOATING:
        return None
    return replace(element, z=-1), Edit("swap_z", element.id)


def _stretched(page: Page, element: Element, rng: random.Random) -> Spoiled:
    stretch = rng.uniform(1.3, 1.45) ** rng.choice((-1, 1))
    return tools.scaled(page, element, stretch, 1 / stretch), Edit("snap", element.id)


def _outside(page: Page, element: Element, rng: random.Random) -> Spoiled:
    way = math.copysign(rng.uniform(30, 50), element.box.middle - page.height / 2)
    return element.placed(element.box.shifted(0, way)), Edit("snap", element.id)


def _scattered(page: Page, element: Element, rng: random.Random) -> Spoiled:
    if not element.group or page.groups[element.group][0] is element:
        return None
    moved = tools.anchor(page, element, rng.choice(list(REGIONS)))[0]
    if any(o.box.shared(moved.box) for o in page.elements if o.id not in (element.id, "hero")):
        return None
    return moved, Edit("reflow", element.group, "stack")


def _uneven(page: Page, element: Element, rng: random.Random) -> Spoiled:
    if not element.group or element not in page.groups[element.group][1:-1]:
        return None
    box = element.box.shifted(0, rng.choice((-1, 1)) * rng.uniform(12, 16))
    return element.placed(box), Edit("distribute", element.group)


_BASIC = (_misplaced, _unaligned, _weak, _small, _big, _hidden)
_ALL = (*_BASIC, _misplaced, _stretched, _outside, _scattered, _uneven)


def _spoil(
    page: Page,
    flaw: Callable[[Page, Element, random.Random], Spoiled],
    sound: list[Element],
    rng: random.Random,
) -> Element | None:
    """Spoil one of the sound elements, so that it costs a fair share and can be mended."""
    before = assess(page).quality
    # A flaw in an important element is the plainest to see.
    weights = [1 + element.importance for element in sound]
    for _ in range(_TRIES):
        spoiled = flaw(page, rng.choices(sound, weights)[0], rng)
        if spoiled is None:
            continue
        element, mend = spoiled
        if flaw is not _outside and element.box.beyond(page.frame(element)) > 0.5:
            continue
        worse = page.changed([element])
        cost = 1 - assess(worse).quality / before
        mended = attempt(worse, mend) if _COST[0] <= cost <= _COST[1] else None
        if mended and assess(mended).quality > 0.97 * before:
            return element
    return None


@lru_cache(maxsize=4096)
def flawed_page(family: str, level: int, seed: int, unseen: bool) -> Page:
    """Return a problem's starting page, as a pure function of the arguments."""
    rng = random.Random(seed)
    flaws = _ALL if level else _BASIC
    flaw = rng.choice(flaws)
    while True:
        page = good_page(family, rng, unseen, keep_out=level > 0)
        sound = list(page.elements)
        for _ in range(_TRIES):
            if element := _spoil(page, flaw, sound, rng):
                page = page.changed([element])
                sound = [other for other in sound if other.id != element.id]
                if len(page.elements) - len(sound) == FLAWS_AT_LEVEL[level]:
                    return page
            elif level == 0:
                break  # Another page, not another flaw, so that the kinds keep equal shares.
            flaw = rng.choice(flaws)
