"""Make a generated page more like one that a person brings, so that training covers those too.

People's pages have other names for their elements, in any order, and often few of them and no
brief. A model that has only seen the generated names recites those, whatever the page holds.
"""

from __future__ import annotations

import random
from dataclasses import replace
from functools import lru_cache

from kit.tasks.layout import critic
from kit.tasks.layout.metrics import assess
from kit.tasks.layout.page import Page

_NAMES = {
    "heading": ("title", "heading", "headline", "header", "name"),
    "text": ("text", "body", "caption", "date", "tagline"),
    "image": ("image", "photo", "picture", "figure", "art"),
    "button": ("button", "link", "action", "signup"),
    "logo": ("logo", "brand", "icon", "mark"),
    "badge": ("badge", "sticker", "stamp", "offer"),
}
_DROPPED = 0.6  # the chance that a minor element is left out


@lru_cache(maxsize=4096)
def varied(page: Page, seed: int) -> Page:
    """Return a page with the same flaw, and with whatever it can lose without gaining another."""
    rng, note = random.Random(seed), critic.note(assess(page))

    def unless_it_changes_the_flaw(simpler: Page) -> Page:
        return simpler if critic.note(assess(simpler)) == note else page

    page = unless_it_changes_the_flaw(replace(page, brief=None))
    for minor in [e.id for e in page.elements if e.importance < 2 and rng.random() < _DROPPED]:
        page = unless_it_changes_the_flaw(_without(page, minor))
    return _renamed(page, rng)


def _without(page: Page, id_: str) -> Page:
    places = tuple(place for place in page.brief.places if place.id != id_) if page.brief else ()
    return replace(
        page,
        elements=tuple(element for element in page.elements if element.id != id_),
        brief=page.brief and replace(page.brief, places=places),
    )


def _renamed(page: Page, rng: random.Random) -> Page:
    names = {element.id: element.id for element in page.elements}
    for element in page.elements:
        free = [name for name in _NAMES.get(element.kind, ()) if name not in names.values()]
        names[element.id] = rng.choice([element.id, *free])
    elements = [replace(element, id=names[element.id]) for element in page.elements]
    # A group's first member leads it, so the members keep their order.
    loose = [element for element in elements if not element.group]
    elements = [element for element in elements if element.group]
    for element in loose:
        elements.insert(rng.randint(0, len(elements)), element)
    places = tuple(replace(p, id=names[p.id]) for p in page.brief.places) if page.brief else ()
    return replace(
        page, elements=tuple(elements), brief=page.brief and replace(page.brief, places=places)
    )
