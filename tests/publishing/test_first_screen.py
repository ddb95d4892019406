"""What the first screen claims, on which scale, and with which example."""

import html
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kit
from kit.evaluation.scale import percent
from kit.publishing.facts import facts_of
from kit.publishing.formatting import render
from kit.publishing.space.first_screen import example_of, first_screen
from kit.publishing.space.replay import reply_of
from kit.publishing.space.steps import remarks, scorecards
from kit.rollout import first_prompt, text_of
from kit.runs.files import write_json
from kit.runs.record import FORMAT
from tests.hub.scripted_run import text_run
from tests.runs.editing import update

SAVED = Path(__file__).parents[1] / "runs/saved"


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """Give a run these scores, with an episode for each, and return its facts."""
    run = kit.Run(text_run(tmp_path_factory.mktemp("first") / "run"))

    def scored(score="accuracy", aids=(), **policies):
        results = {name: {"scores": scores} for name, scores in policies.items()}
        write_json(run.path / "eval.json", {"score": score, "policies": results})
        for name, scores in policies.items():
            episodes = [
                {"index": n, "level": 0, "score": value, "answer": f"answer {n}"}
                | {"turns": [{"prompt": f"question {n}", "reply": f"{name} {n}", "reward": 0}]}
                for n, value in enumerate(scores)
            ]
            write_json(run.path / "episodes" / f"{name}.json", episodes)
        update(run, format=FORMAT, aids=list(aids), config={"exploration": "off"})
        return facts_of(run)

    return scored


def words(facts):
    markup = first_screen(facts, {}).partition("</style>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


@pytest.mark.parametrize(
    ("before", "after", "opening", "figures"),
    [
        (2, 15, "Training helped:", "rose from 10% to 75%."),
        (15, 2, "Training made the model worse:", "fell from 75% to 10%."),
        (2, 4, "It isn't clear", "rose from 10% to 20%, a change that could be chance."),
        (4, 3, "Training showed no gain:", "fell from 20% to 15%, a change that could be chance."),
        (0, 0, "Training showed no gain:", "stayed at 0%."),
    ],
)
def test_the_sentence_claims_no_more_than_the_interval(scored, before, after, opening, figures):
    base, grpo = ([1] * right + [0] * (20 - right) for right in (before, after))
    facts = scored(base=base, grpo=grpo)
    assert facts.headline.startswith(opening) and figures in facts.headline
    assert opening in words(facts) and figures in words(facts)


@pytest.mark.parametrize(
    ("right", "claim"),
    [(20, "larger than chance"), (11, "could be chance"), (10, "added nothing"), (1, "did worse")],
)
def test_a_warm_starts_gain_is_not_credited_to_grpo(scored, right, claim):
    facts = scored(base=[0] * 20, sft=[1] * 10 + [0] * 10, grpo=[1] * right + [0] * (20 - right))
    assert re.search(f"GRPO[^.]*{claim}", facts.headline) and claim in words(facts)
    unscored = replace(scored(base=[0, 0], grpo=[1, 1]), warm_started=True)
    assert "GRPO's part in the result is unknown" in unscored.headline


def test_a_share_of_the_best_baseline_comes_with_the_other_baselines_shares(scored):
    means = {"base": 0, "grpo": 0.19, "chance": -0.1, "search": 0.2, "words": 0.17}
    facts = scored("gain", **{name: [mean] * 20 for name, mean in means.items()})
    assert "from 0.000 to 0.190. Its gain is 95% of what" in facts.headline
    assert "“words”, gets 85%" in facts.headline
    assert "search (baseline) 100% words (baseline) 85% chance (baseline) −50%" in words(facts)
    assert re.search(r"\| words .* 85% \|\n", render("Blog.md", facts=facts, recipe=""))


@pytest.mark.parametrize("baseline", [-9.0, 0.5])
def test_with_no_yardstick_the_means_stand_beside_the_range_of_scores(scored, baseline):
    text = words(scored("reward", base=[-4, -2], grpo=[1, 5], rule=[baseline] * 2))
    assert "from −3.000 to 3.000" in text and "scored 1.000 to 5.000" in text and "%" not in text


@pytest.mark.parametrize("low", [{"base": [-0.2] * 8}, {"base": [0] * 8, "random": [-0.2] * 8}])
def test_a_negative_score_is_drawn_to_the_left_of_zero(scored, low):
    markup = first_screen(scored("gain", grpo=[0.8] * 8, **low), {})
    assert 'class="negative" style="left:0%;right:80.0%"' in markup and "left:20.0%" in markup


def test_an_aided_result_says_so(scored):
    facts = scored(aids=["It had a hint."], base=[0, 0], grpo=[1, 0])
    for text in (words(facts), facts.headline):
        assert "It had a hint." in text and "textbook" not in text
    assert "textbook GRPO" in words(scored(base=[0, 0], grpo=[1, 0]))


def test_the_example_is_a_typical_gain_and_says_how_it_was_chosen(scored):
    text = words(scored(base=[1, 0, 0] + [0] * 27, grpo=[0, 0, 1] + [1, 0, 0] * 9))
    assert "question 2 Before training ✗ wrong base 2 After training ✓ right grpo 2" in text
    assert "Expected answer answer 2" in text and "improved 10 and worsened 1" in text
    assert "most typical improvement among the first 12" in text
    facts = scored("reward", base=[0] * 9, grpo=[9, 1, 5, 2, 3, 4, 6, 7, 8])
    assert example_of(facts).attempts[-1].score == 5


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=1, max_size=16))
def test_a_gain_is_picked_out_only_when_training_clearly_helped(scored, pairs):
    base, grpo = map(list, zip(*pairs, strict=True))
    facts = scored(base=base, grpo=grpo)
    before, after = example_of(facts).attempts
    assert before.episode["index"] == after.episode["index"] < 12
    if "Training helped" not in facts.headline and after.score > before.score:
        ordered = sorted(new - old for old, new in pairs)
        assert ordered[len(pairs) // 2] > 0 or all(new != old for old, new in pairs[:12])
        assert "most typical result" in words(facts)


def test_a_score_that_rewards_replaced_stands_beside_theirs(scored):
    facts = replace(
        scored("reward", base=[0, 2], grpo=[3, 4]), task_scores=[{"f1": 0}, {"f1": 0.5}]
    )
    assert "own score, f1, went from 0.000 to 0.500" in words(facts)


@pytest.mark.parametrize("level", range(5))
def test_a_critique_that_the_prompt_lacks_is_said_to_be_hidden(level):
    task = kit.load_task("layout")
    problem = task.problem("test", level, 0)
    said = remarks(scorecards(task, problem, ["Hello"]), text_of(first_prompt(task, problem)))
    assert ["hidden from the model" in remark for remark in said] == [level >= 3] * 2
    assert [remark.startswith("Refused") for remark in said] == [False, True]


@pytest.mark.parametrize(("kept", "said"), [(0, "before GRPO"), (20, "step 20 of"), (30, "")])
def test_a_result_from_an_earlier_step_says_so(scored, kept, said):
    facts = replace(scored(base=[0, 0], grpo=[1, 0]), adapter_step=kept)
    assert (f"The result is the model from {said}" in facts.headline) == bool(said)


def test_a_reply_that_was_cut_off_says_so():
    assert reply_of({"reply": "It is ", "truncated": True}) == "It is [cut off]"
    assert reply_of({"reply": " "}) == "(empty)"


def test_one_evaluated_stage_is_reported_without_a_claim(scored):
    text = words(scored(base=[1, 0, 0, 0]))
    assert "Before training, on 4 problems" in text and "accuracy is 25%." in text
    assert "improved" not in text


@pytest.mark.parametrize("saved", ["format-1/data", "format-1/game", "format-2/data"])
def test_a_run_from_a_release_has_a_first_screen(saved, tmp_path):
    facts = facts_of(kit.Run(shutil.copytree(SAVED / saved, tmp_path / "run")))
    assert "Training showed no gain" in words(facts) and "The problem" in words(facts)


def test_rounding_never_turns_nearly_into_all_or_none():
    shares = [0, -1e-9, 0.004, 0.5, 0.996, 1, 1.003]
    assert list(map(percent, shares)) == ["0%", "0%", "0.4%", "50%", "99.6%", "100%", "100.3%"]
