"""The user's code that the saved runs were trained with."""

import kit


def varied(completion):
    return sum(map(ord, completion)) % 7


class Echo:
    def __init__(self, problem):
        self.number = problem.index

    def prompt(self):
        return f"Say {self.number}."

    def step(self, reply):
        return kit.Step(reward=varied(reply), done=True)


class Game(kit.Task):
    name = "game"

    def start(self, problem):
        return Echo(problem)
