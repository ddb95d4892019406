"""When a stage ends before its last step. This follows from the log, so a resumed run agrees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kit.config import Config
from kit.runs.record import Plan

Rows = Sequence[Mapping[str, Any]]

_RECENT_GROUPS = 48
_SOLVED = 0.9  # the share of them that leaves nothing worth learning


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
    if "best_step" in last:
        since = sum("validation" in row and row["step"] > last["best_step"] for row in rows)
        if since >= config.patience:
            return f"{since} validation(s) in a row brought no improvement"
    return ""


def _all_solved(rows: Rows) -> bool:
    solved = drawn = 0
    for row in reversed(rows):
        solved += row["groups/solved"]
        drawn += row["groups/solved"] + row["groups/used"] + row["groups/dead"]
        if drawn >= _RECENT_GROUPS:
            return bool(solved >= _SOLVED * drawn)
    return False
