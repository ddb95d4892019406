import re

import pytest

import kit
from kit.evaluation.results import Evaluation


def compared(**right):
    """Compare stages that each got the first so many of 40 problems right."""
    scores = {name: [1] * count + [0] * (40 - count) for name, count in right.items()}
    return kit.compare(**{name: Evaluation(s, score_name="accuracy") for name, s in scores.items()})


@pytest.mark.parametrize(
    ("right", "said"),
    [
        ({"base": 4, "grpo": 36}, "^Training helped: .* rose from 10% to 90%.$"),
        ({"base": 36, "sft": 4}, "^Training made the model worse: .* fell from 90% to 10%.$"),
        ({"base": 20, "grpo": 21}, "^It isn't clear .* a change that could be chance.$"),
        ({"base": 0, "sft": 8, "grpo": 36}, "GRPO's gain over the warm start is larger"),
        ({"base": 0, "sft": 36, "grpo": 36}, "^Training helped: .* GRPO added nothing"),
        ({"base": 0, "sft": 40, "grpo": 20}, "GRPO did worse than the warm start.$"),
    ],
)
def test_a_comparison_opens_with_what_its_result_means(right, said):
    comparison = compared(**right)
    assert re.search(said, comparison.conclusion)
    assert repr(comparison).startswith(comparison.conclusion)


def test_one_stage_or_results_by_other_names_have_no_conclusion():
    assert compared(base=4).conclusion == compared(alone=4, taught=36).conclusion == ""


def scored(scores, name="reward (mine)", replies=None, **figures):
    episodes = [{"turns": [{"prompt": "", "reply": reply}]} for reply in replies or ()]
    return Evaluation(scores, score_name=name, episodes=episodes, **figures)


def test_one_huge_loss_among_gains_is_told_as_both():
    said = kit.compare(base=scored([0.0] * 16), grpo=scored([2.0] * 15 + [-380.0])).conclusion
    assert said.startswith("Training helped on most problems, but not clearly on average")
    assert "fell from 0.000 to −21.875" in said and "improved on 15 of the 16" in said
    assert "problem 16, from 0.000 to −380.000, and the others changed by +2.000" in said


@pytest.mark.parametrize("name", ["reward (mine)", "closeness"])
def test_a_model_that_is_never_right_is_not_praised_for_beating_one_constant_reply(name):
    never = {"name": name, "successes": [False] * 32}
    comparison = kit.compare(
        base=scored([0.1] * 32, **never),
        grpo=scored([0.2, 0.32] * 16, truncated=0.25, rewards={"mine": 0.26, "tidy": 1}, **never),
        commonest=scored([0.0, 0.4] * 16, replies=["4"] * 32, **never),
    )
    assert comparison.conclusion.endswith(
        "rose from 0.100 to 0.260. It succeeded on 0 of 32, against 0 before. "
        "25% of its replies were cut off."
    )
    assert comparison.shares is None and "130%" not in repr(comparison)
    head, _, row = repr(comparison).split("\n\n")[1].splitlines()[:3]
    assert re.search(r"succeeded +cut off +mine +tidy$", head)
    assert re.search(r"0 of 32 +25% +\+0.260 +\+1.000$", row)


def test_a_reward_of_0_or_1_is_no_pass_rate():
    comparison = kit.compare(base=scored([0] * 8), grpo=scored([1] * 8))
    assert comparison.conclusion.endswith("rose from 0.000 to 1.000.")
    assert "improved 8" in comparison.changes().summary


def test_many_rewards_go_in_further_tables_that_fit_a_terminal():
    rewards = {f"reward_number_{n}": n for n in range(12)}
    shown = repr(kit.compare(mine=scored([0.5, 0.7], rewards=rewards)))
    assert all(name in shown for name in rewards) and max(map(len, shown.splitlines())) <= 100
