import math

import pytest

import kit
from kit.config import Config
from kit.rollout import State
from kit.train.experience import Experience, Group, Scored, summarize
from kit.train.exploration import insert_words, untried_words
from kit.train.trajectory import Trajectory, trajectory_of
from kit.types import Episode, Problem, Reply, Step, Turn

PROBLEM = Problem("train", 0, 0)


def episode(*replies):
    return Episode(PROBLEM, tuple(Turn([], reply, Step()) for reply in replies))


def test_the_environments_tokens_carry_no_loss():
    row = trajectory_of(episode(Reply("", (3, 4), (1, 2)), Reply("", (7,), (1, 2, 3, 4, 5, 6))))
    assert (row.prompt, row.completion, row.mask) == ((1, 2), (3, 4, 5, 6, 7), (1, 1, 0, 0, 1))


def test_exploration_charges_common_failures_forgives_bold_ones_and_leaves_successes(policy):
    def member(token, verb, reward):
        turn = Turn([], Reply("", (token,), (1,)), Step(info={"verb": verb}))
        return Scored(Episode(PROBLEM, (turn,)), reward, {}, solved=reward == 1)

    failures = [*[member(5, "snap", 0)] * 3, member(6, "snap", 0), member(7, "move", -5)]
    group = Group(State(PROBLEM), [*failures, member(8, None, 0), *[member(9, "align", 1)] * 2])
    repeated, same_verb = -0.1 * (math.log(4) + math.log(3) / 3), -0.1 * math.log(4)
    expected = [*[repeated] * 3, same_verb, -0.1, repeated, 1, 1]
    for strength, rewards in ((0.1, expected), (0, [0, 0, 0, 0, -5, 0, 1, 1])):
        task = kit.Task()
        task.exploration = strength
        rows = Experience(policy, task, task.rewards, Config()).trajectories([group], 1)
        assert [row.reward for row in rows] == pytest.approx(rewards)


def test_untried_verbs_and_options_take_the_place_of_a_few_repeats():
    legal = [
        "resize a bigger",
        "resize a smaller",
        "resize b wider",
        "snap a",
        "snap b",
        "move a up",
    ]
    words = untried_words(["resize a bigger", "?"], legal)
    assert words == [("", "snap"), ("resize a", " smaller"), ("", "move")]
    rows = [Trajectory((1,), (5, 2), (1, 1), -1.0)] * 7 + [Trajectory((1,), (6, 2), (1, 1), -2.0)]
    changed = insert_words(rows, [((), (8,)), ((5,), (9, 3)), ((), (7,))], 0.5)
    new = [Trajectory((1,), (5, 9, 3), (0, 1, 1), 0.5), Trajectory((1,), (8,), (1,), 0.5)]
    assert changed == [*rows[:5], *new, rows[7]]


@pytest.mark.parametrize("demonstrations", ["format", "expert"])
def test_a_stuck_policy_is_given_other_verbs_only_after_a_format_warm_start(
    policy, demonstrations, monkeypatch
):
    stuck = Reply("snap nothing", policy.chat.encode("snap nothing"), (1,))
    monkeypatch.setattr(policy, "sample", lambda queries, n, _: [[stuck] * n for _ in queries])
    task = kit.load_task("layout")
    config = Config(groups=1, group_size=16, demonstrations=demonstrations)
    experience = Experience(policy, task, task.rewards, config)
    states = experience.draw_states(1)
    groups = experience.reward(states, experience.sample(policy, states, (1, 0)))
    rows, metrics = experience.trajectories(groups, 1), summarize(groups, task.rewards)
    inserted = [row for row in rows if row.completion != stuck.ids]
    assert len(inserted) == (4 if demonstrations == "format" else 0)
    assert all(row.reward > rows[0].reward for row in inserted)
    assert (metrics["reward"], metrics["groups/dead"]) == (-0.05, 1)
