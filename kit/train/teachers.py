"""Teachers score the student's samples, and add a term to each token's advantage."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from kit.model.policy import LoraPolicy
from kit.model.tree import Pair
from kit.runs.record import TeacherRecord
from kit.tasks.mixture import Mixture, parts_of
from kit.teacher import Teacher
from kit.train.teacher_models import find, host_of, log_probs
from kit.train.trajectory import Trajectory
from kit.types import KitError, Task


class Teachers:
    """A run's teachers. Making one checks them all, and their models load on first use."""

    def __init__(
        self, given: Any, student: LoraPolicy, task: Task, had: Sequence[TeacherRecord] = ()
    ) -> None:
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise KitError('Give the teachers as a list, such as teachers=["runs/small"].')
        # A bare source takes the values that did best (docs/results.md), or those the run `had`.
        values = chain(((old.weight, old.floor) for old in had), repeat((2, 0)))
        teachers = (
            one if isinstance(one, Teacher) else Teacher(one, weight=weight, floor=floor)
            for one, (weight, floor) in zip(given, values, strict=False)
        )
        self.student, self.teachers = student, [teacher for teacher in teachers if teacher.weight]
        names = [name or task.name for name in parts_of(task)]
        for teacher in self.teachers:
            if teacher.task not in ("", *names):
                raise KitError(
                    f"The teacher {teacher.source} serves the task `{teacher.task}`, but this run "
                    f"has only {', '.join(names)}. Name one of those, or leave `task` out."
                )
        self._mixed = isinstance(task, Mixture)
        self._found = [find(teacher, student) for teacher in self.teachers]
        self.records()  # this reads their weights, and refuses any that aren't plain LoRA
        self._host = cache(partial(host_of, student=student))  # one copy of each base model

    def records(self) -> list[TeacherRecord]:
        pairs = zip(self.teachers, self._found, strict=True)
        return [
            TeacherRecord(**asdict(teacher), fingerprint=found.fingerprint)
            for teacher, found in pairs
        ]

    def terms(
        self, rows: Sequence[Trajectory], step: int, temperature: float, own: Mapping[Pair, Tensor]
    ) -> dict[int, Tensor]:
        """Return what is added to each token's advantage, for the rows that have a teacher.

        `own` has the student's scores, as far as they are known. Steps count from 1.
        """
        terms: dict[int, Tensor] = {}
        for teacher, found in zip(self.teachers, self._found, strict=True):
            if not (weight := teacher.weight_at(step)):
                continue
            served = {
                i: row
                for i, row in enumerate(rows)
                if not self._mixed or teacher.task in ("", row.task)
            }
            host, pairs = self._host(found.model), [row.pair for row in served.values()]
            after = log_probs(host, found.after, pairs, temperature)
            if teacher.mode == "shift":
                before = log_probs(host, found.before, pairs, temperature)
            else:
                scored = self.student.scorer.score({*pairs} - {*own}, temperature)
                before = {pair: scores[:, 0].cpu() for pair, scores in {**own, **scored}.items()}
            for i, row in served.items():
                gap = after[row.pair] - before[row.pair]
                gap = gap if teacher.floor is None else gap.clamp(min=teacher.floor)
                terms[i] = weight * gap * torch.tensor(row.mask) + terms.get(i, 0)
        return terms
