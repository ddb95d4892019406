"""Pages, their elements and briefs, and the one table of regions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

# An element's side is the edge that it is aligned by, as a share of its width.
SIDES = {"left": 0.0, "center": 0.5, "right": 1.0}

# Each region's column and row among the thirds of the area inside the margins.
REGIONS = {
    "upper_left": (0, 0),
    "top": (1, 0),
    "upper_right": (2, 0),
    "left": (0, 1),
    "center": (1, 1),
    "right": (2, 1),
    "lower_left": (0, 2),
    "bottom": (1, 2),
    "lower_right": (2, 2),
}

# These kinds bring their own background, so they may lie on top of a picture.
FLOATING = frozenset({"button", "badge", "logo", "barcode", "label"})

FAINT, NORMAL, LOUD = 0, 1, 2
LEADING = 1.15
GAP = 14.0


class Box(NamedTuple):
    x: float
    y: float
    w: float
    h: float

    @property
    def right(self) -> float:
        return self.x + self.w

    @property
    def bottom(self) -> float:
        return self.y + self.h

    @property
    def middle(self) -> float:
        return self.y + self.h / 2

    @property
    def area(self) -> float:
        return self.w * self.h

    @property
    def size(self) -> float:
        """The side of a square of the same area."""
        return math.sqrt(self.w * self.h)

    def edge(self, side: str) -> float:
        return self.x + SIDES[side] * self.w

    def at(self, side: str, edge: float, middle: float) -> Box:
        """Return the box with its `side` at `edge` and its vertical middle at `middle`."""
        return Box(edge - SIDES[side] * self.w, middle - self.h / 2, self.w, self.h)

    def region(self, name: str) -> Box:
        column, row = REGIONS[name]
        x, y, w, h = self
        return Box(x + column * w / 3, y + row * h / 3, w / 3, h / 3)

    def shifted(self, dx: float, dy: float) -> Box:
        return Box(self.x + dx, self.y + dy, self.w, self.h)

    def shared(self, other: Box) -> float:
        """Return the area that both boxes cover."""
        w = min(self.right, other.right) - max(self.x, other.x)
        h = min(self.bottom, other.bottom) - max(self.y, other.y)
        return w * h if w > 0 and h > 0 else 0.0

    def gap(self, other: Box) -> float:
        """Return the clear distance between the boxes; it is negative when they overlap."""
        return max(
            other.x - self.right, self.x - other.right, other.y - self.bottom, self.y - other.bottom
        )

    def beyond(self, frame: Box) -> float:
        """Return how far the box sticks out of `frame`."""
        (x, y, w, h), (left, top, wide, tall) = self, frame
        return max(0.0, left - x, top - y, x + w - (left + wide), y + h - (top + tall))

    def inside(self, frame: Box) -> Box:
        """Return the box moved the least way into `frame`."""
        x = max(frame.x, min(self.x, frame.right - self.w))
        y = max(frame.y, min(self.y, frame.bottom - self.h))
        return Box(x, y, self.w, self.h)


@dataclass(frozen=True, slots=True)
class Element:
    """One thing on a page.

    `limits` bound `box.size`, `ratio` locks width over height, and `order` is the place in the
    reading order, from 1. An element without a `side` may line up by any of its three.
    """

    id: str
    kind: str
    box: Box
    z: int = 0
    importance: int = 1
    group: str | None = None
    order: int | None = None
    text: str = ""
    limits: tuple[float, float] = (0.0, math.inf)
    ratio: float | None = None
    side: str | None = None
    emphasis: int = NORMAL

    def placed(self, box: Box) -> Element:
        return replace(self, box=box)

    @property
    def type_size(self) -> float:
        """The size of the type that fills the box."""
        return self.box.h / (self.text.count("\n") + 1) / LEADING


@dataclass(frozen=True, slots=True)
class Place:
    """The region that a brief wants an element in, and the slot kept for it there.

    A slot is a side, where that side goes, and where the vertical middle goes.
    """

    id: str
    region: str
    slot: tuple[str, float, float] | None = None


@dataclass(frozen=True, slots=True)
class Brief:
    style: str
    goal: str
    places: tuple[Place, ...]
    white_space: float
    keep_out: str | None = None


@dataclass(frozen=True, slots=True)
class Look:
    """What only the picture needs: colours, type and the illustration."""

    paper: str = "#ffffff"
    ink: str = "#22252b"
    accent: str = "#c8452d"
    second: str = "#35618f"
    light: str = "#f0d9b5"
    font: str = "sans-serif"
    scene: str = "hills"
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Page:
    """A page. `guides` are the columns of its grid, each a side and a position.

    A page read from a file was enlarged by `scale`.
    """

    family: str
    elements: tuple[Element, ...]
    brief: Brief | None = None
    width: float = 600.0
    height: float = 800.0
    margin: float = 40.0
    guides: tuple[tuple[str, float], ...] = ()
    look: Look = Look()
    name: str = ""
    scale: float = 1.0

    @property
    def canvas(self) -> Box:
        return Box(0.0, 0.0, self.width, self.height)

    @property
    def content(self) -> Box:
        margin = self.margin
        return Box(margin, margin, self.width - 2 * margin, self.height - 2 * margin)

    @property
    def groups(self) -> dict[str, list[Element]]:
        """Each group's members, its leader first."""
        groups: dict[str, list[Element]] = {}
        for element in self.elements:
            if element.group:
                groups.setdefault(element.group, []).append(element)
        return groups

    def frame(self, element: Element) -> Box:
        """Return where an element may go. Only pictures bleed past the margins."""
        return self.canvas if element.kind == "image" else self.content

    def region_of(self, box: Box) -> str:
        """Return the region that holds a box's centre."""
        x, y, w, h = self.content
        column = min(2, max(0, int(3 * (box.edge("center") - x) / w)))
        row = min(2, max(0, int(3 * (box.middle - y) / h)))
        return list(REGIONS)[3 * row + column]

    def changed(self, elements: Iterable[Element]) -> Page:
        """Return the page with these elements in place of their namesakes."""
        new = {element.id: element for element in elements}
        return replace(self, elements=tuple(new.get(old.id, old) for old in self.elements))


def offset_from_line(page: Page, element: Element, side: str | None) -> float:
    """Return the shift to the nearest column: a guide, or without guides another's edge."""
    box = element.box
    if page.guides and side:
        edge = box.edge(side)
        shifts = [at - edge for name, at in page.guides if name == side]
    else:
        others = [other.box for other in page.elements if other.id != element.id]
        sides = [side] if side else SIDES
        shifts = [b.edge(s) - box.edge(s) for s in sides for b in (*others, page.content)]
    return min(shifts, key=abs)


def text_width(line: str) -> float:
    """Estimate a line's width in units of the type size."""
    return sum(_WIDTHS.get(char, 0.7 if char.isupper() else 0.56) for char in line)


_WIDTHS = (
    dict.fromkeys("iljI.,'!:· ", 0.28) | dict.fromkeys("ftr-", 0.36) | dict.fromkeys("mwMW%", 0.88)
)
