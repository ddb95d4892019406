"""The table that notebook 02 trains on until it is given another.

Its 250 messages to a bike shop are made up. A language model wrote and labelled them for the kit.
"""

from __future__ import annotations

import random
import shutil
from pathlib import Path

from kit.pictures import Picture, pictures_in, without_pictures
from kit.rollout import first_prompt
from kit.tasks.bins import SHAPES, draw_shape
from kit.types import Task

_TABLE = Path(__file__).with_name("bike_shop.csv")


def example_table() -> str:
    """Copy the table to the working folder, unless it is there already, and return its name."""
    if not Path(_TABLE.name).exists():
        shutil.copyfile(_TABLE, _TABLE.name)
    return _TABLE.name


def example_pictures() -> Path:
    """Draw 100 shapes into a folder for each kind, here, unless that is there already."""
    folder, rng = Path("shapes"), random.Random(0)
    for shape in () if folder.exists() else SHAPES:
        (folder / shape).mkdir(parents=True)
        for number in range(20):
            draw_shape(shape, rng).save(folder / shape / f"{number}.png")
    return folder


def question_about(task: Task, file: str = "") -> tuple[str, Picture]:
    """Return a held-out question, and the picture in `file` or else the question's own."""
    prompt = first_prompt(task, task.problem("test", 0, 0))
    picture = Picture.of(file) if file else pictures_in(prompt)[0]
    return without_pictures(prompt[-1]["content"]), picture
