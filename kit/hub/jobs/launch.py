"""Show what a job would cost and, on an explicit yes, start it."""

from __future__ import annotations

import hashlib
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import JobInfo

from kit.config import FREE_TO_CHANGE
from kit.hub.auth import Account, explained, has_token, sign_in
from kit.hub.jobs import parcel
from kit.hub.jobs.handle import ACTIVE, Job, label_of, newest_job
from kit.hub.jobs.plan import IMAGE, Plan, plan
from kit.hub.mirror.copies import remote_copy
from kit.hub.mirror.sync import patiently, prepare
from kit.types import KitError


def launch(task: Any, repo: str, *, yes: bool = False, **options: Any) -> Job | None:
    """Train on Hugging Face Jobs, with the run mirrored to the private `repo`.

    Without `yes=True` this is a dry run: it shows the greatest cost, rehearses the job, uploads
    nothing and returns None. The options are `rewards`, `model`, `backend`, `flavor`, `hours`,
    `task_options`, `files`, `packages`, `secrets`, `on_change` and any setting of a run;
    docs/jobs.md explains them. The schedule is `full` unless another is named.
    """
    return plan_and_launch(task, repo, yes, options)[1]


def default_repo(task: str) -> str:
    words = re.findall(r"[a-z0-9]+", Path(task).stem.lower())
    return "-".join(["grpo-kit", *words])[:64].rstrip("-")


def plan_and_launch(
    task: Any, repo: str, yes: bool, options: dict[str, Any]
) -> tuple[Plan, Job | None]:
    if not isinstance(yes, bool):
        raise KitError(f"yes is {yes!r}. Only yes=True spends money; leave it out for a dry run.")
    account = sign_in("launch a job") if yes else _account_if_any()
    if account is None:
        planned = plan(task, repo, None, **options)
    else:
        planned = plan(task, account.repo_id(repo), account.api, **options)
    print(planned, flush=True)
    if account is None or not yes:
        print("This was a dry run: nothing was uploaded or spent. Launch with yes=True (--yes).")
        return planned, None
    return planned, _submit(account, planned)


def _account_if_any() -> Account | None:
    """A dry run works without a token or a connection."""
    try:
        return sign_in("launch a job") if has_token() else None
    except KitError as error:
        print(f"Warning: {error}", file=sys.stderr)
        return None


def _submit(account: Account, planned: Plan) -> Job:
    api, repo = account.api, planned.config.mirror
    patiently(f"mirror to {repo}", lambda: prepare(account, repo, private=True))
    last = patiently("list your jobs", lambda: newest_job(account, repo))
    _, mirrored = patiently(f"read {repo}", lambda: remote_copy(api, repo))
    if last is not None and _settled(last, planned, bool(mirrored.info)):
        return Job(repo)
    if mirrored.step:
        _check_resumable(dict(mirrored.info), planned)
    commit = patiently(
        f"upload the job to {repo}",
        lambda: api.upload_file(
            path_or_fileobj=planned.parcel,
            path_in_repo=parcel.NAME,
            repo_id=repo,
            commit_message="Add what the job runs",
        ),
    )
    # Never tried twice: the first request may have started a job although its answer was lost.
    with explained("start the job"):
        started = api.run_job(
            image=IMAGE,
            command=planned.command(commit.oid, hashlib.sha256(planned.parcel).hexdigest()),
            env={"PYTHONUNBUFFERED": "1", "TQDM_MININTERVAL": "15"},
            secrets={**planned.secrets, "HF_TOKEN": api.token},
            flavor=planned.flavor.name,
            timeout=planned.minutes * 60,
            name="grpo-kit",
            labels={**label_of(repo), "grpo-kit-work": planned.identity},
            namespace=account.name,
        )
    resumes = f" The mirror is at step {mirrored.step}." * bool(mirrored.step)
    print(f"Launched {started.url}{resumes}")
    return Job(repo)


def _settled(last: JobInfo, planned: Plan, mirrored: bool) -> bool:
    """Say whether the last job makes this one needless, so that a repeated cell pays once."""
    same = (last.labels or {}).get("grpo-kit-work") == planned.identity
    if last.status.stage in ACTIVE and not same:
        raise KitError(
            f"A job with other settings is still writing {planned.config.mirror}: {last.url}. "
            "Cancel it, or name another repo."
        )
    if last.status.stage in ACTIVE:
        print(f"This job is already running, so no other was launched: {last.url}")
        return True
    if same and mirrored and last.status.stage == "COMPLETED":
        print("This job has already finished, so no other was launched. Raise `steps` to go on.")
        return True
    return False


def _check_resumable(saved: dict[str, Any], planned: Plan) -> None:
    """Name changed settings here, where that is free. The job checks the rest as it starts."""
    if planned.on_change == "restart":
        return
    repo, model = planned.config.mirror, saved.get("model", {}).get("name", planned.model)
    if model != planned.model:
        raise KitError(
            f"The run in {repo} trains {model}, and can't continue on {planned.model}. Name its "
            'model or another repo, or pass on_change="restart" (--on-change).'
        )
    if planned.on_change == "continue":
        return
    if teachers := ", ".join(teacher["source"] for teacher in saved.get("teachers", ())):
        raise KitError(
            f"The run in {repo} has teachers ({teachers}), and a job can't take teachers. Resume "
            "it with kit.grpo or `python -m kit train`, name another repo, or pass "
            'on_change="continue" (--on-change) to go on without them.'
        )
    old = saved.get("config", {})
    changes = [
        f"{name} was {old[name]!r} and is now {value!r}"
        for name, value in asdict(planned.config).items()
        if name not in FREE_TO_CHANGE and old.get(name, value) != value
    ]
    if changes:
        raise KitError(
            f"The run in {repo} was started differently: {'; '.join(changes)}. "
            'Name another repo, or pass on_change="continue" or "restart" (--on-change).'
        )
