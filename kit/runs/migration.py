"""Brings the run.json of formats 1 to 3 up to format 4. A run's other files stay as they are."""

from __future__ import annotations

from typing import Any

_LAYOUT_AID = (
    "Its earlier steps had an exploration aid that knew the layout task's verbs and options."
)
_OLDER_RULE = (
    "It was saved under an older exploration rule, which forgave failed replies' penalties."
)


def migrated(saved: dict[str, Any], evaluated_levels: int) -> dict[str, Any]:
    """Raises TypeError if a part has the wrong shape."""
    was, task, config = saved["format"], {**saved.get("task", {})}, {**saved.get("config", {})}
    new = saved | {"format": 4, "task": task, "config": config}
    task["split_by_wording"] = task["matches_free_text"] = True

    if was == 1:  # it knew a user's code by a hash of bytecode, which nothing can be compared with
        task["fingerprint_has_code"] = True
        new["rewards"] = [{"task": None, **reward} for reward in saved.get("rewards", [])]

    if was < 3:
        # Nothing was planned, and GRPO was textbook for every task but `layout`.
        aided = task.get("name") == "layout"
        config.setdefault("schedule", "smoke")
        config["exploration"], new["aids"] = ("on", [_LAYOUT_AID]) if aided else ("off", [])
        # That task had four levels. Another part of a mixture may have had more.
        if "layout" in str(task.get("name")).split("+") and not 0 < config.get("levels", 1) <= 4:
            config["levels"] = new["all_levels"] = max(4, evaluated_levels)

    if was == 3:
        # Only GRPO records rewards, so they show whether it ran.
        changes = (x for change in saved.get("changes", []) for x in {**change}.get("changes", []))
        was_on = config.get("exploration", "on") == "on" or any("exploration" in x for x in changes)
        if was_on and saved.get("rewards"):
            new["aids"] = [*saved.get("aids", []), _OLDER_RULE]
        if plan := saved.get("plan"):
            is_short = "A higher `minutes`" in str(plan)
            unknown_then = {"imitation": False, "warm_start_validate_every": 0}
            added = {"minutes": config.get("minutes", 0), "is_short": is_short}
            added["settings"] = unknown_then | {**plan}.get("settings", {})
            new["plan"] = {**plan, **added}
    return new
