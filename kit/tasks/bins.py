"""A picture task that has no true replies to show, so only the reward can teach it."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

from PIL import Image, ImageColor, ImageDraw

from kit.types import Message, Problem, Step, Task

SHAPES = ("circle", "square", "triangle", "star", "cross")
_BINS = {"circle": "B", "triangle": "C", "star": "A"}
_QUESTION = "Which bin does this part go in: A, B or C? Reply with the letter."


def draw_shape(shape: str, rng: random.Random, size: int = 224) -> Image.Image:
    """Draw a shape of any colour, size, place and angle, on a pale background with specks."""

    def colour(lightness: int) -> tuple[int, ...]:
        return ImageColor.getrgb(f"hsl({rng.randrange(360)}, 70%, {lightness}%)")

    image = Image.new("RGB", (size, size), colour(90))
    pen, radius, turn = ImageDraw.Draw(image), size * rng.uniform(0.18, 0.36), rng.random()
    for _ in range(25):
        pen.circle((rng.randrange(size), rng.randrange(size)), rng.randint(1, 3), colour(60))
    x, y = (rng.uniform(radius, size - radius) for _ in "xy")
    corners = {  # each as a share of a whole turn, and of the radius
        "circle": [(n / 48, 1.0) for n in range(48)],
        "square": [(n / 4, 1.0) for n in range(4)],
        "triangle": [(n / 3, 1.0) for n in range(3)],
        "star": [(n / 10, 1 - 0.58 * (n % 2)) for n in range(10)],
        "cross": [
            (n / 4 + a, r) for n in range(4) for a, r in ((-0.04, 1), (0.04, 1), (1 / 8, 0.35))
        ],
    }[shape]
    angles = [(math.tau * (share + turn), radius * reach) for share, reach in corners]
    pen.polygon([(x + r * math.cos(a), y + r * math.sin(a)) for a, r in angles], colour(40))
    return image


@dataclass(frozen=True)
class _Part:
    image: Image.Image
    bin: str

    def prompt(self) -> list[Message]:
        parts = [{"type": "image", "image": self.image}, {"type": "text", "text": _QUESTION}]
        return [{"role": "user", "content": parts}]

    def step(self, reply: str) -> Step:
        letter = reply.strip(" \n.")
        info = {"solved": letter == self.bin, "valid": letter in _BINS.values()}
        return Step(reward=float(letter == self.bin), done=True, info=info)


class BinsTask(Task):
    """Sort parts into bins. A part's shape decides its bin, and the prompt doesn't say how."""

    name = "bins"
    credit = "state"
    max_turns = 1
    max_new_tokens = 4
    score_name = "accuracy"

    def size(self, split: str) -> int:
        return {"train": 96, "validation": 24}.get(split, 64)

    def start(self, problem: Problem) -> _Part:
        shape = list(_BINS)[problem.index % len(_BINS)]
        return _Part(draw_shape(shape, random.Random(problem.seed)), _BINS[shape])

    def problem(self, split: str, level: int, index: int) -> Problem:
        return Problem(split, level, index % self.size(split))
