"""Try a job's archive in a new process and an empty folder, where a mistake costs nothing."""

from __future__ import annotations

import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kit.display import waiting
from kit.hub.jobs.archive import unpack
from kit.rewards.scoring import as_rewards, score
from kit.rollout import State, first_prompt, messages_of, samples_of, started, text_of, try_reply
from kit.types import KitError, Reply, Task

SECONDS = 300
_REPORT = "rehearsal.json"
# A job won't have the user's other environment variables, so the rehearsal doesn't either.
_INHERITED = re.compile(
    r"PATH|HOME|LANG|TMPDIR|SYSTEMROOT|LD_LIBRARY_PATH|(HF|SSL|OMP|ATEN)_.*|.*_(PROXY|proxy)"
)


def check(
    archive: bytes, secrets: Mapping[str, str], task: Task, uses_own_rewards: bool
) -> dict[str, Any]:
    """Check that an archive plays a turn, scores it and holds `task`. Return the task's outline."""
    with waiting("Rehearsing the job", seconds=10):
        here, there = outline(task), _run(archive, secrets)
    for part in here:
        if there[part] != here[part] and (part != "rewards" or uses_own_rewards):
            raise KitError(
                f"A job's copy of `{task.name}` would differ from this one in its {part}. If the "
                "task or its file changed after loading, load it again; pass other rewards as "
                "rewards=[...]; and draw anything random from problem.seed."
            )
    return here


def outline(task: Task) -> dict[str, Any]:
    """Describe a task by what a copy of it must share."""
    prompt = text_of(first_prompt(task, task.problem("train", 0, 0)))
    rewards = {own.name: own.weight for own in as_rewards(task.rewards)} if task.rewards else {}
    return {"data": task.fingerprint, "first prompt": prompt, "rewards": rewards}


def _run(archive: bytes, secrets: Mapping[str, str]) -> dict[str, Any]:
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    with tempfile.TemporaryDirectory() as home:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(home)
        paths = os.pathsep.join([f"{home}/site", f"{home}/work"])
        try:
            done = subprocess.run(
                [sys.executable, "-m", __name__, home],
                cwd=home,
                env={**inherited, **secrets, "PYTHONPATH": paths},
                capture_output=True,
                errors="replace",
                timeout=SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise KitError(
                f"Loading the task and scoring one reply took over {SECONDS} s in a rehearsal, so "
                "nothing was launched. Look for a reward that hangs."
            ) from None
        report = Path(home, _REPORT)
        found = json.loads(report.read_bytes()) if report.exists() else done.stderr
    if isinstance(found, dict):
        return found
    for name, value in secrets.items():
        found = found.replace(value, f"<{name}>")
    raise KitError(
        f"The job would fail, as a rehearsal in an empty folder did:\n{found[-1000:]}\n"
        "Send the files that it reads with files=[...], and variables with secrets={...}."
    )


def _rehearse(home: Path) -> dict[str, Any] | str:
    """Return the outline of the archive's task, or what went wrong."""
    try:
        task, rewards = unpack(home)
        state = State(task.problem("train", 0, 0))
        with started(task, state) as env:
            prompt, reply = messages_of(env), task.demonstrate(env, random.Random(0), False)
        episode = try_reply(task, state, prompt, Reply(reply or "0"))
        score(rewards or task.rewards, samples_of(task, episode))
        return outline(task)
    except Exception as error:
        return str(error) if isinstance(error, KitError) else f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    Path(sys.argv[1], _REPORT).write_text(json.dumps(_rehearse(Path(sys.argv[1]))))
