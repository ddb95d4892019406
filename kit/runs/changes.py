"""Names what differs between a run's record and what a stage is about to use."""

from __future__ import annotations

import math
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path

from kit.config import FREE_TO_CHANGE, Config
from kit.runs.record import ModelRecord, RunRecord, TeacherRecord, Trait, Traits


def between(old: RunRecord, new: RunRecord, *, warmed: bool, trained: bool) -> list[str]:
    """Name the differences that bear on work already done: the warm start, or GRPO as well."""
    changes = of_model(old.model, new.model) + (of_task := _of_task(old, new))
    if warmed or trained:
        if old.task.reply is not None and not of_task:
            changes += _of_reply(old.task.reply, new.task.reply or [])
        changes += of_settings(old.config, new.config, trained)
    if trained:
        changes += of_rewards(old, new, same_task=not of_task)
        changes += _of_teachers(old.teachers, new.teachers)
    return changes


def _of_reply(old: list[str], new: list[str]) -> list[str]:
    pairs = zip(old, new, strict=False)
    return [f"task reply was {a!r} and is now {b!r}" for a, b in pairs if a != b]


def _of_fields(owner: str, old: object, new: object, *names: str) -> list[str]:
    values = ((name, getattr(old, name), getattr(new, name)) for name in names)
    return [f"{owner}{name} was {a!r} and is now {b!r}" for name, a, b in values if a != b]


def of_settings(old: Config, new: Config, trained: bool = True) -> list[str]:
    names = [name for name in asdict(new) if name not in FREE_TO_CHANGE]
    if not trained:
        used = ("warm_start", "demonstrations", "seed", "levels")
        names = [name for name in names if name.startswith(used)]
        if new.warm_start_steps > old.warm_start_steps:  # like `steps`, it may be raised
            names.remove("warm_start_steps")
    return _of_fields("", old, new, *names)


def of_model(old: ModelRecord, new: ModelRecord) -> list[str]:
    """A model's folder may move. Its weights, where they were recorded, say if it is the same."""
    if not old.name:
        return []
    changes = _of_fields(
        "model ", old, new, "lora_rank", "lora_alpha", "load_in_4bit", "thinking", "image_size"
    )
    if old.chat_template != new.chat_template:
        changes.append("the model has another chat_template")
    if old.adapter_fingerprint != new.adapter_fingerprint:
        before, after = (model.adapter or "the base model" for model in (old, new))
        changes.append(f"training would start from {after}, with other weights than {before} had")
    if old.fingerprint and new.fingerprint:
        if old.fingerprint != new.fingerprint:
            changes.append(f"model {new.name} has other weights than {old.name} had")
    elif not (is_lost(old) and new.fingerprint):
        changes += _of_fields("model ", old, new, "name")
    return changes


def is_lost(model: ModelRecord) -> bool:
    """Whether the model was in a folder that is no longer there."""
    return Path(model.name).is_absolute() and not Path(model.name).is_dir()


def _of_task(old: RunRecord, new: RunRecord) -> list[str]:
    before, after = old.task, new.task
    if not before.name:
        return []
    same_data = before.fingerprint == after.fingerprint
    renamed_file = same_data and after.fingerprint
    changes = [] if renamed_file else _of_fields("task ", before, after, "name")
    changes += _of_fields("task ", before, after, "system", "max_new_tokens")
    incomparable = before.fingerprint_has_code and any("code" in key for key in new.behaviour.task)
    if not (same_data or incomparable) or differing(old.behaviour.task, new.behaviour.task):
        changes.append("the task's data or code was edited")
    return changes


def of_rewards(old: RunRecord, new: RunRecord, same_task: bool = True) -> list[str]:
    before, after = ({reward.name: reward for reward in side.rewards} for side in (old, new))
    changes = [f"reward `{name}` was removed" for name in before if name not in after]
    for name, reward in after.items() if before else ():
        edited = differing(*(side.behaviour.rewards.get(name, {}) for side in (old, new)))
        if not same_task:  # another task explains other scores
            edited.discard("scores")
        if name not in before:
            changes.append(f"reward `{name}` was added")
        elif (weight := before[name].weight) != reward.weight:
            changes.append(f"reward `{name}` had weight {weight} and now has {reward.weight}")
        elif edited or before[name].task not in (None, reward.task):
            changes.append(f"reward `{name}` was edited")
    return changes


def _of_teachers(before: list[TeacherRecord], after: list[TeacherRecord]) -> list[str]:
    changes = []
    for old, new in zip_longest(before, after):
        if not old or not new:
            changes.append(f"teacher {(old or new).source} was {'removed' if old else 'added'}")
            continue
        if old.fingerprint != new.fingerprint:
            changes.append(f"teacher {new.source} has other weights than before")
        changes += [
            f"teacher {new.source} had {key} {getattr(old, key)!r} and now has {value!r}"
            for key, value in new.model_dump(exclude={"source", "fingerprint"}).items()
            if getattr(old, key) != value
        ]
    return changes


def differing(old: Traits, new: Traits) -> set[str]:
    """Return the traits that both sides know, and that aren't alike."""
    return {name for name in old.keys() & new.keys() if not alike(old[name], new[name])}


def alike(old: Trait | float, new: Trait | float) -> bool:
    """Compare as far as both sides go. Another machine may round a score differently."""
    if isinstance(old, list) and isinstance(new, list):
        return all(map(alike, old, new))
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=1e-3, abs_tol=1e-6)
    return old is None or new is None or old == new
