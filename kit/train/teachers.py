"""Teachers score the student's samples, and add a term to each token's advantage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.model.teacher import find, fitted, hosts_of
from kit.tasks.mixture import Mixture, parts_of
from kit.train.trajectory import Trajectory
from kit.types import KitError, Task, Teacher


@dataclass(frozen=True)
class TeacherScores:
    """One teacher's log-probs of a reply. `before` is None where the student's stand in for it."""

    after: Tensor
    before: Tensor | None
    weight: float
    floor: float | None

    def term(self, student: Tensor) -> Tensor:
        gap = self.after - (student[: len(self.after)] if self.before is None else self.before)
        return self.weight * (gap if self.floor is None else gap.clamp(min=self.floor))


@dataclass(frozen=True)
class _LoadedTeacher:
    """`host` is a copy of the teacher's base model, which its adapter weights are swapped into."""

    teacher: Teacher
    host: LoraPolicy
    after: adapter.Weights
    before: adapter.Weights


class Teachers:
    """A run's teachers. Making one checks them all, and their models load on first use."""

    def __init__(self, teachers: Sequence[Teacher], student: LoraPolicy, task: Task) -> None:
        self.student = student
        self.teachers = [teacher for teacher in teachers if teacher.weight]
        names = [name or task.name for name in parts_of(task)]
        for teacher in self.teachers:
            if teacher.task not in ("", *names):
                raise KitError(
                    f"The teacher {teacher.source} serves the task `{teacher.task}`, but this run "
                    f"has only {', '.join(names)}. Name one of those, or leave `task` out."
                )
        self._mixed = isinstance(task, Mixture)
        self._found = [find(teacher, student) for teacher in self.teachers]

    def entries(self) -> list[dict[str, Any]]:
        """Describe the teachers for run.json."""
        pairs = zip(self.teachers, self._found, strict=True)
        return [asdict(teacher) | {"fingerprint": found.fingerprint} for teacher, found in pairs]

    @cached_property
    def _loaded(self) -> list[_LoadedTeacher]:
        hosts = hosts_of(self._found, self.student)
        return [
            _LoadedTeacher(teacher, host, fitted(found.after, host), fitted(found.before, host))
            for teacher, found in zip(self.teachers, self._found, strict=True)
            for host in [hosts[found.model]]
        ]

    def _active(self, step: int) -> list[_LoadedTeacher]:
        if not any(teacher.weight_at(step) for teacher in self.teachers):
            return []
        return [loaded for loaded in self._loaded if loaded.teacher.weight_at(step)]

    def borrows_student(self, step: int) -> bool:
        """Whether a teacher's weights go in the student's place at this step, counted from 1."""
        return any(loaded.host is self.student for loaded in self._active(step))

    def score(
        self, trajectories: Sequence[Trajectory], step: int, temperature: float
    ) -> dict[int, list[TeacherScores]]:
        """Return the teachers' scores of each trajectory that has a teacher at this step."""
        scores: dict[int, list[TeacherScores]] = {}
        for loaded in self._active(step):
            teacher, host = loaded.teacher, loaded.host
            served = {
                i: trajectory.pair
                for i, trajectory in enumerate(trajectories)
                if not self._mixed or teacher.task in ("", trajectory.task)
            }
            pairs = [*served.values()]
            after = host.log_probs_with(loaded.after, pairs, temperature)
            before: Sequence[Tensor | None] = [None] * len(pairs)
            if teacher.mode == "shift":
                before = host.log_probs_with(loaded.before, pairs, temperature)
            for i, now, then in zip(served, after, before, strict=True):
                own = TeacherScores(now, then, teacher.weight_at(step), teacher.floor)
                scores.setdefault(i, []).append(own)
        return scores
