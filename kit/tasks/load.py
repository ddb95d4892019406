"""Turn whatever a user names into a Task."""

from __future__ import annotations

import copy
import inspect
import json
import os
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

from kit.hardware import Hardware
from kit.pictures import pictures_in
from kit.rewards.scoring import as_rewards
from kit.rewards.source import is_code, load_object
from kit.rollout import first_prompt
from kit.tasks.data.dataset import DatasetTask
from kit.tasks.data.presets import PRESETS
from kit.tasks.data.tables import MissingData
from kit.tasks.mixture import Mixture, parts_of
from kit.tasks.tools import ToolTask, questions_of
from kit.tools.toolbox import Toolbox
from kit.types import KitError, Task

DEFAULT_TASK = "layout"
BUILT_IN = {
    "layout": "kit.tasks.layout.task:LayoutTask",
    "guess": "kit.tasks.guess:GuessTask",
    "lookup": "kit.tasks.lookup:LookupTask",
    "sql": "kit.tasks.sql:SqlTask",
    "exercises": "kit.tasks.exercises:ExercisesTask",
    "bins": "kit.tasks.bins:BinsTask",
}
PREFIXED = {
    "openenv": "kit.tasks.openenv.client:OpenEnvTask",
    "reasoning-gym": "kit.tasks.reasoning:ReasoningTask",
}
TOOL_OPTIONS = tuple(inspect.signature(Toolbox).parameters)


def load_task(source: Any, **options: Any) -> Task:
    """Load a task: a built-in name, "FILE.py:NAME", "openenv:URL", a Task, or data.

    A dict of tasks by name is a mixture of them.
    Data is a CSV, TSV, xlsx, JSON, JSON Lines or Parquet file, a DataFrame, a list of dicts, a
    `datasets.Dataset`, a dataset's name on the Hub, or a folder of pictures for each label.
    Its main options are `prompt` (a column, or a
    template such as "{Body} {Question}"), `answer`, `system` and `held_out`; docs/data.md has all.
    For any task, `rewards` takes the place of the task's own, in training and in evaluation.
    For a task of one reply, `tools` are Python functions that the model may call before it answers.
    """
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    task = _build(source, options)
    if task.replaced_rewards is not None:
        options.pop("rewards", None)  # a run records its rewards apart from its task
    if isinstance(source, str) and _is_json(options):
        task.source = {"source": source, "options": options}
    return task


def reload_task(saved: Mapping[str, Any], moved_to: str | None = None) -> Task:
    """Load a task again from its `source`, with the same options. Its file may have moved."""
    try:
        return load_task(moved_to or saved["source"], **saved["options"])
    except MissingData as error:
        if moved_to:
            raise
        raise KitError(
            f"The run was trained on {saved['source']}, which can't be found from "
            f"{os.getcwd()}. If it has moved, give its new place with --task."
        ) from error


def shows_pictures(task: Task) -> bool:
    """Look for a picture in a table's rows, or in the first prompt of another task."""
    for part in parts_of(task).values():
        if isinstance(table := questions_of(part), DatasetTask):
            prompts = [row["prompt"] for row in table.rows]
        else:
            prompts = [first_prompt(part, part.problem("train", 0, 0))]
        if any(map(pictures_in, prompts)):
            return True
    return False


def with_layers(task: Task, change: Callable[[Task], Task]) -> Task:
    """Return the task with each task inside it changed, and then itself."""
    if isinstance(task, Mixture):
        task = task.with_parts({name: with_layers(p, change) for name, p in task.parts.items()})
    elif isinstance(task, ToolTask):
        task = task.around(with_layers(task.task, change))
    return change(task)


def with_tables(task: Task, change: Callable[[DatasetTask], Task]) -> Task:
    """Return the task with each table in it changed, however it is wrapped."""
    return with_layers(task, lambda one: change(one) if isinstance(one, DatasetTask) else one)


def default_model(task: Task) -> str:
    return Hardware.default_vision_model if shows_pictures(task) else Hardware.default_model


def _build(source: Any, options: Mapping[str, Any]) -> Task:
    if isinstance(source, str):
        prefix, colon, rest = source.partition(":")
        if source in BUILT_IN:
            return _make(resolve_name(BUILT_IN[source]), source, (), options)
        if source.lower() in PRESETS:
            name, preset = PRESETS[source.lower()]
            return _build(name, {**preset, **options})
        if colon and prefix in PREFIXED:
            return _make(resolve_name(PREFIXED[prefix]), prefix, (rest,), options)
        if is_code(source):
            found = load_object(source)
            if not _is_task(found):
                raise KitError(f"{source} is not a task. Name a subclass of kit.Task, or a task.")
            return _build(found, options)
    if isinstance(source, dict) and any(map(_is_task, source.values())):
        parts = {str(name): _build(part, {}) for name, part in source.items()}
        source = Mixture(parts)
    if isinstance(source, Task):
        if late := [name for name in options if name not in ("rewards", *TOOL_OPTIONS)]:
            raise KitError(f"The task is already made, so {', '.join(late)} can't be set here.")
        tooling = {name: options[name] for name in TOOL_OPTIONS if name in options}
        return _with_tools(_with_rewards(source, options.get("rewards")), tooling)
    if _is_task(source):
        return _make(source, source.__name__, (), options)
    try:
        return _make(DatasetTask, "A dataset", (source,), options)
    except MissingData as error:
        raise MissingData(
            f"{error} Give a data file, a Hub dataset as OWNER/NAME, FILE.py:NAME, or one of "
            f"{', '.join([*BUILT_IN, *PRESETS])} and reasoning-gym:NAME."
        ) from None


def _is_task(value: object) -> bool:
    return isinstance(value, Task) or (isinstance(value, type) and issubclass(value, Task))


def _with_rewards(task: Task, rewards: Any) -> Task:
    if rewards is None:
        return task
    changed = copy.copy(task)
    changed.replaced_rewards, changed.rewards = task.own_rewards, tuple(as_rewards(rewards))
    return changed


def _with_tools(task: Task, options: Mapping[str, Any]) -> Task:
    if options.get("tools"):
        return ToolTask(task, Toolbox(**options))
    if limits := [name for name in options if name != "tools"]:
        raise KitError(f"{limits[0]} is a limit on tools, but there are none. Pass tools=[...].")
    return task


def _is_json(options: Mapping[str, Any]) -> bool:
    try:
        json.dumps(options)
    except TypeError:
        return False
    return True


def _make(
    maker: Callable[..., Task], name: str, arguments: tuple[Any, ...], options: Mapping[str, Any]
) -> Task:
    signature, options = inspect.signature(maker), dict(options)
    rewards = None if "rewards" in signature.parameters else options.pop("rewards", None)
    given = [name for name in TOOL_OPTIONS if name in options and name not in signature.parameters]
    tooling = {name: options.pop(name) for name in given}
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[len(arguments) :]) or "none"
        raise KitError(f"{name} can't be loaded: {error}. Its options are: {known}.") from None
    return _with_tools(_with_rewards(maker(*arguments, **options), rewards), tooling)
