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
