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
        ({"base": 4, "grpo": 36}, "from 10% before training to 90% after GRPO, a gain that"),
        ({"base": 36, "sft": 4}, "to 10% after the warm start, a loss that"),
        ({"base": 20, "grpo": 21}, "doesn't show that the model got better or worse."),
        ({"base": 0, "sft": 8, "grpo": 36}, "GRPO itself improved on the warm start's 20%."),
        ({"base": 0, "sft": 36, "grpo": 36}, "isn't shown to have changed the warm start's 90%."),
        ({"base": 0, "sft": 40, "grpo": 20}, "GRPO itself fell below the warm start's 100%."),
    ],
)
def test_a_comparison_opens_with_what_its_result_means(right, said):
    comparison = compared(**right)
    assert said in comparison.conclusion
    assert repr(comparison).startswith("On 40 held-out problems, the model's accuracy went from")


def test_one_stage_or_results_by_other_names_have_no_conclusion():
    assert compared(base=4).conclusion == compared(alone=4, taught=36).conclusion == ""
