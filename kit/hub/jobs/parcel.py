"""One zip with all that a job runs: the kit, the settings, the task, the rewards and their files.

site/       the kit, unpacked from its wheel
work/       the user's files; the job's working folder
job.json    the settings
*.pkl       the task and each reward
"""

from __future__ import annotations

import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kit.hub import bundle
from kit.hub.jobs import pickling
from kit.hub.jobs.needs import MOST_BYTES, Needs
from kit.tasks.load import BUILT_IN, load_task
from kit.tasks.mixture import Mixture
from kit.types import KitError, Reward, Task

NAME = "job/parcel.zip"
REHEARSAL_SECONDS = 300
_EXTRAS = {"kit.tasks.openenv.client": "openenv", "kit.tasks.reasoning": "reasoning_gym"}
_ADJUSTABLE = (
    "name",
    "levels",
    "credit",
    "max_turns",
    "max_new_tokens",
    "score_name",
    "system",
    "exploration",
)

# The job's whole command. It checks the parcel before anything in it runs.
BOOTSTRAP = f"""\
import hashlib, os, sys, zipfile
from huggingface_hub import hf_hub_download
repo, commit, digest = sys.argv[1:]
path = hf_hub_download(repo, {NAME!r}, revision=commit)
if hashlib.sha256(open(path, "rb").read()).hexdigest() != digest:
    sys.exit("The parcel isn't the one that was launched.")
home = os.path.abspath("parcel")
zipfile.ZipFile(path).extractall(home)
os.environ["PYTHONPATH"] = os.pathsep.join([home + "/site", home + "/work"])
os.execv(sys.executable, [sys.executable, "-m", "kit.hub.jobs.worker", "start", home])
"""


def pack(
    settings: Mapping[str, Any],
    task: Task,
    recipe: Mapping[str, Any] | None,
    rewards: Sequence[Reward] | None,
    needs: Needs,
    secrets: Mapping[str, str],
) -> bytes:
    """Return the parcel, and add to `needs`. A task with a `recipe` is loaded anew in the job."""
    for part in task.parts.values() if isinstance(task, Mixture) else [task]:
        for base in type(part).__mro__:
            needs.add_module(_EXTRAS.get(base.__module__, ""))
    sent: Any = task
    if recipe is not None:
        adjusted = {name: value for name, value in vars(task).items() if name in _ADJUSTABLE}
        sent = (_send_source(recipe["source"], needs), recipe["options"], adjusted)
    files = {"task.pkl": pickling.dumps(sent, f"The task `{task.name}`", needs, secrets)}
    for number, reward in enumerate(rewards or ()):
        files[f"reward-{number}.pkl"] = pickling.dumps(
            reward, f"The reward `{reward.name}`", needs, secrets, task
        )
    count = None if rewards is None else len(rewards)
    files["job.json"] = json.dumps({**settings, "rewards": count}, indent=1).encode()
    files |= {f"work/{place}": file.read_bytes() for place, file in needs.files.items()}
    if sum(map(len, files.values())) > MOST_BYTES:
        raise KitError(
            f"The task, rewards and files come to over {MOST_BYTES // 2**20} MB. "
            "Put large data in a Hub dataset, and name that."
        )
    for name, data in files.items():
        for secret, value in secrets.items():
            if value.encode() in data:
                raise KitError(
                    f"{name.removeprefix('work/')} would be uploaded with the secret {secret} in "
                    f'it. Take that out, and read os.environ["{secret}"] where it is needed.'
                )
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(bundle.wheel(folder)) as wheel:
        files |= {f"site/{name}": wheel.read(name) for name in wheel.namelist()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in {**files, "work/.keep": b""}.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _send_source(source: str, needs: Needs) -> str:
    """Send the file that a task's source names, and return the source as the job should read it."""
    file, colon, name = source.rpartition(":")
    if not file.endswith(".py"):
        file, colon, name = source, "", ""
    if source in BUILT_IN or not os.path.exists(os.path.expanduser(file)):
        return source
    return needs.add_path(Path(file)) + colon + name


def unpack(home: Path) -> tuple[dict[str, Any], Task, list[Reward] | None]:
    """Return the settings, task and rewards of an extracted parcel, and move into its folder."""
    os.chdir(home / "work")
    settings = json.loads((home / "job.json").read_bytes())
    task = pickling.loads((home / "task.pkl").read_bytes())
    if isinstance(task, tuple):
        source, options, adjusted = task
        task = load_task(source, **options)
        vars(task).update(adjusted)
        task.source = settings["source"]
    if settings["rewards"] is None:
        return settings, task, None
    pickles = (home / f"reward-{number}.pkl" for number in range(settings["rewards"]))
    return settings, task, [pickling.loads(path.read_bytes(), task) for path in pickles]


def rehearse(parcel: bytes, secrets: Mapping[str, str]) -> dict[str, Any]:
    """Open the parcel in a new process and an empty folder, play a turn and score it."""
    kept = ("PATH", "HOME", "LANG", "TMPDIR", "SYSTEMROOT", "LD_LIBRARY_PATH")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in kept
        or name.upper().endswith("_PROXY")
        or name.startswith(("HF_", "SSL_", "OMP_"))
    }
    with tempfile.TemporaryDirectory() as home:
        zipfile.ZipFile(io.BytesIO(parcel)).extractall(home)
        paths = os.pathsep.join([f"{home}/site", f"{home}/work"])
        try:
            done = subprocess.run(
                [sys.executable, "-m", "kit.hub.jobs.worker", "rehearse", home],
                cwd=home,
                env={**inherited, **secrets, "PYTHONPATH": paths},
                capture_output=True,
                text=True,
                errors="replace",
                timeout=REHEARSAL_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise KitError(
                f"Loading the task and scoring one reply took over {REHEARSAL_SECONDS} s in a "
                "rehearsal, so nothing was launched. Look for a reward that hangs."
            ) from None
        report = Path(home, "rehearsal.json")
        found = (
            json.loads(report.read_bytes()) if report.exists() else {"error": done.stderr[-500:]}
        )
    if "error" in found:
        reason = found["error"]
        for name, value in secrets.items():
            reason = reason.replace(value, f"<{name}>")
        raise KitError(
            f"The job would fail, as a rehearsal in an empty folder did:\n{reason}\n"
            "Send the files that it reads with files=[...], and variables with secrets={...}."
        )
    return dict(found)
