"""What a model reads. Constant text is in the system message, which prompts share."""

from __future__ import annotations

import math
from collections.abc import Container

from kit.tasks.layout import critic
from kit.tasks.layout.metrics import Report
from kit.tasks.layout.page import FAINT, LOUD, Element, Page
from kit.types import Message

_SYSTEM = (
    "Fix the layout. Reply with one edit: anchor ID REGION, align ID, resize ID bigger|smaller, "
    "promote ID, swap_z ID, snap ID, move ID up|down|left|right, reflow GROUP stack|row, "
    "distribute GROUP, apply_template flush|centered|ragged, finalize."
)
NO_NOTE_LEVEL, UNMARKED_LEVEL = 3, 4


def messages(
    page: Page, report: Report, level: int, refusal: str = "", touched: Container[str] = ()
) -> list[Message]:
    """Describe a page: by regions at level 0, by boxes and marks later, and last by boxes alone.

    `touched` has the targets of earlier edits: a prompt is all that a model remembers.
    """
    lines = []
    if (brief := page.brief) and level < UNMARKED_LEVEL:
        lines.append(f"Brief: {brief.style} {page.family} to {brief.goal}.")
    if level == 0:
        regions = (f"{e.id} {page.region_of(e.box)}" for e in page.elements)
        lines.append(f"Page: {', '.join(regions)}.")
    else:
        lines += _marked(page, touched) if level < UNMARKED_LEVEL else _unmarked(page)
    if refusal:
        # A list of options would take a detailed prompt past its 350 tokens.
        lines.append(f"Refused: {'no such option' if level and '|' in refusal else refusal}.")
    if level < UNMARKED_LEVEL:
        lines.append(f"Phase: {critic.phase(report)}.")
    if level < NO_NOTE_LEVEL:
        lines.append(f"Critic: {critic.note(report)}")
    return [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": "\n".join(lines)}]


def marks(page: Page, element: Element) -> list[str]:
    """Return words for the flaws that a viewer sees, other than position and alignment."""
    box, (least, most) = element.box, element.limits
    pictures = (o for o in page.elements if o.kind == "image" and element.kind != "image")
    seen = {
        "faint": element.emphasis == FAINT,
        "loud": element.emphasis == LOUD,
        "behind": any(o.z > element.z and o.box.shared(box) for o in pictures),
        "undersize": box.size < least,
        "oversize": box.size > most,
        "distorted": not math.isclose(box.w / box.h, element.ratio or box.w / box.h, rel_tol=0.05),
    }
    return [mark for mark in seen if seen[mark]]


def _marked(page: Page, touched: Container[str]) -> list[str]:
    # A small model can copy the word that follows a mark, provided that it is spelled in the same
    # tokens as in a reply. So each name comes right after its marks, with a space before it. For
    # the same reason the elements that remain to be edited are marked, and not the edited ones.
    def name(target: str, *seen: str) -> str:
        fresh = () if target in touched else ("untouched",)
        return "".join(f" {word}" for word in (*fresh, *seen, target))

    lines = []
    if page.brief and page.brief.keep_out:
        lines.append(f"Keep {page.brief.keep_out} clear.")
    lines.append(f"Page {page.width / 10:.0f} by {page.height / 10:.0f}, region side x y w h:")
    lines += [f"{name(e.id, *marks(page, e))} {_place(page, e)}" for e in page.elements]
    for group, members in page.groups.items():
        lines.append(f"{name(group)} groups {' '.join(member.id for member in members)}")
    return lines


def _place(page: Page, element: Element) -> str:
    """Say where an element is wanted and where it is, in tens of units."""
    places = page.brief.places if page.brief else ()
    wants = "".join(f"wants {place.region} " for place in places if place.id == element.id)
    box, side = element.box, element.side or "left"
    numbers = " ".join(str(round(value / 10)) for value in (box.edge(side), *box[1:]))
    return f"{wants}in {page.region_of(box)} {side} {numbers}"


def _unmarked(page: Page) -> list[str]:
    """Give the facts from which each flaw can be worked out, in the same words whatever is wrong.

    The order of the lines is the stacking order. A letter before a number costs no token, because
    it shares one with the space.
    """
    columns = " ".join(map(str, sorted({round(at / 10) for _, at in page.guides})))
    area = _tens(y=page.content.y, h=page.content.h)
    clear = f", {page.brief.keep_out} clear" if page.brief and page.brief.keep_out else ""
    lines = [f"Area {area}, columns {columns}{clear}. Back to front"]
    regions = {place.id: f" {place.region}" for place in page.brief.places} if page.brief else {}
    for e in sorted(page.elements, key=lambda element: element.z):
        side = e.side or "left"
        box = _tens(**{side: e.box.edge(side)}, y=e.box.y, w=e.box.w, h=e.box.h)
        wanted = f"wants{regions.get(e.id, '')} {_wanted_size(e)}"
        lines.append(f" {e.id} {box} ink{e.emphasis} {wanted}")
    for group, members in page.groups.items():
        lines.append(f" {group} groups {' '.join(member.id for member in members)}")
    return lines


def _wanted_size(element: Element) -> str:
    """Describe the size in the middle of an element's limits, in its locked shape if it has one."""
    box, (least, most) = element.box, element.limits
    size = math.sqrt(least * most) if least else box.size
    stretch = math.sqrt(element.ratio or box.w / box.h)
    return _tens(w=size * stretch, h=size / stretch)


def _tens(**lengths: float) -> str:
    return " ".join(f"{name}{round(length / 10)}" for name, length in lengths.items())
