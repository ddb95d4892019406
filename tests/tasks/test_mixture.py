import pytest

import kit
from kit.config import Config
from kit.evaluation.behaviour import observe
from kit.evaluation.measure import measure, plan_of
from kit.rollout import play
from kit.rubric import Rubric
from kit.tasks.guess import GuessTask
from kit.train.experience import Experience
from kit.types import Sampling, Scripted


def sums(count):
    return kit.load_task([{"prompt": f"{i} + 1?", "answer": str(i + 1)} for i in range(count)])


EXPERT = Scripted(lambda env, rng: env.task.demonstrate(env.env, rng, True))


def test_each_part_keeps_its_rewards_and_its_score():
    task = kit.load_task({"sums": sums(60), "layout": kit.load_task("layout")})
    kit.check_task(task, problems=10)
    experience = Experience(Rubric(task), Config(groups=12, group_size=2))
    states = experience.draw_states(12)
    groups = experience.reward(states, experience.sample(EXPERT, states, (1, 0)))
    assert {group.state.problem.data["task"] for group in groups} == {"sums", "layout"}
    for group in groups:
        member, part = group.members[0], group.state.problem.data["task"]
        paid = {name.split("_")[0] for name, value in member.scores.items() if value is not None}
        assert paid == {part} and (member.success or part == "layout")
    scores = measure(EXPERT, task, plan_of(task, Config(eval_episodes=6))).scores
    assert scores[::2] == [1, 1, 1] and all(0.05 < gain < 0.5 for gain in scores[1::2])


def test_held_out_problems_never_repeat_and_training_reaches_every_row():
    small, large = sums(30), sums(200)
    task = kit.load_task({"small": small, "large": large})
    assert task.size("test") == 2 * small.size("test")
    rows = [task.problem("train", 0, i).data for i in range(task.size("train"))]
    distinct = {(row["task"], row["prompt"]) for row in rows}
    assert len(distinct) == small.size("train") + large.size("train")


def test_the_audit_passes_a_sound_mixture_and_finds_an_inverted_part():
    task = kit.load_task({"sums": sums(60), "lookup": kit.load_task("lookup")})
    assert kit.audit(task).ok
    inverted = kit.Reward(kit.rewards.accuracy, -1, task="sums")
    assert not kit.audit(task, [inverted, task.rewards[1]]).ok


def found(task, rewards):
    return {(finding.code, finding.reward) for finding in kit.audit(task, rewards).findings}


def test_the_audit_judges_each_of_many_parts_by_the_rewards_that_score_it():
    task = kit.load_task({name: sums(12) for name in "abcd"})

    def tagged_in_a(completion, task):
        return kit.rewards.tags("answer")(completion) if task == "a" else None

    result = kit.audit(task, [*task.rewards, kit.Reward(tagged_in_a, 0.2)])
    assert result.ok and "d: right" in str(result), result
    (unpaid,) = kit.audit(task, task.rewards[:3]).findings
    assert unpaid.message.startswith("In the part `d`: No reward")
    assert found(task, [*task.rewards, lambda completion: 1]) == {("constant", "lambda")}


def test_the_audit_finds_a_reward_whose_column_one_part_lacks():
    task = kit.load_task({"sums": sums(12), "guess": kit.load_task("guess")})
    assert found(task, task.rewards) == set()
    assert found(task, [*task.rewards, kit.rewards.exact]) == {("broken", "exact")}


@pytest.mark.parametrize("weight", [0, 1])
def test_the_audit_finds_a_reward_for_a_part_that_isnt_there(weight):
    stray = kit.Reward(kit.rewards.exact, weight, task="sum")
    mixture = kit.load_task({"sums": sums(12), "more": sums(15)})
    for task, cause in ((mixture, "the parts are sums, more"), (sums(12), "not a mixture")):
        (finding,) = kit.audit(task, [*task.rewards, stray]).findings
        assert (finding.code, finding.reward) == ("no_part", "exact") and cause in finding.message


class Endless(kit.Task):
    max_turns = 1

    def start(self, problem):
        return self

    def prompt(self):
        return "Go on."

    def step(self, reply):
        return kit.Step(1.0)


def test_a_part_keeps_its_own_turn_limit():
    task = kit.load_task({"endless": Endless, "guess": "guess"})
    problems = [task.problem("train", 0, index) for index in range(2)]
    episodes = play(Scripted(lambda env, rng: "1"), task, problems, Sampling())
    assert [len(episode.turns) for episode in episodes] == [1, 2]


def test_the_check_reaches_every_part():
    task = kit.load_task({**{name: sums(12) for name in "abc"}, "d": Endless})
    with pytest.raises(kit.KitError, match=r"(?s)In the part `d`: .*ending: No episode"):
        kit.check_task(task, problems=3)


def test_a_parts_system_message_is_in_the_fingerprint():
    one, other = (kit.load_task({"a": kit.load_task("lookup", system=text)}) for text in "AB")
    assert one.fingerprint != other.fingerprint


def test_a_mixture_of_mixtures_is_refused():
    with pytest.raises(kit.KitError, match="one dict"):
        kit.load_task({"a": kit.load_task({"b": sums(12)}), "c": sums(12)})


def test_tasks_that_give_credit_differently_are_refused():
    with pytest.raises(kit.KitError, match="`a` by state, `b` by episode"):
        kit.load_task({"a": kit.load_task("layout"), "b": kit.load_task("guess")})


def test_a_task_with_an_attribute_named_parts_is_not_taken_for_a_mixture():
    plain, robot = GuessTask(), GuessTask()
    robot.parts = ["arm", "wheel"]
    assert observe(robot, robot.rewards) == observe(plain, plain.rewards)
