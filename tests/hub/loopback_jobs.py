"""The loopback Hub's Jobs. Each really runs, in an empty folder with a bare environment.

Only `uv` is stood in for: it checks that this Python has what is asked for, and installs nothing.
Asked for vLLM, it starts the stand-in for that.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from tests import vllm_stand_in
from tests.hub.loopback_repos import Refusal

UV = """#!{python}
import argparse, importlib.metadata, os, sys
from packaging.requirements import Requirement
if sys.argv[1:4] == ["tool", "run", "--from"] and sys.argv[4].startswith("vllm=="):
    os.execv(sys.executable, [sys.executable, {vllm!r}, *sys.argv[6:]])
parser = argparse.ArgumentParser()
parser.add_argument("--no-project", action="store_true")
parser.add_argument("--python")
parser.add_argument("--with", dest="needs", action="append", type=Requirement)
parser.add_argument("command", nargs=argparse.REMAINDER)
assert sys.argv[1] == "run"
asked = parser.parse_args(sys.argv[2:])
assert sys.version.startswith(asked.python + ".") and asked.command[0] == "python"
for need in asked.needs:
    assert importlib.metadata.version(need.name) in need.specifier, need
os.execv(sys.executable, [sys.executable, *asked.command[1:]])
"""
HARDWARE = {"cpu-basic": (0, 167), "t4-small": (1, 6667), "l4x1": (1, 15000), "l4x4": (4, 63333)}
HARDWARE["a100x4"] = (4, 166667)


@dataclass
class Job:
    id: str
    spec: dict = field(repr=False)
    folder: Path
    created: str
    stage: str = "SCHEDULING"
    message: str | None = None
    process: subprocess.Popen | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def log(self):
        path = self.folder / "log"
        return path.read_text() if path.exists() else ""

    def stop(self, stage, message=None):
        if self.stage in ("SCHEDULING", "RUNNING"):
            self.stage, self.message = stage, message
            if self.process and self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()
            self.ended.set()


class Jobs:
    """With `execute` off, jobs stay in the queue. With `credit` off, they are refused."""

    def __init__(self):
        super().__init__()
        self.jobs, self.execute, self.credit = [], True, True

    def job_routes(self):
        one = r"/api/jobs/(?P<owner>[^/]+)/(?P<number>\w+)"
        return [
            ("GET", "/api/jobs/hardware", self.hardware),
            ("POST", "/api/jobs/(?P<owner>[^/]+)", self.submit),
            ("GET", "/api/jobs/(?P<owner>[^/]+)", self.list_jobs),
            ("GET", one, lambda request, **named: self.describe(self.job(request, **named))),
            ("GET", one + "/logs", self.logs),
            ("POST", one + "/cancel", self.cancel),
        ]

    def hardware(self, request):
        card = {"type": "gpu", "model": "card", "vram": "16 GB", "manufacturer": "Nvidia"}
        return [
            {"name": name, "prettyName": name, "cpu": "2 vCPU", "ram": "16 GB"}
            | {"accelerator": {**card, "quantity": str(gpus)} if gpus else None}
            | {"unitCostMicroUSD": price, "unitCostUSD": price / 1e6, "unitLabel": "minute"}
            for name, (gpus, price) in HARDWARE.items()
        ]

    def submit(self, request, owner):
        self.check_writer(request, owner)
        spec = request.json()
        if not self.credit:
            raise Refusal(402, "Pre-paid credit balance is insufficient")
        if spec["flavor"] not in HARDWARE:
            raise Refusal(400, "Invalid flavor")
        number = f"{len(self.jobs):024x}"
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        self.jobs.append(Job(number, spec, self.home / f"job-{number}", now))
        if self.execute:
            self.run(self.jobs[-1])
        return self.describe(self.jobs[-1])

    def run(self, job):
        tools, work, home = (job.folder / name for name in ("bin", "work", "home"))
        for folder in (tools, work, home):
            folder.mkdir(parents=True)
        (tools / "uv").write_text(UV.format(python=sys.executable, vllm=vllm_stand_in.__file__))
        (tools / "uv").chmod(0o755)
        passed = ("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY")
        env = {name: self.env[name] for name in passed}
        env |= {"PATH": f"{tools}:/usr/bin:/bin", "HOME": str(home), "OMP_NUM_THREADS": "1"}
        env |= {
            "UNSLOTH_DISABLE_STATISTICS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            **job.spec["environment"],
        }
        with (job.folder / "log").open("w") as log:
            job.process = subprocess.Popen(
                job.spec["command"],
                cwd=work,
                env=env | job.spec.get("secrets", {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        job.stage = "RUNNING"

        def supervise():
            try:
                code = job.process.wait(job.spec.get("timeoutSeconds", 1800))
                job.stop(*(("ERROR", f"Exit code {code}") if code else ("COMPLETED",)))
            except subprocess.TimeoutExpired:
                job.stop("ERROR", "Job timeout")

        threading.Thread(target=supervise, daemon=True).start()

    def describe(self, job):
        public = {key: value for key, value in job.spec.items() if key != "secrets"}
        return public | {
            "id": job.id,
            "createdAt": job.created,
            "owner": {"id": "1", "name": self.user, "type": "user"},
            "status": {"stage": job.stage, "message": job.message},
        }

    def job(self, request, owner, number):
        self.check_writer(request, owner)
        for job in self.jobs:
            if job.id == number:
                return job
        raise Refusal(404, "Job not found")

    def list_jobs(self, request, owner):
        self.check_writer(request, owner)
        wanted = {tuple(label.split("=")) for label in request.query.get("label", [])}
        return [
            self.describe(job) for job in self.jobs if wanted <= job.spec.get("labels", {}).items()
        ]

    def logs(self, request, **named):
        lines = self.job(request, **named).log.splitlines()
        lines = lines[-int(request.query.get("tail", [0])[0]) :]
        events = (f"data: {json.dumps({'data': line})}\n\n" for line in lines)
        return "".join(events).encode(), {"Content-Type": "text/event-stream"}

    def cancel(self, request, **named):
        self.job(request, **named).stop("CANCELED")
        return {}


def wait_until(happened, unless=lambda: None, seconds=300):
    """Poll for something. `unless` returns a reason why it can't happen any more."""
    deadline = time.monotonic() + seconds
    while not happened():
        reason = unless()
        assert not reason or happened(), reason
        assert time.monotonic() < deadline
        time.sleep(0.02)
