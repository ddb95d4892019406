"""Holds a run for a stage: locks it, restores its mirror, checks it, and keeps it safe after."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.config import Config, configure
from kit.evaluation import behaviour
from kit.lifecycle.describe import describe
from kit.lifecycle.lengths import check_prompts
from kit.lifecycle.planning import settle
from kit.restore import at_stage, follow
from kit.runs import checkpoints, drive, record, stages, trust
from kit.runs.folder import Run, locked, register
from kit.runs.record import Probe, TeacherRecord
from kit.tasks import leaks
from kit.train import ranks
from kit.types import KitError, Reward, Task

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy

_NEW_PROBES = 4  # how many of the policy's replies are added to the probes at a checkpoint


class Interrupted(KeyboardInterrupt):
    """Halts Run all, without a traceback that would look like a crash."""

    def _render_traceback_(self) -> list[str]:
        return ["Stopped. What was finished is saved; run this again to carry on."]


@contextmanager
def stopping_quietly() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as stop:
        raise (Interrupted() if type(stop) is KeyboardInterrupt else stop) from None


def check_order(task: object, run: object) -> None:
    if not isinstance(run, Run) or not isinstance(task, Task):
        raise KitError("Pass the policy, then a task from kit.load_task, then a kit.Run.")


@dataclass
class Held:
    """A run that this process is writing."""

    policy: LoraPolicy
    task: Task
    run: Run
    rewards: Sequence[Reward]
    push: Callable[[], object] = lambda: None  # starts copying what is saved to the mirror
    checked: bool = False

    def plan(
        self, rewards: Sequence[Reward], *, skips_warm_start: bool = False, began: float = 0.0
    ) -> bool:
        """Choose the settings that are still open, and say whether there were any."""
        policy, run, began = self.policy, self.run, began or time.monotonic()
        planned = ranks.on_first(
            lambda: settle(policy, self.task, run, rewards, skips_warm_start, began)
        )
        run.config = ranks.on_first(lambda: run.config)
        follow(policy, run)
        return planned

    def before_training(self) -> None:
        """Check the prompts, and secure the work that training is about to build on."""

        def work() -> None:
            check_prompts(self.policy, self.task, self.run.config)
            stages.protect_result(self.run.path)

        if not self.checked:
            ranks.on_first(work)
        self.checked = True

    def on_save(self) -> None:
        """After a checkpoint, see how the latest replies are scored, and mirror the run."""
        saved = self.run.record
        has_room = self.rewards and len(saved.behaviour.probes) < behaviour.MOST_PROBES
        latest = self.run.samples()[-_NEW_PROBES:] if has_room else []
        probes = [Probe(index=0, replies=[sample["reply"]]) for sample in latest]
        seen = behaviour.extend(self.task, self.rewards, saved.behaviour, probes)
        if seen != saved.behaviour:
            record.write(self.run.path, saved.model_copy(update={"behaviour": seen}))
        self.push()


_held: dict[Run, Held] = {}


@contextmanager
def hold(
    policy: LoraPolicy,
    task: Task,
    run: Run,
    *,
    trains: bool = False,
    last: bool = False,
    rewards: Sequence[Reward] = (),
    teachers: Sequence[Any] | None = None,
) -> Iterator[Held]:
    """Hold a run, unless an outer call already does. Only GRPO gives `rewards` and `teachers`.

    Only a `last` stage, or one that fails, waits until the mirror and Drive have everything.
    """
    check_order(task, run)
    if run in _held:
        yield _held[run]
        _held[run].push()
        return
    held = Held(policy, task, run, rewards)

    def begin() -> Config:
        # Unmounting Drive would take the weights away from a model that is read from there.
        if drive.holds(run.path) and not drive.holds(Path(policy.loaded.name)):
            _when_over(stack, last, drive.flush)
        stack.enter_context(locked(run))
        _drop_unasked_uploads(run)
        if run.config.mirror:
            held.push = _restore_mirror(stack, run, last)
            _drop_unasked_uploads(run)
        run.follow_plan()
        held.task = leaks.split_as_before(task, run.record.task)
        if not task.exploration:
            run.given["exploration"] = "off"
            run.read_settings()
        if run.config.trl or run.config.report_to != "none":
            from kit.train import arguments

            arguments.check(run.config, policy.loaded)
        _register(held, teachers, trains)
        stack.callback(held.push)
        return run.config

    with stopping_quietly(), ExitStack() as stack:
        run.config = ranks.on_first(begin)  # the mirror or the record may have settled it
        if run.config.batch_tokens:
            policy.budget.tokens = run.config.batch_tokens
        follow(policy, run)
        _held[run] = held
        stack.callback(_held.pop, run)
        yield held


def _drop_unasked_uploads(run: Run) -> None:
    if off := trust.unasked_uploads(run.record, run.given):
        had = ", ".join(trust.uploads(run.record.config)[key] for key in off)
        print(f"The run has {had}, which you haven't given on this machine, so that is now off.")
        run.given |= off
        run.config = configure(run.config, **off)


def _when_over(stack: ExitStack, last: bool, wait: Callable[[], object]) -> None:
    @stack.push
    def on_exit(failure: object, *_: object) -> None:
        if last or failure:
            wait()


def _restore_mirror(stack: ExitStack, run: Run, last: bool) -> Callable[[], object]:
    from kit.hub.mirror.sync import mirror_of

    mirror, started = mirror_of(run.path, run.config.mirror, run.config.mirror_private), run.started
    _when_over(stack, last, mirror.close)
    mirror.restore()
    if not started and run.started:  # a run from the mirror keeps its settings too
        run.read_settings()
    return mirror.push


def _register(held: Held, teachers: Sequence[Any] | None, trains: bool) -> None:
    run, task, saved = held.run, held.task, held.run.record
    parts = describe(held.policy, task, held.rewards, saved.behaviour)
    parts["task"] = parts["task"].model_copy(
        update={"split_by_wording": saved.task.split_by_wording}
    )
    if teachers is not None:
        parts["teachers"] = [TeacherRecord.model_validate(teacher) for teacher in teachers]
    register(run, **parts)
    folder = stages.base_folder(run.path)
    if held.policy.loaded.adapter and checkpoints.damage(folder):
        with at_stage(held.policy, run, "base"):  # so that the run doesn't depend on the original
            checkpoints.write(folder, held.policy.files([]))

    now = run.record
    named = [*trust.uploads(run.config).values(), *(reward.source for reward in held.rewards)]
    trust.note(
        now, filter(None, [*named, *(trust.loaded_by(**task.source) if task.source else ())])
    )
    if now.id == saved.id and stages.latest(run.path):
        was, precision = saved.environment.precision, now.environment.precision
        if was not in ("", precision):
            print(f"The run was last used in {was}, and the model is now loaded in {precision}.")
        other_data = saved.task.fingerprint != task.fingerprint and task.size("test") is not None
        if other_data and not (run.path / leaks.FILE).exists():
            print("Warning: the held-out questions may include some that this run has trained on.")
    if trains and now.task.fingerprint == task.fingerprint:
        leaks.note_training(task, run.path)
