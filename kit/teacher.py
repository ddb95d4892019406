"""`kit.Teacher`, which says how one model guides another."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Literal

from kit.types import KitError


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


@dataclass(frozen=True)
class Teacher:
    """A run, an adapter or a model, which adds a term to the advantage of each sampled token.

    `distill` adds the teacher's log-prob minus the student's, and `shift` the teacher's minus its
    own before GRPO. The weight falls in a line to 0 over `fade` steps, if that is given. With a
    `task`, it serves only that part of a mixture. A `floor` is the least that a term may be.
    """

    source: str | os.PathLike[str]
    mode: Literal["distill", "shift"] = "distill"
    weight: float = 1.0
    fade: int = 0
    task: str = ""
    floor: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike) or not os.fspath(self.source):
            raise KitError(
                f"A teacher is a run, or the folder or Hub name of an adapter or a model, not "
                f"{self.source!r}."
            )
        object.__setattr__(self, "source", os.fspath(self.source))
        for name, fits, wanted in (
            ("mode", self.mode in ("distill", "shift"), "distill or shift"),
            ("weight", _is_number(self.weight), "a number"),
            ("floor", self.floor is None or _is_number(self.floor), "a number, or None"),
            ("fade", isinstance(self.fade, int) and self.fade >= 0, "a whole number of steps"),
        ):
            if not fits:
                value = getattr(self, name)
                raise KitError(f"A teacher's {name} is {value!r}, but it must be {wanted}.")

    def weight_at(self, step: int) -> float:
        """Return the weight at a step, counted from 1."""
        return self.weight * max(1 - (step - 1) / self.fade, 0) if self.fade else self.weight
