"""A baseline that reads a prompt's words and none of its numbers.

A model that does no better than this rule needn't have learned anything about boxes.
"""

from __future__ import annotations

import re
from collections.abc import Container

from kit.tasks.layout.edits import FINALIZE, Edit
from kit.tasks.layout.expert import MENDS
from kit.tasks.layout.page import REGIONS

_NOTES = {
    r"(\w+) is misplaced; the brief wants it (\w+)": "anchor",
    r"(\w+) is out of line": "align",
    r"(\w+) is too weak": "promote",
    r"(\w+) is too small": "resize bigger",
    r"(\w+) is too big": "resize smaller",
    r"(\w+) is hidden": "swap_z",
    r"(\w+) (?:is stretched|breaks the margin)": "snap",
    r"(\w+) is scattered": "reflow stack",
    r"(\w+) is unevenly spaced": "distribute",
}
_ELEMENT = re.compile(
    rf"^ (?:untouched )?(?P<marks>(?:(?:loud|{'|'.join(MENDS)}) )*)(?P<id>\w+) "
    rf"(?:.*?wants (?P<wanted>{'|'.join(REGIONS)}) )?(?:in (?P<region>\w+))?",
    re.MULTILINE,
)


def keyword_edit(prompt: str, tried: Container[Edit]) -> Edit:
    """Return the first edit that the prompt's words suggest, and that hasn't been tried.

    The critic's note comes first, then the marks, then each element that is outside its wanted
    region. Last, every element is sent to its wanted region, in case it is out of place there.
    """
    edits = []
    for note, mend in _NOTES.items():
        if found := re.search(note, prompt):
            verb, *option = mend.split()
            edits.append(Edit(verb, *found.groups(), *option))
    elements = list(_ELEMENT.finditer(prompt))
    for element in elements:
        mends = (MENDS[mark] for mark in element["marks"].split() if mark in MENDS)
        edits += [Edit(verb, element["id"], option) for verb, option in mends]
    strays_first = sorted(elements, key=lambda element: element["region"] == element["wanted"])
    edits += [Edit("anchor", e["id"], e["wanted"]) for e in strays_first if e["wanted"]]
    return next((edit for edit in edits if edit not in tried), FINALIZE)
