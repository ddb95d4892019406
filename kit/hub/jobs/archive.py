"""One zip with all that a job runs.

site/       the kit, unpacked from its wheel
work/       the user's files, and the job's working folder
job.json    the settings
*.pkl       the task and each reward
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kit.hub import bundle
from kit.hub.jobs import pickling
from kit.hub.jobs.dependencies import Dependencies, check_size
from kit.tasks.load import BUILT_IN, load_task
from kit.tasks.mixture import parts_of
from kit.tasks.tools import ToolTask
from kit.types import KitError, Reward, Task

NAME = "job/archive.zip"
SERVER = "GRPO_KIT_SERVER"  # the variable that tells a job's worker where its server is
# The optional package that each of these modules of tasks imports.
_EXTRAS = {"kit.tasks.openenv.client": "openenv", "kit.tasks.reasoning": "reasoning_gym"}
# The settings of a task that a user may change after loading it, such as `system`.
_ADJUSTABLE = set(Task.__annotations__) - {"rewards", "source", "fingerprint"}

# A job starts with this. It checks the archive before anything in it runs.
_BOOTSTRAP = f"""\
import hashlib, os, sys, zipfile
from huggingface_hub import hf_hub_download
repo, commit, digest, *worker = sys.argv[1:]
path = hf_hub_download(repo, {NAME!r}, revision=commit)
if hashlib.sha256(open(path, "rb").read()).hexdigest() != digest:
    sys.exit("The archive isn't the one that was launched.")
home = os.path.abspath("archive")
zipfile.ZipFile(path).extractall(home)
os.environ["PYTHONPATH"] = os.pathsep.join([home + "/site", home + "/work"])
os.execv(sys.executable, [sys.executable, *worker, home])
"""


def start_arguments(archive: bytes, repo: str, commit: str, gpus: int, server: bool) -> list[str]:
    """Return the arguments with which Python fetches an archive and trains on so many GPUs."""
    accelerate = ["-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={gpus}"]
    accelerate += ["--num_machines=1", "--mixed_precision=no", "--dynamo_backend=no"]
    worker = [*(accelerate if gpus > 1 else []), "-m", "kit.cli.worker"]
    worker = ["-m", "kit.hub.jobs.with_server"] * server + worker
    return ["-c", _BOOTSTRAP, repo, commit, hashlib.sha256(archive).hexdigest(), *worker]


def pack(
    job: Mapping[str, Any],
    task: Task,
    recipe: Mapping[str, Any] | None,
    rewards: Sequence[Reward] | None,
    needed: Dependencies,
    secrets: Mapping[str, str],
) -> bytes:
    """Return the archive, and add what its code uses to `needed`.

    A `recipe` holds arguments for `load_task`. A task that has one is loaded anew in the job, and
    any other is pickled. Without `rewards`, the job uses the task's own.
    """
    for part in parts_of(task).values():
        for base in type(part).__mro__:
            needed.add_module(_EXTRAS.get(base.__module__, ""))
    sent: Any = task
    if recipe is not None:
        adjusted = {name: value for name, value in vars(task).items() if name in _ADJUSTABLE}
        options = dict(recipe["options"])
        if isinstance(task, ToolTask) and "tools" in options:
            tools = options["tools"]
            options["tools"] = [_send_source(t, needed) if isinstance(t, str) else t for t in tools]
        sent = (_send_source(recipe["source"], needed), options, adjusted)
    files = {"task.pkl": pickling.dumps(sent, f"The task `{task.name}`", needed, secrets)}
    for number, reward in enumerate(rewards or ()):
        what = f"The reward `{reward.name}`"
        files[f"reward-{number:03}.pkl"] = pickling.dumps(reward, what, needed, secrets, task)
    files["job.json"] = json.dumps({**job, "source": task.source}, indent=1).encode()
    files |= {f"work/{place}": file.read_bytes() for place, file in needed.files.items()}
    check_size(sum(map(len, files.values())), "the task and rewards")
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


def _send_source(source: str, needed: Dependencies) -> str:
    """Send the file that a task's source names, and return the source as the job should read it."""
    file, colon, name = source.rpartition(":")
    if not file.endswith(".py"):
        file, colon, name = source, "", ""
    if source in BUILT_IN or not os.path.exists(os.path.expanduser(file)):
        return source
    return needed.add_path(Path(file)) + colon + name


def read_job(home: Path) -> dict[str, Any]:
    return dict(json.loads((home / "job.json").read_bytes()))


def unpack(home: Path) -> tuple[Task, list[Reward] | None]:
    """Return the task and rewards of an extracted archive, and move into its working folder."""
    os.chdir(home / "work")
    task = pickling.loads((home / "task.pkl").read_bytes())
    if isinstance(task, tuple):
        source, options, adjusted = task
        task = load_task(source, **options)
        vars(task).update(adjusted, source=read_job(home)["source"])
    pickles = sorted(home.glob("reward-*.pkl"))
    return task, [pickling.loads(path.read_bytes(), task) for path in pickles] or None
