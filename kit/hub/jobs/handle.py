"""Follow a job. It is found by its repo, so nothing has to survive on this machine."""

from __future__ import annotations

import hashlib
import math
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from huggingface_hub import JobInfo

from kit.display import in_notebook
from kit.hub.auth import Account, sign_in
from kit.hub.errors import explained, with_retries
from kit.hub.mirror.compare import remote_copy
from kit.hub.mirror.restore import fetch
from kit.runs.folder import Run, locked
from kit.types import KitError

ACTIVE = ("SCHEDULING", "RUNNING", "UPDATING")


@dataclass(frozen=True)
class Status:
    """The job's stage, and how far its mirror has come."""

    id: str
    url: str
    repo: str
    stage: str
    message: str | None
    step: int
    steps: int | None

    @property
    def active(self) -> bool:
        return self.stage in ACTIVE

    def __repr__(self) -> str:
        why = f" ({self.message})" if self.message else ""
        saved = "no run yet" if self.steps is None else f"step {self.step} of {self.steps}"
        ended_early = not self.active and self.stage != "COMPLETED"
        advice = " The logs say more; launching again resumes from there." if ended_early else ""
        return f"{self.stage}{why}. {self.repo} has {saved}.{advice}\n{self.url}"


def _minutes_left(run: Run) -> int:
    """Estimate from the last ten GRPO steps. Before the first, return 0."""
    recent = [row for row in run.metrics() if row["stage"] == "grpo"][-10:]
    if not recent:
        return 0
    seconds = fmean(row.get("step_time", 0) for row in recent)
    return math.ceil(seconds * max(run.config.steps - recent[-1]["step"], 0) / 60)


class Job:
    """The newest job that was launched for a repo."""

    def __init__(self, repo: str) -> None:
        self._account = sign_in("follow a job")
        self._api, self.repo = self._account.api, self._account.repo_id(repo)

    def __repr__(self) -> str:
        return f"Job({self.repo!r})"

    def status(self) -> Status:
        job = self._find()
        _, run = with_retries(f"read {self.repo}", lambda: remote_copy(self._api, self.repo))
        steps = run.record.config.steps if run.record else None
        stage, message = str(job.status.stage), job.status.message
        return Status(job.id, job.url, self.repo, stage, message, run.step, steps)

    def logs(self, follow: bool = False, tail: int | None = None) -> None:
        """Print the job's output, or its last `tail` lines. With `follow`, until it ends."""
        job = self._find()
        with explained("read the job's logs"):
            for line in self._api.fetch_job_logs(
                job_id=job.id, namespace=job.owner.name, follow=follow, tail=tail
            ):
                print(line, flush=True)

    def cancel(self) -> None:
        """Stop the job and its billing. What it has mirrored stays."""
        job = self._find()
        if job.status.stage not in ACTIVE:
            print(f"The job had already ended: {job.status.stage}.")
            return
        cancel = partial(self._api.cancel_job, job_id=job.id, namespace=job.owner.name)
        with_retries("cancel the job", cancel)
        print("The job is cancelled. Launching again resumes from its last mirrored checkpoint.")

    def pull(self, folder: str | os.PathLike[str] | None = None) -> Run:
        """Copy the run, as far as it has come, into a folder: runs/NAME unless another is given."""
        run = self._pull(folder)
        if not run.started:
            raise KitError(f"{self.repo} has no run yet. Look at the job's status and logs.")
        return run

    def watch(self, folder: str | os.PathLike[str] | None = None, every: float = 30) -> Run:
        """Pull and plot the run until the job ends. Stopping this leaves the job running."""
        from kit.plots import plot

        shown = None
        while True:
            status, run = self.status(), self._pull(folder)
            if shown != (status, rows := len(run.metrics())):
                shown = (status, rows)
                if in_notebook():
                    from IPython.display import clear_output

                    clear_output(wait=True)  # type: ignore[no-untyped-call]
                print(status, flush=True)
                if status.active and (minutes := _minutes_left(run)):
                    print(f"At its present speed, GRPO has about {minutes} min left.", flush=True)
                if rows and in_notebook():
                    plot(run)
            if not status.active:
                return self.pull(folder)
            time.sleep(every)

    def _pull(self, folder: str | os.PathLike[str] | None) -> Run:
        run = Run(folder or Path("runs", self.repo.partition("/")[2]))
        with locked(run):
            download = partial(fetch, self._api, self.repo, run.path, refresh=True)
            with_retries(f"pull {self.repo}", download)
        return Run(run.path)

    def _find(self) -> JobInfo:
        if job := newest_job(self._account, self.repo):
            return job
        raise KitError(f"{self._account.name} has launched no job for {self.repo}. Check the name.")


def label_of(repo: str) -> dict[str, str]:
    return {"grpo-kit-repo": hashlib.sha256(repo.lower().encode()).hexdigest()[:32]}


def newest_job(account: Account, repo: str) -> JobInfo | None:
    listing = partial(account.api.list_jobs, labels=label_of(repo), namespace=account.name)
    jobs = with_retries("list your jobs", lambda: list(listing()))
    return max(
        jobs, key=lambda job: job.created_at.timestamp() if job.created_at else 0, default=None
    )
