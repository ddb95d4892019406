from kit.train.trajectory import trajectory_of
from kit.types import Episode, Problem, Reply, Step, Turn

PROBLEM = Problem("train", 0, 0)


def episode(*replies):
    return Episode(PROBLEM, tuple(Turn([], reply, Step()) for reply in replies))


def test_the_environments_tokens_carry_no_loss():
    row = trajectory_of(episode(Reply("", (3, 4), (1, 2)), Reply("", (7,), (1, 2, 3, 4, 5, 6))))
    assert (row.prompt, row.completion, row.mask) == ((1, 2), (3, 4, 5, 6, 7), (1, 1, 0, 0, 1))
