"""A small generated reading task that needs no download."""

from __future__ import annotations

import random

from kit.seeds import seed_of
from kit.tasks.questions import QuestionTask, check_reply, owns
from kit.types import Problem

NAMES = ("Ann", "Ben", "Dan", "Eva", "Joe", "Kim", "Leo", "Max", "Sam", "Tom")


class LookupTask(QuestionTask):
    """Say which room someone is in. Level 0 lists four people, and each level adds two."""

    name = "lookup"
    levels = 3
    max_new_tokens = 10

    def __init__(self, system: str = "Answer briefly.", reply: str = "") -> None:
        self.system, self.reply = system, check_reply(reply)

    def problem(self, split: str, level: int, index: int) -> Problem:
        rng, count = random.Random(seed_of(self.name, split, level, index)), 4 + 2 * level
        while True:
            people = rng.sample(NAMES, count)
            rooms = dict(zip(people, rng.sample(range(1, 10), count), strict=True))
            facts = " ".join(f"{who} is in room {room}." for who, room in rooms.items())
            who = rng.choice(people)
            prompt = f"{facts} Which room is {who} in?"
            if owns(split, prompt):
                return Problem(split, level, index, {"prompt": prompt, "answer": str(rooms[who])})

    def introduction(self, levels: int) -> str:
        people = "4" if levels == 1 else f"4 to {2 + 2 * levels}"
        return (
            "The model reads who is in which room, and says where one person is. "
            f"Each problem lists {people} people."
        )
