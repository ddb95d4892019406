"""Trains one arm on one task against the clock, and scores it along the way."""

from __future__ import annotations

import platform
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit import api
from kit.bench.learning import curves
from kit.bench.learning.curves import Curve, Point
from kit.bench.models import resolve
from kit.config import Config
from kit.evaluation.measure import measure, plan_of
from kit.hardware import default_backend
from kit.restore import at_stage, load_model
from kit.runs import stages
from kit.runs.folder import Run
from kit.runs.stopping import seconds_trained
from kit.tasks.load import load_task
from kit.tasks.tools import questions_of
from kit.teacher import Teacher
from kit.types import Task

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy

# An arm yields this at each mark, while the policy has that moment's weights.
_Progress = tuple[float, float, int, int]  # the mark in minutes, seconds, steps and replies

_ENDLESS = 100_000  # steps, so that the clock ends an arm

# No warm start shows a true reply. Nothing validates, or stops a run that isn't learning.
_FIXED: dict[str, Any] = {
    "schedule": "smoke",
    "demonstrations": "format",
    "validate_every": 0,
    "guards": False,
    "save_every": 0,
}


def train_until(
    seconds: float, policy: LoraPolicy, task: Task, folder: Path, settings: Any, **for_grpo: Any
) -> list[dict[str, Any]]:
    """Go on with GRPO while another step fits in `seconds`, and return the rows of all steps.

    The run is told its time, as a user's would be, since the exploration rule is paced by it.
    """

    def steps_so_far() -> list[dict[str, Any]]:
        rows = [row for row in Run(folder).metrics() if row["stage"] == "grpo"]
        return rows[: stages.steps_taken(folder)]

    if not steps_so_far():  # a run that began with a budget would set some of it aside
        api.grpo(policy, task, Run(folder, **settings | {"steps": 1}), **for_grpo)
    rows = steps_so_far()
    left = seconds - sum(row["step_time"] for row in rows)
    if left > rows[-1]["step_time"]:
        earlier = [row for row in Run(folder).metrics() if row["stage"] != "grpo"]
        minutes = (seconds_trained([*earlier, *rows]) + left) / 60
        run = Run(folder, **settings | {"steps": _ENDLESS, "minutes": minutes})
        api.grpo(policy, task, run, **for_grpo)
    return steps_so_far()


def _machine(policy: LoraPolicy) -> str:
    import torch

    if policy.loaded.hardware.gpu:
        return policy.loaded.hardware.name
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()}, threads: {torch.get_num_threads()}"


def _kit(
    policy: LoraPolicy, task: Task, start: Run, folder: Path, settings: Any, marks: Sequence[float]
) -> Iterator[_Progress]:
    if not stages.steps_taken(folder):
        without = shutil.ignore_patterns(curves.FILE)
        shutil.copytree(start, folder, ignore=without, dirs_exist_ok=True)
    teachers = [Teacher(**teacher) for teacher in settings.pop("teachers", ())]
    for mark in marks:
        rows = train_until(60 * mark, policy, task, folder, settings, teachers=teachers)
        replies = sum(row["completions/count"] for row in rows)
        with at_stage(policy, Run(folder), "grpo"):
            yield mark, sum(row["step_time"] for row in rows), len(rows), replies


def _stock(
    policy: LoraPolicy, task: Task, settings: Any, marks: Sequence[float]
) -> Iterator[_Progress]:
    from kit.bench.learning.stock import train_stock
    from kit.model import adapter

    for mark, saved in train_stock(policy, task, Config(**settings), marks).items():
        adapter.assign(policy.model, saved.weights)
        yield mark, saved.seconds, saved.steps, saved.replies


def train_arm(
    arm: str, folder: str, source: Any, marks: Sequence[float], setup: Any, settings: Any
) -> dict[str, Any]:
    """Make the task's shared start if it is missing, and then add to the arm's curve.

    `marks` are the minutes of training after which to score it.
    Any arm but `trl` is the kit with `settings`, among which may be a list of `teachers`.
    """
    task, own, shared = load_task(**source), Path(folder, arm), _FIXED | setup["settings"]
    backend = "transformers" if arm == "trl" else default_backend()
    model = resolve(setup["model"], Path(folder).parent)
    policy = load_model(model, backend=backend, precision=setup.get("precision"))
    if questions_of(task).answer_labels and not shared.get("max_new_tokens"):
        # One reply that runs on holds up its whole step, and TRL pads the others to its length.
        lengths = (len(policy.renderer.encode(label)) for label in questions_of(task).answer_labels)
        shared["max_new_tokens"] = max(lengths) + 2
    start = Run(Path(folder, curves.START), **shared)
    api.warm_start(policy, task, start)
    evaluation = Config(**shared, validation_episodes=shared["eval_episodes"])
    plan, machine = plan_of(task, evaluation, setup["split"]), _machine(policy)

    if not (first := curves.read(start.path)):
        found = measure(policy, task, plan, task.rewards)
        point = Point(list(found.scores), machine)
        first = Curve(settings=setup, points=[point], score_name=found.score_name)
        for name, baseline in task.baselines().items():
            first.baselines[name] = measure(baseline, task, plan, task.rewards).mean
        first.save(start.path)

    # Stock TRL saves no checkpoint here, so with more minutes it starts again.
    curve = (arm != "trl" and curves.read(own)) or Curve(settings=settings)
    marks = [mark for mark in marks if mark > curve.minutes]
    if arm == "trl":
        training = _stock(policy, task, shared | settings, marks)
    else:
        training = _kit(policy, task, start, own, shared | settings, marks)
    for mark, seconds, steps, replies in training:
        before = (curve.points or first.points)[-1]
        scores = before.scores
        if steps != before.steps:
            scores = list(measure(policy, task, plan, task.rewards).scores)
        curve.points.append(Point(scores, machine, mark, seconds, steps, replies))
        curve.save(own)
    return {}
