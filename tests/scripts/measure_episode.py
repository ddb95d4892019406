"""Print what one conversation costs at 10 and 100 turns: python -m tests.scripts.measure_episode"""

import tempfile
import time

import kit
from kit.rollout import play
from kit.types import Reply, Sampling
from tests import tiny


class Chatter(kit.Task):
    def __init__(self, turns):
        self.max_turns = turns

    def start(self, problem):
        return self

    def prompt(self):
        return "Go on."

    def step(self, reply):
        return kit.Step()


class WithoutModel:
    """Does all that a policy does but run the model: it builds each prompt's token ids."""

    def __init__(self, chat):
        self.renderer = chat

    def sample(self, queries, n, sampling):
        ids = self.renderer.encode("align title")
        return [[Reply("align title", ids, self.renderer.prompt(query))] * n for query in queries]


def cost(policy, turns):
    """Return an episode's tokens, and the least CPU time of three plays, in milliseconds."""
    task, times = Chatter(turns), []
    for _ in range(3):
        start = time.process_time()
        (episode,) = play(policy, task, [task.problem("test", 0, 0)], Sampling(4, temperature=0))
        times.append(1000 * (time.process_time() - start))
    last = episode.turns[-1].reply
    return len(last.prompt_ids + last.ids), min(times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tiny.build(folder, max_position_embeddings=8192)
        model = kit.load_model(folder, backend="transformers", max_length=8192)
        for name, policy in [("tiny model", model), ("no model", WithoutModel(model.renderer))]:
            for turns in (10, 100):
                tokens, milliseconds = cost(policy, turns)
                print(f"{name}, {turns} turns: {tokens} tokens, {milliseconds:.1f} ms")
