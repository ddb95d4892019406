"""The Python that repeats a run."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kit.config import configure
from kit.publishing.facts import Facts
from kit.publishing.formatting import render
from kit.runs.record import RewardRecord

_LEFT_OUT = ("schedule", "mirror", "mirror_private", "report_to")
_TITLE = (
    "# Reproduce the run\n\nThe last cell has the run's own task, rewards and settings. If it "
    "names a data file, upload that first. Then choose Run all."
)


def recipe_of(facts: Facts, reward_code: bool = False) -> str:
    """Write out the run's task, rewards and settings.

    Where a part isn't published, the recipe stops and asks for it. It never trains on another.
    """
    record = facts.record
    # `auto` would plan anew on the reader's machine, and `smoke` has the same defaults.
    schedule = "smoke" if record.config.schedule == "auto" else record.config.schedule
    usual = asdict(configure(schedule=schedule))
    settings: dict[str, Any] = {
        name: value
        for name, value in asdict(record.config).items()
        if name not in _LEFT_OUT and value != usual[name]
    }
    settings.get("trl", {}).pop("run_name", None)  # it needs `report_to`, which is left out
    rewards = [_as_published(reward, reward_code) for reward in record.rewards]
    missing = [] if record.task.source else ["the task"]
    missing += [f"the reward `{reward.name}`" for reward in rewards if not reward.expression]
    # These can be set after a task is loaded, so its options alone may not give them.
    loaded = record.task.source.options if record.task.source else {}
    adjusted = {
        name: value
        for name, value in record.task.model_dump(include={"system", "max_new_tokens"}).items()
        if value and value != getattr(facts.task, name, loaded.get(name))
    }
    return render(
        "recipe.py",
        facts=facts,
        source=record.task.source,
        rewards=rewards,
        uses_own=any(reward.expression.startswith("own[") for reward in rewards),
        missing=missing,
        adjusted=adjusted,
        loading=facts.loading,
        settings={"schedule": schedule} | settings,
        arguments=_arguments,
    ).strip()


def _as_published(reward: RewardRecord, reward_code: bool) -> RewardRecord:
    if reward.task is None:  # only its name was recorded, so the recipe asks the reader to check
        return reward.model_copy(update={"expression": f"own[{reward.name!r}]", "task": ""})
    if reward.code and not reward_code:
        return reward.model_copy(update={"expression": "", "code": ""})
    return reward


def recipe_notebook(recipe: str, standalone: Path) -> bytes:
    """Put the recipe after the cells with which a standalone notebook installs the kit."""
    notebook = json.loads(standalone.read_bytes())
    setup = [cell for cell in notebook["cells"] if cell["id"] in ("packed-kit", "setup")]
    title = {"cell_type": "markdown", "id": "title", "metadata": {}, "source": _TITLE}
    code = {**setup[-1], "id": "recipe", "metadata": {}, "source": recipe}
    return json.dumps({**notebook, "cells": [title, *setup, code]}, indent=1).encode()


def _arguments(*values: object, **named: object) -> str:
    """Write the arguments of a call. Text from the run stays quoted, so it can't become code."""
    plain = [f"{name}={value!r}" for name, value in named.items() if name.isidentifier()]
    return ", ".join([*map(repr, values), *plain])
