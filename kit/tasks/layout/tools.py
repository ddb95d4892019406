"""What each edit does. A tool returns the elements that it changed."""

from __future__ import annotations

import math
from dataclasses import replace

from kit.tasks.layout.page import (
    FLOATING,
    GAP,
    LOUD,
    REGIONS,
    SIDES,
    Box,
    Element,
    Page,
    offset_from_line,
)

MOVES = {"up": (0, -20), "down": (0, 20), "left": (-20, 0), "right": (20, 0)}
RESIZES = {
    "bigger": (1.1, 1.1),
    "smaller": (1 / 1.1, 1 / 1.1),
    "wider": (1.1, 1 / 1.1),
    "taller": (1 / 1.1, 1.1),
}
TEMPLATES = {"flush": "left", "centered": "center", "ragged": "right"}
_GRID = 10


class Refused(Exception):
    """An edit breaks a hard rule. The message goes into the next prompt."""


def move(page: Page, element: Element, direction: str) -> list[Element]:
    return [element.placed(element.box.shifted(*MOVES[direction]))]


def align(page: Page, element: Element, side: str) -> list[Element]:
    """Slide to the nearest column, by the given side or else by the element's own."""
    shift = offset_from_line(page, element, side or element.side)
    aligned = element.placed(element.box.shifted(shift, 0))
    return [replace(aligned, side=side) if side and element.side else aligned]


def anchor(page: Page, element: Element, region: str) -> list[Element]:
    """Go to the slot that the brief keeps in a region, or else to its clearest spot."""
    frame = page.frame(element)
    for place in page.brief.places if page.brief else ():
        if (place.id, place.region) == (element.id, region) and place.slot:
            return [
                replace(element, box=element.box.at(*place.slot).inside(frame), side=place.slot[0])
            ]
    column, row = REGIONS[region]
    side, area = list(SIDES)[column], page.content.region(region)
    if element.box.w > page.content.w:
        side, area = "center", area._replace(x=page.margin, w=page.content.w)
    obstacles = [
        other.box
        for other in page.elements
        if other.id != element.id and not (other.kind == "image" and element.kind in FLOATING)
    ]
    slack = max(0.0, area.h - element.box.h)
    shares = sorted((0, 0.25, 0.5, 0.75, 1), key=lambda share: abs(share - row / 2))
    spots = [
        element.box.at(side, area.edge(side), area.middle + (share - 0.5) * slack).inside(frame)
        for share in shares
    ]
    box = min(spots, key=lambda spot: sum(map(spot.shared, obstacles)))
    return [replace(element, box=box, side=element.side and side)]


def scaled(page: Page, element: Element, across: float, down: float) -> Element:
    """Scale an element. Its aligned edge stays put, and it grows towards the free space."""
    box, frame, side = element.box, page.frame(element), element.side or "left"
    room = frame.h - box.h
    pivot = min(1.0, max(0.0, (box.y - frame.y) / room)) if room > 0 else 0.5
    w, h = box.w * across, box.h * down
    return element.placed(Box(box.x + SIDES[side] * (box.w - w), box.y + pivot * (box.h - h), w, h))


def resize(page: Page, element: Element, way: str) -> list[Element]:
    """Change size by a tenth, or from outside the size limits to the middle of them."""
    across, down = RESIZES[way]
    if across != down and element.ratio:
        raise Refused(f"{element.id} has a locked ratio")
    (least, most), size = element.limits, element.box.size
    if (way == "bigger" and size < least) or (way == "smaller" and size > most):
        across = down = math.sqrt(least * most) / size
    return [scaled(page, element, across, down)]


def snap(page: Page, element: Element, _: str) -> list[Element]:
    """Restore a locked ratio, and settle on the grid inside the margins."""
    if element.ratio:
        stretch = math.sqrt(element.ratio * element.box.h / element.box.w)
        element = scaled(page, element, stretch, 1 / stretch)
    box = element.box
    edge = box.edge(element.side or "left")
    box = box.shifted(-math.remainder(edge, _GRID), -math.remainder(box.y, _GRID))
    return [element.placed(box.inside(page.frame(element)))]


def swap_z(page: Page, element: Element, _: str) -> list[Element]:
    """Come in front of whatever covers the element, or else go behind what it covers."""
    stack = sorted(page.elements, key=lambda other: other.z)
    touching = [other for other in stack if other.box.shared(element.box)]
    if len(touching) < 2:
        return []
    on_top = touching[-1].id == element.id
    return [replace(element, z=touching[0].z - 1 if on_top else touching[-1].z + 1)]


def promote(page: Page, element: Element, _: str) -> list[Element]:
    """Raise the emphasis: faint becomes normal, and normal becomes loud."""
    return [replace(element, emphasis=min(LOUD, element.emphasis + 1))]


def reflow(page: Page, members: list[Element], way: str) -> list[Element]:
    """Set a group's members below, or beside, its leader."""
    leader = members[0]
    side, last, flowed = leader.side or "left", leader.box, []
    for member in members[1:]:
        box = member.box
        if way == "stack":
            last = box.at(side, leader.box.edge(side), last.bottom + GAP + box.h / 2)
        elif side == "right":
            last = box.at("right", last.x - GAP, leader.box.middle)
        else:
            last = box.at("left", last.right + GAP, leader.box.middle)
        flowed.append(replace(member, box=last, side=leader.side))
    return flowed


def distribute(page: Page, members: list[Element], _: str) -> list[Element]:
    """Even out the gaps between a group's first and last members, along its longer spread."""
    if len(members) < 3:
        raise Refused("distribute needs a group of three")
    xs, ys = [m.box.edge("center") for m in members], [m.box.middle for m in members]
    axis = int(max(ys) - min(ys) >= min(m.box.h for m in members) or max(xs) == min(xs))
    ordered = sorted(members, key=lambda member: member.box[axis])
    at, last = ordered[0].box[axis], ordered[-1].box
    span = last[axis] + last[axis + 2] - at
    gap = (span - sum(member.box[axis + 2] for member in ordered)) / (len(ordered) - 1)
    spread = []
    for member in ordered:
        spread.append(member.placed(member.box._replace(**{"xy"[axis]: at})))
        at += member.box[axis + 2] + gap
    return spread


def apply_template(page: Page, side: str, _: str) -> list[Element]:
    """Set everything but overlays in one evenly spaced column, keeping sizes and order."""
    pictures = [element.box for element in page.elements if element.kind == "image"]
    column = sorted(
        (
            element
            for element in page.elements
            if element.kind not in FLOATING or not any(map(element.box.shared, pictures))
        ),
        key=lambda element: element.box.y,
    )
    content = page.content
    spare = content.h - sum(element.box.h for element in column)
    if spare < 0:
        raise Refused("the elements don't fit in one column")
    y, placed = content.y, []
    for element in column:
        by = side if element.box.w <= content.w else "center"
        box = element.box.at(by, content.edge(by), y + element.box.h / 2)
        placed.append(replace(element, box=box, side=element.side and by))
        y += box.h + spare / max(1, len(column) - 1)
    return placed
