"""The critic's note and the phase. Both follow from a page's faults alone."""

from __future__ import annotations

from kit.tasks.layout.metrics import Fault, Report

# Each flaw's phase, and the critic's words for it.
_FLAWS = {
    "scattered": ("structure", "the group {0} is scattered"),
    "early": ("structure", "{0} is read before {1}"),
    "lopsided": ("structure", "{0} is lopsided"),
    "gaping": ("structure", "{0} has a gaping hole"),
    "misplaced": ("placement", "{0} is misplaced; the brief wants it {1}"),
    "overlaps": ("placement", "{0} overlaps {1}"),
    "hidden": ("placement", "{0} is hidden"),
    "weak": ("refinement", "{0} is too weak"),
    "loud": ("refinement", "{0} is too loud"),
    "rivals": ("refinement", "{0} rivals {1}"),
    "small": ("refinement", "{0} is too small"),
    "big": ("refinement", "{0} is too big"),
    "thin": ("refinement", "{0} is a thin strip"),
    "bare": ("refinement", "{0} is bare"),
    "cramped": ("refinement", "{0} is cramped"),
    "unaligned": ("polish", "{0} is out of line"),
    "outside": ("polish", "{0} breaks the margin"),
    "stretched": ("polish", "{0} is stretched"),
    "uneven": ("polish", "the group {0} is unevenly spaced"),
    "crowds": ("polish", "{0} crowds {1}"),
}

# The verbs that suit each phase.
PHASES = {
    "structure": ("apply_template", "reflow"),
    "placement": ("anchor", "move", "swap_z"),
    "refinement": ("resize", "promote"),
    "polish": ("align", "distribute", "snap"),
    "finalize": ("finalize",),
}

# A wrong size or place causes other faults in an element and in what it runs into.
_CAUSES = ("big", "small", "stretched", "misplaced", "outside", "unaligned")
_SYMPTOMS = ("overlaps", "crowds", "scattered", "early", "rivals", "misplaced")

NOTABLE = 0.04
_GOOD = 0.88


def main_fault(report: Report) -> Fault | None:
    """Return the costliest fault, or its cause. None means that little is left to gain."""
    if not report.faults or (report.faults[0][0] < NOTABLE and report.quality > _GOOD):
        return None
    worst = report.faults[0][1]
    if worst.flaw in _SYMPTOMS:
        causes = _CAUSES[:2] if worst.flaw == "misplaced" else _CAUSES
        for cost, fault in report.faults:
            involved = fault.element in (worst.element, worst.detail)
            if cost > 2 * NOTABLE and involved and fault.flaw in causes:
                return fault
    return worst


def phase(report: Report) -> str:
    fault = main_fault(report)
    return _FLAWS[fault.flaw][0] if fault else "finalize"


def note(report: Report) -> str:
    """Name the main flaw and the element to blame, and never the edit that mends it."""
    fault = main_fault(report)
    if fault is None:
        return "no flaw stands out."
    return _FLAWS[fault.flaw][1].format(fault.element, fault.detail) + "."
