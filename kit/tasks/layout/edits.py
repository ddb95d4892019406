"""Read an edit, apply it under the hard rules, and list the edits that a page allows."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import NamedTuple

from kit.tasks.layout import tools
from kit.tasks.layout.page import REGIONS, SIDES, Element, Page
from kit.tasks.layout.tools import Refused


class Edit(NamedTuple):
    verb: str
    target: str = ""
    option: str = ""

    def __str__(self) -> str:
        return " ".join(word for word in self if word)


class _Verb(NamedTuple):
    target: str
    options: tuple[str, ...]
    tool: Callable[..., list[Element]]


# Where edits tie, search takes the first, so the narrower tools come first.
VERBS = {
    "align": _Verb("element", ("", *SIDES), tools.align),
    "promote": _Verb("element", ("",), tools.promote),
    "swap_z": _Verb("element", ("",), tools.swap_z),
    "resize": _Verb("element", tuple(tools.RESIZES), tools.resize),
    "snap": _Verb("element", ("",), tools.snap),
    "distribute": _Verb("group", ("",), tools.distribute),
    "anchor": _Verb("element", tuple(REGIONS), tools.anchor),
    "reflow": _Verb("group", ("stack", "row"), tools.reflow),
    "move": _Verb("element", tuple(tools.MOVES), tools.move),
    "apply_template": _Verb("template", ("",), tools.apply_template),
    "finalize": _Verb("", ("",), lambda *_: []),
}
FINALIZE = Edit("finalize")

_LONGEST_REPLY = 400
_VERB_KEYS = ("verb", "action", "edit")
_TARGET_KEYS = ("target", "element", "id", "group", "template")


def parse(reply: str) -> Edit | None:
    """Read `anchor cta top`, or {"verb": "anchor", "target": "cta", "option": "top"}."""
    text = reply.strip().lower()
    if len(text) > _LONGEST_REPLY:
        return None
    words = _json_words(text) if text.startswith("{") else text.removesuffix(".").split()
    return Edit(*words) if 0 < len(words) <= 3 and words[0] in VERBS else None


def _json_words(text: str) -> list[str]:
    try:
        fields = {key: value for key, value in json.loads(text).items() if value}
    except ValueError:
        return []
    keys = sorted(fields, key=lambda key: (key not in _VERB_KEYS, key not in _TARGET_KEYS))
    return [str(fields[key]) for key in keys]


def _targets(page: Page, kind: str) -> dict[str, object]:
    if kind == "element":
        return {element.id: element for element in page.elements}
    if kind == "group":
        return dict(page.groups)
    return dict(tools.TEMPLATES) if kind == "template" else {"": None}


def apply(page: Page, edit: Edit) -> Page:
    """Return the page after an edit, or raise `Refused` with a reason that quotes no reply."""
    verb = VERBS[edit.verb]
    targets = _targets(page, verb.target)
    if edit.target not in targets:
        raise Refused(f"no such {verb.target}" if verb.target else "finalize takes no words")
    if edit.option not in verb.options:
        options = "|".join(filter(None, verb.options))
        raise Refused(f"{edit.verb} takes {options or 'one word'}")
    changed = verb.tool(page, targets[edit.target], edit.option)
    before = {element.id: element for element in page.elements}
    for element in changed:
        _check(page, before[element.id], element)
    return page.changed(changed) if changed else page


def _check(page: Page, old: Element, new: Element) -> None:
    """Refuse a change that breaks a hard rule. One that is broken already may get no worse."""
    frame = page.frame(new)
    if new.box.beyond(frame) > old.box.beyond(frame) + 0.5:
        raise Refused(f"{new.id} would cross the margin")
    least, most = new.limits
    if not min(least, old.box.size) - 0.01 <= new.box.size <= max(most, old.box.size) + 0.01:
        raise Refused(f"{new.id} would pass its size limit")
    clear = page.brief.keep_out if page.brief and new.kind != "image" else None
    if clear and page.region_of(new.box) == clear != page.region_of(old.box):
        raise Refused(f"the brief keeps {clear} clear")


def candidates(page: Page, verb: str) -> list[Edit]:
    """Return a verb's well-formed edits, whether or not the hard rules allow them."""
    kind, options, _ = VERBS[verb]
    return [Edit(verb, target, option) for target in _targets(page, kind) for option in options]


def attempt(page: Page, edit: Edit) -> Page | None:
    """Return the page after an edit, or None if it is refused."""
    try:
        return apply(page, edit)
    except Refused:
        return None
