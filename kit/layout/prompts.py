"""What a model reads. Constant text is in the system message, which prompts share."""

from __future__ import annotations

import math
from collections.abc import Container

from kit.layout import critic
from kit.layout.metrics import Report
from kit.layout.page import FAINT, LOUD, Element, Page
from kit.types import Message

_SYSTEM = (
    "Fix the layout. Reply with one edit: anchor ID REGION, align ID, resize ID bigger|smaller, "
    "promote ID, swap_z ID, snap ID, move ID up|down|left|right, reflow GROUP stack|row, "
    "distribute GROUP, apply_template flush|centered|ragged, finalize."
)
_LAST_LEVEL = 3


def messages(
    page: Page, report: Report, level: int, refusal: str = "", tried: Container[str] = ()
) -> list[Message]:
    """Describe a page by regions at level 0 and by boxes later. The last level has no note.

    `tried` has the targets of the episode's earlier edits: a prompt is all that a model remembers.
    """
    lines = []
    if brief := page.brief:
        lines.append(f"Brief: {brief.style} {page.family} to {brief.goal}.")
    if level == 0:
        regions = (f"{e.id} {page.region_of(e.box)}" for e in page.elements)
        lines.append(f"Page: {', '.join(regions)}.")
    else:
        lines += _in_detail(page, tried)
    if refusal:
        lines.append(f"Refused: {refusal}.")
    lines.append(f"Phase: {critic.phase(report)}.")
    if level < _LAST_LEVEL:
        lines.append(f"Critic: {critic.note(report)}")
    return [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": "\n".join(lines)}]


def _in_detail(page: Page, tried: Container[str]) -> list[str]:
    lines = []
    if page.brief and page.brief.keep_out:
        lines.append(f"Keep {page.brief.keep_out} clear.")
    lines.append(f"Page {page.width / 10:.0f} by {page.height / 10:.0f}, region side x y w h:")
    lines += [_line(page, element, element.id in tried) for element in page.elements]
    for name, members in page.groups.items():
        label = "Tried group" if name in tried else "Group"
        lines.append(f"{label} {name}: {' '.join(member.id for member in members)}")
    return lines


def _line(page: Page, element: Element, tried: bool) -> str:
    """Give what a viewer would see that a box doesn't show, then its place in tens of units.

    A small model can copy the word after a mark, if it is spelled in the tokens that a reply needs,
    so an id follows its marks and a space. What is misplaced or out of line is left to the model.
    """
    box, (least, most) = element.box, element.limits
    marks = {
        "tried": tried,
        "faint": element.emphasis == FAINT,
        "loud": element.emphasis == LOUD,
        "behind": any(o.z > element.z and o.box.shared(box) for o in page.elements)
        and element.kind != "image",
        "undersize": box.size < least,
        "oversize": box.size > most,
        "distorted": not math.isclose(box.w / box.h, element.ratio or box.w / box.h, rel_tol=0.05),
    }
    name = " ".join([*(mark for mark in marks if marks[mark]), element.id])
    places = page.brief.places if page.brief else ()
    wants = "".join(f" wants {place.region}," for place in places if place.id == element.id)
    side = element.side or "left"
    numbers = " ".join(str(round(value / 10)) for value in (box.edge(side), *box[1:]))
    return f" {name}{wants} in {page.region_of(box)} {side} {numbers}"
