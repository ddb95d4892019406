"""Twelve metrics, and the quality that they make together.

Each metric finds faults, and a fault blames an element. A metric is the product of
(1 - severity) over its faults; quality is the product of (1 - weight * (1 - metric)). So a
weight is the share of quality lost when its metric is 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple

from kit.tasks.layout.page import FAINT, FLOATING, GAP, LOUD, SIDES, Element, Page, offset_from_line

_BASE = {
    "overlap": 0.8,
    "alignment": 0.36,
    "spacing": 0.28,
    "balance": 0.12,
    "hierarchy": 0.38,
    "grouping": 0.3,
    "reading_order": 0.12,
    "aspect_ratio": 0.3,
    "occupancy": 0.36,
    "text_fit": 0.7,
    "negative_space": 0.12,
    "brief": 0.36,
}
# Overlap and text fit (legibility) weigh so much that they gate the total.
WEIGHTS = {
    "poster": _BASE,
    "cover": _BASE | {"hierarchy": 0.42, "grouping": 0.36, "negative_space": 0.08},
    "flyer": _BASE | {"alignment": 0.4, "spacing": 0.32, "reading_order": 0.18, "balance": 0.08},
    "page": _BASE | {"alignment": 0.5, "spacing": 0.15},
}


class Fault(NamedTuple):
    """One thing wrong. `detail` is the other element, or the region, that the flaw concerns."""

    flaw: str
    element: str
    severity: float
    detail: str = ""


@dataclass(frozen=True)
class Report:
    """A page's quality, its metrics, and each fault with the share of quality that it costs."""

    quality: float
    metrics: Mapping[str, float]
    faults: tuple[tuple[float, Fault], ...]


Pair = tuple[Element, Element, float]  # the lower, the upper, and the gap between them
Faults = Iterator[Fault]


def _ramp(value: float, harmless: float, worst: float) -> float:
    return 0.0 if value <= harmless else min(1.0, (value - harmless) / (worst - harmless))


def _layered(a: Element, b: Element) -> bool:
    """Say whether these are a picture and something made to lie on one."""
    return (a.kind == "image" and b.kind in FLOATING) or (b.kind == "image" and a.kind in FLOATING)


def _lesser(a: Element, b: Element) -> tuple[Element, Element]:
    return (a, b) if a.box.area <= b.box.area else (b, a)


def _near_pairs(page: Page) -> list[Pair]:
    """Return the pairs that overlap or nearly touch, which three metrics share."""
    ordered = sorted(page.elements, key=lambda element: element.z)
    edges = [(e, e.box.x, e.box.y, e.box.right, e.box.bottom) for e in ordered]
    return [
        (a, b, gap)
        for (a, ax, ay, ar, ab), (b, bx, by, br, bb) in combinations(edges, 2)
        if (gap := max(bx - ar, ax - br, by - ab, ay - bb)) < GAP
    ]


def _overlap(page: Page, pairs: list[Pair]) -> Faults:
    for a, b, gap in pairs:
        if gap < 0 and not _layered(a, b):
            small, large = _lesser(a, b)
            share = small.box.shared(large.box) / small.box.area
            # Boxes traced from a real page often share a sliver where their contents don't.
            depth = 1.0 if page.guides else _ramp(-gap, 2, 10)
            yield Fault("overlaps", small.id, 0.45 * depth * math.sqrt(share), large.id)


def _alignment(page: Page, pairs: list[Pair]) -> Faults:
    if page.guides:
        for element in page.elements:
            offset = abs(offset_from_line(page, element, element.side))
            if offset > 1:
                yield Fault("unaligned", element.id, 0.5 * _ramp(offset, 1, 40))
        return
    offsets: dict[str, float] = {}
    boxes = [("", page.content), *((element.id, element.box) for element in page.elements)]
    for side in SIDES:
        for (a, one), (b, other) in pairwise(sorted((box.edge(side), n) for n, box in boxes)):
            for name in (one, other):
                offsets[name] = min(offsets.get(name, math.inf), b - a)
    # Without a grid some edge is always near by chance, so a near miss counts in full.
    most = min(0.5, 2 / len(page.elements))
    for element in page.elements:
        yield Fault("unaligned", element.id, most * _ramp(offsets[element.id], 0.5, 8))


def _spacing(page: Page, pairs: list[Pair]) -> Faults:
    for a, b, gap in pairs:
        if gap < 8 and (page.guides or gap < -4) and not _layered(a, b):
            small, large = _lesser(a, b)
            yield Fault("crowds", small.id, 0.12 * _ramp(8 - gap, 0, 8), large.id)
    canvas, content = page.canvas, page.content
    for element in page.elements:
        beyond = element.box.beyond(canvas if element.kind == "image" else content)
        if beyond:
            yield Fault("outside", element.id, 0.55 * _ramp(beyond, 1, 30))
    for name, members in page.groups.items():
        if len(members) > 2:
            gaps = [a.box.gap(b.box) for a, b in pairwise(members)]
            # A member that is far away is the grouping metric's concern.
            near = 1 - _ramp(max(gaps), 2.5 * GAP, 8 * GAP)
            yield Fault("uneven", name, 0.45 * near * _ramp(max(gaps) - min(gaps), 4, 30))


def _balance(page: Page, pairs: list[Pair]) -> Faults:
    boxes = [element.box for element in page.elements]
    total = sum(w * h for _, _, w, h in boxes)
    dx = sum(w * h * (x + w / 2) for x, _, w, h in boxes) / total / page.width - 0.5
    dy = sum(w * h * (y + h / 2) for _, y, w, h in boxes) / total / page.height - 0.5
    yield Fault("lopsided", "the page", _ramp(math.hypot(dx, dy), 0.15, 0.38))


def _hierarchy(page: Page, pairs: list[Pair]) -> Faults:
    top = max(page.elements, key=lambda element: element.importance)
    for element in page.elements:
        if element.emphasis == FAINT:
            yield Fault("weak", element.id, 0.4 + 0.04 * min(3, element.importance))
        elif element.emphasis == LOUD:
            yield Fault("loud", element.id, 0.05)
        if element.kind == "text" and element.text and top.kind == "heading" and top.text:
            rivalry = _ramp(element.type_size / top.type_size, 0.8, 1.4)
            yield Fault("rivals", element.id, 0.3 * rivalry, top.id)


def _grouping(page: Page, pairs: list[Pair]) -> Faults:
    for name, members in page.groups.items():
        for a, b in pairwise(members):
            apart = 0.5 * _ramp(a.box.gap(b.box), 2 * GAP, 8 * GAP)
            yield Fault("scattered", name, max(apart, 0.3 * (a.side != b.side)), b.id)


def _reading_order(page: Page, pairs: list[Pair]) -> Faults:
    read = sorted((e for e in page.elements if e.order), key=lambda element: element.order or 0)
    for first, second in pairwise(read):
        if second.box.x < first.box.right:
            early = _ramp(first.box.y - second.box.y, 0, 40)
            yield Fault("early", second.id, 0.5 * early, first.id)


def _aspect_ratio(page: Page, pairs: list[Pair]) -> Faults:
    for element in page.elements:
        shape = element.box.w / element.box.h
        if element.ratio:
            stretch = abs(math.log(shape / element.ratio))
            yield Fault("stretched", element.id, 0.55 * _ramp(stretch, 0.03, 0.5))
        elif element.kind == "image":
            yield Fault("thin", element.id, 0.3 * _ramp(abs(math.log(shape)), 1.4, 2.5))


def _occupancy(page: Page, pairs: list[Pair]) -> Faults:
    for element in page.elements:
        least, most = element.limits
        size = element.box.size
        if size < least:
            yield Fault("small", element.id, 0.5 * _ramp(least / size, 1, 1.3))
        elif size > most:
            yield Fault("big", element.id, 0.5 * _ramp(size / most, 1, 1.3))
    yield Fault("bare", "the page", _ramp(white_space(page), 0.75, 1))


def _text_fit(page: Page, pairs: list[Pair]) -> Faults:
    for lower, upper, gap in pairs:
        if gap < 0 and upper.kind == "image" and lower.kind != "image":
            covered = lower.box.shared(upper.box) / lower.box.area
            yield Fault("hidden", lower.id, 0.28 * _ramp(covered, 0, 0.6), upper.id)
    for element in page.elements:
        if element.text and element.kind in ("heading", "text"):
            yield Fault("small", element.id, 0.15 * _ramp(-element.type_size, -13, -5))


def white_space(page: Page) -> float:
    """Return the share of the page that is left over after every element's area."""
    return max(0.0, 1 - sum(e.box.area for e in page.elements) / (page.width * page.height))


def _negative_space(page: Page, pairs: list[Pair]) -> Faults:
    reached, hole = page.margin, 0.0
    for box in sorted((e.box for e in page.elements), key=lambda box: box.y):
        hole, reached = max(hole, box.y - reached), max(reached, box.bottom)
    hole = max(hole, page.content.bottom - reached)
    yield Fault("gaping", "the page", 0.6 * _ramp(hole / page.height, 0.1, 0.4))
    wanted = page.brief.white_space if page.brief else 0.2
    yield Fault("cramped", "the page", 0.6 * _ramp(wanted - white_space(page), 0.06, 0.3))


def _brief(page: Page, pairs: list[Pair]) -> Faults:
    boxes = {element.id: element.box for element in page.elements}
    content = page.content
    for place in page.brief.places if page.brief else ():
        box, (x, y, w, h) = boxes[place.id], content.region(place.region)
        dx = max(0.0, abs(box.edge("center") - x - w / 2) - w / 2)
        dy = max(0.0, abs(box.middle - y - h / 2) - h / 2)
        away = math.hypot(dx, dy)
        # Steep near the region, and still sloping far from it so that coming closer pays.
        severity = 0.45 * _ramp(away, 10, 90) + 0.1 * _ramp(away, 90, 600)
        yield Fault("misplaced", place.id, severity, place.region)


_METRICS: dict[str, Callable[[Page, list[Pair]], Faults]] = {
    "overlap": _overlap,
    "alignment": _alignment,
    "spacing": _spacing,
    "balance": _balance,
    "hierarchy": _hierarchy,
    "grouping": _grouping,
    "reading_order": _reading_order,
    "aspect_ratio": _aspect_ratio,
    "occupancy": _occupancy,
    "text_fit": _text_fit,
    "negative_space": _negative_space,
    "brief": _brief,
}


def assess(page: Page) -> Report:
    """Score a page. Fit to the brief is left out when it has none."""
    weights, pairs = WEIGHTS[page.family], _near_pairs(page)
    quality, metrics, faults = 1.0, {}, []
    for name, find in _METRICS.items():
        if name == "brief" and page.brief is None:
            continue
        value = 1.0
        for fault in find(page, pairs):
            if fault.severity > 0:
                value *= 1 - fault.severity
                faults.append((weights[name] * fault.severity, fault))
        metrics[name] = value
        quality *= 1 - weights[name] * (1 - value)
    return Report(quality, metrics, tuple(sorted(faults, reverse=True)))
