from dataclasses import replace

import pytest

import kit
from kit.config import Config
from kit.evaluation.measure import measure, plan_of
from kit.evaluation.record import evaluate_policy
from kit.evaluation.results import Evaluation
from kit.types import KitError, Scripted, Step


class Dice(kit.Task):
    credit, max_turns = "state", 1

    def start(self, problem):
        return self

    def prompt(self):
        return "Roll."

    def step(self, reply):
        return Step(
            int(reply), True, {"verb": "high" if int(reply) > 3 else "low", "valid": reply != "1"}
        )


ROLL = Scripted(lambda env, rng: str(rng.randint(1, 6)))


def test_valid_replies_and_verbs_are_counted():
    result = measure(ROLL, Dice(), plan_of(Dice(), Config(eval_episodes=200)))
    assert result.valid_rate == sum(score != 1 for score in result.scores) / 200
    assert result.verbs["high"] == sum(score > 3 for score in result.scores) / 200


def test_a_tasks_own_rewards_may_be_bare_functions():
    task = Dice()
    task.rewards = [lambda env_reward: -env_reward]
    for played in (task, kit.load_task({"one": task, "other": task})):
        assert kit.evaluate(Scripted(lambda env, rng: "4"), played).mean == -4


def test_each_seed_adds_problems_of_its_own_and_the_runs_seed_changes_none():
    one = plan_of(Dice(), Config(eval_episodes=5, seed=1)).problems(Dice())
    three = plan_of(Dice(), Config(eval_episodes=5, eval_seeds=3, seed=2)).problems(Dice())
    assert three[:5] == one and len({problem.seed for problem in three}) == 15


@pytest.mark.parametrize("credit", ["state", "episode"])
def test_best_of_n_keeps_the_reply_that_the_rewards_like(credit):
    task = Dice()
    task.credit = credit
    assert measure(ROLL, task, plan_of(task, Config(eval_episodes=400)), n=2).mean == pytest.approx(
        161 / 36, abs=0.2
    )


def test_different_problems_cant_be_paired():
    plan = plan_of(Dice(), Config(eval_episodes=4))
    first, second = measure(ROLL, Dice(), plan), measure(ROLL, Dice(), replace(plan, split="train"))
    with pytest.raises(KitError, match="same problems"):
        kit.compare(sft=first, grpo=second)


def test_a_verb_stays_text_in_the_table():
    shown = kit.compare(base=Evaluation([1, 2], verbs={"<script>": 1.0}))._repr_html_()
    assert "<script>" not in shown and "&lt;script&gt;" in shown


def test_results_of_different_sizes_are_paired_on_the_problems_that_both_played():
    def result(split="test", **settings):
        return evaluate_policy(ROLL, Dice(), plan_of(Dice(), Config(**settings), split), [])

    few, many = result(eval_episodes=4), result(eval_episodes=9, max_new_tokens=5)
    paired = kit.compare(few=few, many=many)
    assert paired.policies["many"].scores == many.scores[:4] == few.scores
    assert "Paired over the same 4 problems" in repr(paired)
    with pytest.raises(KitError, match="same problems"):
        kit.compare(few=few, other=result("train", eval_episodes=9))
