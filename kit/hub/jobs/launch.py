"""Show what a job would cost and, on an explicit yes, start it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from huggingface_hub import JobInfo

from kit.config import configure
from kit.display import how_to_turn_on, setting_here
from kit.hub.auth import Account, sign_in
from kit.hub.errors import explained, warn, with_retries
from kit.hub.jobs import archive
from kit.hub.jobs.handle import ACTIVE, Job, label_of, newest_job
from kit.hub.jobs.plan import IMAGE, Plan, plan
from kit.hub.mirror.compare import remote_copy
from kit.hub.mirror.sync import prepare
from kit.runs import changes
from kit.runs.record import RunRecord
from kit.secrets import hub_token
from kit.types import KitError

_WORK = "grpo-kit-work"  # the label that holds a job's `identity`


def launch(task: Any, repo: str, *, yes: bool = False, **options: Any) -> Job | None:
    """Train on Hugging Face Jobs, with the run mirrored to the private `repo`.

    Without `yes=True` this is a dry run: it shows the greatest cost, rehearses the job, uploads
    nothing and returns None. The options are `rewards`, `model`, `backend`, `flavor`, `hours`,
    `task_options`, `teachers`, `server`, `shard`, `files`, `packages`, `secrets`, `on_change` and
    any setting of a run; docs/jobs.md explains them. The schedule is `full` unless one is named.
    """
    return plan_and_launch(task, repo, yes, options)[1]


def plan_and_launch(
    task: Any, repo: str, yes: bool, options: dict[str, Any]
) -> tuple[Plan, Job | None]:
    if not isinstance(yes, bool):
        raise KitError(f"yes is {yes!r}. Only yes=True spends money; leave it out for a dry run.")
    account = None
    try:
        account = sign_in("launch a job") if yes or hub_token() else None
    except KitError as error:
        if yes:
            raise
        warn(str(error))  # a dry run works without a token or a connection
    repo, api = (account.repo_id(repo), account.api) if account else (repo, None)
    planned = plan(task, repo, api, **options)
    print(planned, flush=True)
    if account is None or not yes:
        how = how_to_turn_on("yes", "SPEND_MONEY")
        print(f"This was a dry run: nothing was uploaded or spent. To launch, {how}.")
        return planned, None
    _submit(account, planned)
    return planned, Job(repo)


def _submit(account: Account, planned: Plan) -> None:
    api, repo = account.api, planned.config.mirror
    prepare(api, repo, private=True)
    last = newest_job(account, repo)
    _, mirrored = with_retries(f"read {repo}", lambda: remote_copy(api, repo))
    if last is not None and _is_repeat(last, planned, has_run=mirrored.record is not None):
        return
    if mirrored.record and mirrored.step and planned.on_change != "restart":
        _check_resumable(mirrored.record, planned)
    commit = with_retries(
        f"upload the job to {repo}",
        lambda: api.upload_file(
            path_or_fileobj=planned.archive,
            path_in_repo=archive.NAME,
            repo_id=repo,
            commit_message="Add what the job runs",
        ),
    )
    # Never tried twice: the first request may have started a job although its answer was lost.
    with explained("start the job"):
        started = api.run_job(
            image=IMAGE,
            command=planned.command(commit.oid),
            env={"PYTHONUNBUFFERED": "1", "TQDM_MININTERVAL": "15"},
            secrets={**planned.secrets, "HF_TOKEN": api.token},
            flavor=planned.flavor.name,
            timeout=planned.minutes * 60,
            name="grpo-kit",
            labels={**label_of(repo), _WORK: planned.identity},
            namespace=account.name,
        )
    print(f"Launched {started.url}")
    if mirrored.step:
        print(f"The mirror is at step {mirrored.step}.")


def _is_repeat(last: JobInfo, planned: Plan, has_run: bool) -> bool:
    """Say whether the last job does the same work, so that a cell run twice pays once."""
    same = (last.labels or {}).get(_WORK) == planned.identity
    if last.status.stage in ACTIVE:
        if not same:
            raise KitError(
                f"A job with other settings is still writing {planned.config.mirror}: {last.url}. "
                "Cancel it, or name another repo."
            )
        print(f"This job is already running, so no other was launched: {last.url}")
        return True
    if same and has_run and last.status.stage == "COMPLETED":
        steps = setting_here("steps")
        print(f"This job has already finished, so no other was launched. Raise {steps} to go on.")
        return True
    return False


def _check_resumable(saved: RunRecord, planned: Plan) -> None:
    """Name changed settings here, where that is free. The job checks the rest as it starts."""
    run = f"The run in {planned.config.mirror}"
    if planned.model not in (saved.model.name, saved.model.adapter):
        raise KitError(
            f"{run} trains {saved.model.name}, and can't continue on {planned.model}. Name its "
            'model or another repo, or pass on_change="restart" (--on-change).'
        )
    if planned.on_change == "continue":
        return
    if saved.teachers and not planned.teachers:
        raise KitError(
            f"{run} has teachers ({', '.join(teacher.source for teacher in saved.teachers)}). Give "
            'them again, or pass on_change="continue" (--on-change) to go on without them.'
        )
    wanted = configure(saved.config, **planned.settings)
    wanted = replace(wanted, levels=wanted.levels or saved.all_levels)
    if changed := changes.of_settings(saved.config, wanted):
        raise KitError(
            f"{run} was started differently: {'; '.join(changed)}. "
            'Name another repo, or pass on_change="continue" or "restart" (--on-change).'
        )
