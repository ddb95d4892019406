"""Everything about a job that can be settled before money is spent."""

from __future__ import annotations

import importlib.metadata
import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from kit.config import Config, configure
from kit.evaluation.behaviour import signature
from kit.hub import bundle
from kit.hub.auth import check_name
from kit.hub.errors import explained
from kit.hub.jobs import archive, cost, rehearsal
from kit.hub.jobs.dependencies import Dependencies
from kit.hub.jobs.options import read_options
from kit.rewards.scoring import as_rewards
from kit.runs import record
from kit.runs.files import read_json
from kit.runs.folder import Run
from kit.secrets import hub_token
from kit.seeds import seed_of
from kit.tasks.load import default_model, load_task, shows_pictures
from kit.teacher import Teacher
from kit.templating import render
from kit.types import KitError

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"  # pickled code needs the same one
IMAGE = f"ghcr.io/astral-sh/uv:python{PYTHON}-bookworm"

# A resumed run keeps the settings that aren't given again, apart from these, which a job relies on.
_ALWAYS_SENT = ("schedule", "mirror", "mirror_private", "report_to")


@dataclass(frozen=True)
class Plan:
    """A job that is ready to launch. `identity` is equal for two that would do the same work."""

    task: str
    model: str
    rewards: Sequence[str]
    teachers: Sequence[str]
    config: Config
    settings: Mapping[str, Any]  # the part of `config` that replaces a resumed run's own
    on_change: str
    flavor: cost.Flavor
    server_gpus: int
    shard: bool
    minutes: int
    files: Sequence[str]
    requirements: Sequence[str]
    identity: str
    secrets: Mapping[str, str] = field(repr=False)
    archive: bytes = field(repr=False)

    def command(self, commit: str) -> list[str]:
        """Return what the job runs, once its archive has been uploaded in `commit`."""
        packages = [word for package in self.requirements for word in ("--with", package)]
        cards = self.flavor.gpus - self.server_gpus, bool(self.server_gpus)
        start = archive.start_arguments(self.archive, self.config.mirror, commit, *cards)
        return ["uv", "run", "--no-project", "--python", PYTHON, *packages, "python", *start]

    def summary(self) -> dict[str, Any]:
        return {
            "repo": self.config.mirror,
            "task": self.task,
            "model": self.model,
            "rewards": list(self.rewards),
            "teachers": list(self.teachers),
            "flavor": self.flavor.name,
            "gpus": self.flavor.gpus,
            "server_gpus": self.server_gpus,
            "shard": self.shard,
            "timeout_minutes": self.minutes,
            "dollars_per_hour": round(self.flavor.dollars_per_hour, 4),
            "max_cost": cost.most_it_costs(self.flavor, self.minutes),
            "image": IMAGE,
            "files": list(self.files),
            "requirements": list(self.requirements),
            "secrets": sorted({"HF_TOKEN", *self.secrets}),
            "config": asdict(self.config),
        }

    def __str__(self) -> str:
        values = {"pins": bundle.requirements(), "is_listed": self.flavor.is_listed}
        return render("hub/jobs/plan.txt", **self.summary(), **values).rstrip()


def plan(source: Any, repo: str, api: HfApi | None, **given: Any) -> Plan:
    """Pack a job and rehearse it. With a client, the price and the model are checked on the Hub."""
    check_name(repo)
    options, config = read_options(repo, given)
    flavor = cost.flavor_of(options.flavor, api)
    if options.server and flavor.gpus < 2:
        raise KitError(
            "A server takes GPUs of its own. Choose a flavor with several, such as l4x4."
        )
    server_gpus = flavor.gpus // 2 * options.server
    secrets = dict(options.secrets or {})
    if token := hub_token():
        secrets["HF_TOKEN"] = token

    task = load_task(source, **(options.task_options or {}))
    model = _model_name(options.model or default_model(task), api)
    if options.server and shows_pictures(task):
        raise KitError("The kit sends a server only text. To use pictures, leave out `server`.")
    if "schedule" not in given and task.demonstrates != "moves":  # `full` is for environments
        given |= {"schedule": "auto"}
        options, config = read_options(repo, given)
    prompt_chars = len(rehearsal.outline(task)["first prompt"])
    minutes = cost.minutes_for(config, task, prompt_chars, model, flavor)
    minutes = math.ceil(options.hours * 60) if options.hours else minutes
    if config.schedule == "auto" and not config.minutes:
        given |= {"minutes": cost.budget_within(minutes)}
        config = configure(config, minutes=given["minutes"])
    chosen = None if options.rewards is None else as_rewards(options.rewards)
    rewards = chosen or as_rewards(task.rewards)
    recipe = task.source
    if isinstance(source, str | os.PathLike):  # these options may hold functions, unlike `source`
        recipe = {"source": os.fspath(source), "options": options.task_options or {}}
    if shows_pictures(task) and task.size("train"):  # a pickle has their files in it
        recipe = None

    pickler = f"cloudpickle=={importlib.metadata.version('cloudpickle')}"
    reporter = [] if config.report_to == "none" else [config.report_to]
    needed = Dependencies([*bundle.requirements(), pickler, *reporter, *options.packages])
    for file in options.files:
        needed.add_path(file)
    sent = {*_ALWAYS_SENT, *given}
    settings = {name: value for name, value in asdict(config).items() if name in sent}
    job: dict[str, Any] = {"config": settings, "loading": {"model": model, **options.loading()}}
    teachers = [_teacher(one, needed, api) for one in options.teachers]
    job |= {"teachers": teachers} if teachers else {}
    cards = {"gpus": flavor.gpus - server_gpus, "server_gpus": server_gpus}
    packed = archive.pack(
        {**job, "on_change": options.on_change, **cards},
        task,
        recipe,
        chosen,
        needed,
        secrets,
    )
    outline = rehearsal.check(packed, secrets, task, uses_own_rewards=chosen is None)

    work = job | {"config": asdict(config)}
    return Plan(
        task=task.name,
        model=model,
        rewards=[reward.name for reward in rewards],
        teachers=[one if isinstance(one, str) else one["source"] for one in teachers],
        config=config,
        settings=settings,
        on_change=options.on_change,
        flavor=flavor,
        server_gpus=server_gpus,
        shard=bool(options.shard),
        minutes=minutes,
        files=sorted(needed.files),
        requirements=list(needed.packages.values()),
        identity=f"{seed_of(work, task.name, outline, signature(task, rewards)):016x}",
        secrets=secrets,
        archive=packed,
    )


def _teacher(given: Any, needed: Dependencies, api: HfApi | None) -> str | dict[str, Any]:
    """Return a teacher as the job should read it. A run or an adapter here is sent along."""
    teacher = given if isinstance(given, Teacher) else Teacher(given)
    folder = Path(teacher.source).expanduser()
    if (folder / record.FILE).is_file():
        base = Run(folder).record.model.name
    else:
        base = (read_json(folder / "adapter_config.json") or {}).get("base_model_name_or_path", "")
    name = _model_name(base or teacher.source, api)
    source = needed.add_path(folder) if base else name
    return asdict(teacher) | {"source": source} if isinstance(given, Teacher) else source


def _model_name(model: object, api: HfApi | None) -> str:
    if not isinstance(model, str | os.PathLike):
        raise KitError("A loaded model can't be sent to a job. Give its Hub name as model=.")
    name = str(model)
    if os.path.exists(name):
        raise KitError(
            f"The model folder {name} can't be sent to a job. Upload it with "
            f"`hf upload NAME {name} --private`, and give its Hub name."
        )
    check_name(name)
    if api is not None:
        with explained(f"give a job the model {name}"):
            api.auth_check(name)
    return name
