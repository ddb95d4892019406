"""Which of the code files and addresses in a run.json this user has named for that run.

A run folder may come from anyone, so it is only data. The kit runs a file or contacts a place that
it names only if the user has given that name for the run on this machine. The record of that is
kept outside the folder, as a hash.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kit.rewards.source import is_code
from kit.runs.record import RunRecord
from kit.seeds import fingerprint_of
from kit.types import KitError

# The settings that send a run elsewhere, each with its value that sends nothing.
_UPLOADS: Mapping[str, Any] = {"mirror": "", "mirror_private": True, "report_to": "none"}


def _note_of(run_id: str, name: str) -> Path:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    place = str(Path(name).expanduser().resolve()) if is_code(name) else name
    return home / "grpo-kit" / "named" / fingerprint_of(run_id, place)


def note(record: RunRecord, names: Iterable[str]) -> None:
    """Remember names that the user gave. If that can't be saved, they are asked for again."""
    with suppress(OSError):
        for path in (_note_of(record.id, name) for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()


def was_named(record: RunRecord, name: str) -> bool:
    return os.path.exists(_note_of(record.id, name))


def loaded_by(source: str, options: Mapping[str, Any]) -> dict[str, str]:
    """Return the code and servers that loading a task would use, each with the flag to name it."""
    tools = options.get("tools") or []
    used = dict.fromkeys(map(str, [tools] if isinstance(tools, str) else tools), "--tool")
    return used | ({source: "--task"} if is_code(source) or source.startswith("openenv:") else {})


def require(record: RunRecord, used: Mapping[str, str]) -> None:
    if unknown := [f"{flag} {name}" for name, flag in used.items() if not was_named(record, name)]:
        raise KitError(
            "This run uses code or a server that you haven't named for it on this machine, so "
            f"nothing was run. If you trust it, give it yourself: {' '.join(unknown)!r}."
        )


def uploads(settings: object) -> dict[str, str]:
    """Return the settings that would send a run elsewhere, each as a name to note."""
    values = {key: getattr(settings, key) for key in _UPLOADS}
    return {key: f"{key}={value!r}" for key, value in values.items() if value != _UPLOADS[key]}


def unasked_uploads(record: RunRecord, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that turn off whatever uploads the run has, but the user didn't name."""
    unnamed = (key for key, name in uploads(record.config).items() if not was_named(record, name))
    return {key: _UPLOADS[key] for key in unnamed if key not in given}
