"""The benchmark's results on disk: FOLDER/TASK/ARM/curve.json, and FOLDER/TASK/start."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from kit.runs.files import read_json, write_json

ARMS = {"kit": "kit", "off": "kit, exploration off", "trl": "stock TRL"}
START, FILE = "start", "curve.json"


@dataclass(frozen=True)
class Point:
    """The model after the last step that fitted in `minutes`, and its score on each problem."""

    scores: list[float]
    machine: str
    minutes: float = 0.0
    seconds: float = 0.0  # of training, without loading, saving and evaluation
    steps: int = 0
    replies: int = 0

    @property
    def mean(self) -> float:
        return fmean(self.scores)


class Curve(BaseModel):
    """One arm on one task. The shared start is a curve of one point, with the task's baselines."""

    settings: dict[str, Any]
    points: list[Point] = []
    score_name: str = ""
    baselines: dict[str, float] = {}

    @property
    def minutes(self) -> float:
        return self.points[-1].minutes if self.points else 0.0

    @property
    def machines(self) -> str:
        return " and ".join(dict.fromkeys(point.machine for point in self.points))

    def save(self, folder: Path) -> None:
        write_json(folder / FILE, self.model_dump())


def read(folder: Path) -> Curve | None:
    saved = read_json(folder / FILE)
    return Curve.model_validate(saved) if saved else None


def read_all(folder: Path) -> dict[str, dict[str, Curve]]:
    """Return each task's start, and those of its arms that have results."""
    return {
        path.parents[1].name: {
            name: curve for name in (START, *ARMS) if (curve := read(path.parents[1] / name))
        }
        for path in sorted(folder.glob(f"*/{START}/{FILE}"))
    }
