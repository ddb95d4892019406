"""When a stage ends before its last step, and when the exploration rule ends within GRPO.

Both follow from the log, so a resumed run agrees.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kit.config import Config
from kit.runs.record import Plan

Rows = Sequence[Mapping[str, Any]]

_RECENT_GROUPS = 48
_SOLVED = 0.9  # the share of them that leaves nothing worth learning
_FADES_FROM, _FADES_BY = 0.6, 0.8  # shares of the stage
_CLOCK_SLACK = 0.1  # a run that keeps near its planned speed goes by its steps, and so repeats


def seconds_trained(rows: Rows) -> float:
    """Only steps that had a time budget log `elapsed`, which counts validation and saving too."""
    total = 0.0
    for row in rows:
        total = row.get("elapsed") or total + row.get("step_time", 0.0)
    return total


def reason_to_stop(config: Config, plan: Plan | None, rows: Rows) -> str:
    """Say why training should end after the last of these rows, or return "" if it should go on."""
    if not rows:
        return ""
    last, reserved = rows[-1], plan.other_seconds if plan else 0.0
    if config.minutes and (
        seconds_trained(rows) + last.get("step_time", 0.0) + reserved >= 60 * config.minutes
    ):
        return f"the budget of {config.minutes:g} minutes is used up"
    if not config.patience or last["stage"] != "grpo":
        return ""
    if _all_solved([row for row in rows if row["stage"] == "grpo"]):
        return "nearly every reply is right, so nothing is left to learn"
    since = _validations_without_gain(rows)
    if "best_step" in last and since >= config.patience and not last.get("optimism"):
        return f"{since} validation(s) in a row brought no improvement"
    return ""


def optimism(config: Config, plan: Plan | None, rows: Rows, step: int) -> float:
    """Return how strongly the exploration rule acts in the GRPO step that follows these rows.

    It falls from 1 to 0 well before the steps, the minutes or the patience run out, so that
    training ends on the true reward whichever of them ends it.
    """
    if config.exploration == "off":
        return 0.0
    if config.patience and _validations_without_gain(rows) >= max(config.patience - 1, 1):
        return 0.0
    done = step / config.steps
    if config.minutes and rows:
        step_time = rows[-1].get("step_time", 0.0) if rows[-1]["stage"] == "grpo" else 0.0
        began = seconds_trained([row for row in rows if row["stage"] != "grpo"])
        budget = 60 * config.minutes - (plan.other_seconds if plan else 0.0) - began
        spent = seconds_trained(rows) + step_time - began
        if spent + step_time >= budget:  # no step will fit after this one
            return 0.0
        done = max(done, spent / budget - _CLOCK_SLACK)
    return min(1.0, max(0.0, (_FADES_BY - done) / (_FADES_BY - _FADES_FROM)))


def _validations_without_gain(rows: Rows) -> int:
    best = next((row["best_step"] for row in reversed(rows) if "best_step" in row), None)
    return 0 if best is None else sum("validation" in row and row["step"] > best for row in rows)


def _all_solved(rows: Rows) -> bool:
    solved = drawn = 0
    for row in reversed(rows):
        solved += row.get("groups/solved", 0)
        drawn += sum(row.get(f"groups/{kind}", 0) for kind in ("used", "solved", "dead", "tied"))
        if drawn >= _RECENT_GROUPS:
            return bool(solved >= _SOLVED * drawn)
    return False
