"""When a stage ends before its last step, and when the exploration rule ends within GRPO.

Both follow from the log, so a resumed run agrees.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from kit.config import Config
from kit.runs.record import Plan

Rows = Sequence[Mapping[str, Any]]

_RECENT_GROUPS = 48
_SOLVED = 0.9  # the share of them that leaves nothing worth learning
_WARM_START_PATIENCE = 2  # validations
_FEWEST_TO_PACE, _PACE_STEPS = 5, 20  # how many recent steps show the machine's pace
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
    if last["stage"] == "sft" and last["step"] >= warm_start_end(config, plan, rows):
        if has_stalled(config, rows):
            return "more teaching no longer raised the validation score"
        if last["step"] < config.warm_start_steps:
            return "its share of the budget is used up"
    if not config.patience or last["stage"] != "grpo":
        return ""
    if _all_solved([row for row in rows if row["stage"] == "grpo"]):
        return "nearly every reply is right, so nothing is left to learn"
    since = _validations_without_gain(rows)
    if "best_step" in last and since >= config.patience and not last.get("optimism"):
        return f"{since} validation(s) in a row brought no improvement"
    return ""


def has_stalled(config: Config, rows: Rows) -> bool:
    """Say whether the warm start's validations show that it has stopped paying."""
    return bool(_wound_down_by(config, rows))


def _wound_down_by(config: Config, rows: Rows) -> int:
    """Return the last step of a warm start that has stalled, or else 0."""
    best, misses, every = -math.inf, 0, config.warm_start_validate_every
    for row in rows if every else ():
        if row["stage"] == "sft" and "validation" in row:
            # A model that is never right yet would give GRPO nothing to work on.
            is_too_early = row["validation"] == best and row.get("validation/successes") == 0
            misses = 0 if row["validation"] > best or is_too_early else misses + 1
            best = max(best, row["validation"])
            if misses >= _WARM_START_PATIENCE:
                return int(row["step"]) + (every + 1) // 2
    return 0


def warm_start_end(config: Config, plan: Plan | None, rows: Rows) -> int:
    """Return the step that the warm start will end on, as far as its rows so far can tell."""
    end = min(config.warm_start_steps, _wound_down_by(config, rows) or config.warm_start_steps)
    if config.minutes and len(rows) >= _FEWEST_TO_PACE:
        left = 60 * config.minutes - (plan.other_seconds if plan else 0.0) - seconds_trained(rows)
        if plan and {"steps", "warm_start_steps"} <= plan.settings.keys():
            left -= plan.seconds.get("GRPO", 0.0)  # the planner shared the time between them
        pace = median(row["step_time"] for row in rows[-_PACE_STEPS:])
        end = min(end, rows[-1]["step"] + max(int(left / pace), 0))
    return end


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
    validated = (row["step"] for row in rows if row["stage"] == "grpo" and "validation" in row)
    return 0 if best is None else sum(step > best for step in validated)


def _all_solved(rows: Rows) -> bool:
    solved = drawn = 0
    for row in reversed(rows):
        solved += row.get("groups/solved", 0)
        drawn += sum(row.get(f"groups/{kind}", 0) for kind in ("used", "solved", "dead", "tied"))
        if drawn >= _RECENT_GROUPS:
            return bool(solved >= _SOLVED * drawn)
    return False
