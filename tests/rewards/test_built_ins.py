import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kit
from kit import rewards
from kit.types import KitError

QUICK = settings(derandomize=True, max_examples=80, deadline=None)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("2,125", 2125.0),
        ("2125.0", "2,125"),
        ("9 * 2 = 18 eggs.\n#### 18", "She sells 9.\n#### 18"),
        ("#### Step 1\nAdd 9 and 9.\n#### Step 2\nSo \\boxed{18}.", "18"),
        ("<think>Maybe \\boxed{17}? No.</think><answer>\n$18.00\n</answer>", "18"),
        ("<answer>\\boxed{2{,}125}</answer>", "2125"),
        ("She had 16 and used 7. She earns $18 a day.", "18"),
        ("First 3, then 6.\n**Answer:** 18", "18"),
        ("3 + 15 = 18", "18"),
        ("16個から7個を引きます。答えは１８ドルです。", "18"),
        ("\\boxed{\\frac{1}{2}}", "0.5"),
        ("0.333333", "1/3"),
        ("−3", "-3"),
        ("It is 50%.", "50"),
    ],
)
def test_numbers_match_however_they_are_written(reply, answer):
    assert rewards.numeric(reply, answer) == rewards.accuracy(reply, answer) == 1


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "180",
        "-18",
        "1.8",
        "16 17 18",
        "18, 17, 16",
        "16,17,18",
        "16\n17\n18",
        "It is 17 or 18.",
        "x = 17 or x = 18",
        "#### 17\n#### 18",
        "#### 17 18",
        "\\boxed{17} \\boxed{18}",
        "\\boxed{\\sqrt{18}}",
        "<answer>17</answer><answer>18</answer>",
        "The answer is 17. The answer is 18.",
        "It could be 18, but \\boxed{17}",
        "<think>18</think>",
        "9" * 5000,
    ],
)
def test_wrong_and_hedged_replies_earn_nothing(reply):
    assert rewards.numeric(reply, "18") == rewards.exact(reply, "18") == 0


@QUICK
@given(st.integers(-(10**20), 10**20), st.sampled_from(["#### {}", "\\boxed{{{}}}", "It is {}."]))
def test_a_whole_number_matches_itself_and_not_its_neighbour(value, shape):
    reply = shape.format(f"{value:,}")
    assert (rewards.numeric(reply, value), rewards.numeric(reply, value + 1)) == (1, 0)


@QUICK
@given(
    st.lists(st.integers(0, 99), min_size=2, max_size=30, unique=True),
    st.sampled_from([" ", ", ", "\n", "; ", " or "]),
    st.sampled_from(["{}", "#### {}", "<answer>{}</answer>", "The answer is {}"]),
)
def test_a_list_of_numbers_earns_for_one_of_them_at_most(values, separator, shape):
    reply = shape.format(separator.join(map(str, values)))
    marked_line = separator == "\n" and shape[0] in "#T"
    assert sum(rewards.numeric(reply, value) for value in values) == marked_line


@QUICK
@given(st.text(alphabet="0123456789,./-e{}\\#<>answer =\n$²٣", max_size=30))
def test_no_reply_breaks_a_built_in(reply):
    for reward in (rewards.exact, rewards.numeric, rewards.similarity):
        assert 0 <= reward(reply, "12") <= 1
    assert -1 <= rewards.repetition(reply) <= 0


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("007", "007", 1),
        ("7", "007", 0),
        ("NA", "NA", 1),
        ("The answer is **paris**.", "Paris", 1),
        ("Paris, Rome", "Paris", 0),
        ("\\boxed{\\frac{\\sqrt2}{2}}", "\\frac{1}{\\sqrt{2}}", 1),
        ("So it is $1 + x^2$.", "x^2+1", 1),
        ("\\boxed{x^2}", "x^2+1", 0),
        ("\\boxed{1, 2, \\pi}", "\\pi", 0),
        ("anything", None, None),
    ],
)
def test_accuracy_compares_as_the_answer_calls_for(reply, answer, expected):
    assert rewards.accuracy(reply, answer) == expected


@pytest.mark.parametrize(
    ("reward", "good", "bad"),
    [
        (
            rewards.tags("think", "answer"),
            "<think>\na < b\n</think>\n<answer>b</answer>\n",
            [
                "<answer>b</answer><think>a</think>",
                "<think> </think><answer>b</answer>",
                "<think>a</think><answer>b</answer><answer>c</answer>",
                "<think>a</think><answer>b</answer> and more",
            ],
        ),
        (rewards.regex(r"\d+"), " 12\n", ["12 eggs", ""]),
        (rewards.json_object("a"), '{"a": 1}', ['{"b": 1}', '["a"]', '{"a": NaN}', "[" * 99999]),
    ],
)
def test_a_format_reward_takes_the_whole_reply(reward, good, bad):
    assert reward(good) == 1
    assert {reward(reply) for reply in bad} == {0}
    again = eval(reward.expression, {"kit": kit})
    assert (again(good), again(bad[0])) == (1, 0)


@pytest.mark.parametrize(
    ("reference", "near", "far"),
    [
        ("the cat sat on the mat", "the cat sat on a mat", "stocks fell sharply"),
        ("猫がマットの上に座った", "猫がマットに座った", "株価は急落した"),
    ],
)
def test_similarity_ranks_text_with_or_without_spaces(reference, near, far):
    replies = [reference, near, far, ""]
    same, close, distant, empty = (rewards.similarity(reply, reference) for reply in replies)
    assert 1 == same > close > 0.5 > distant >= empty == 0
    assert rewards.similarity(reference * 8, reference) < 0.3


@pytest.mark.parametrize("unit", ["I am done. ", "答えです", "ha"])
def test_repetition_is_charged_in_any_script(unit):
    assert rewards.repetition(unit) == 0
    assert rewards.repetition(unit * 100) < -0.8


def test_the_overlong_penalty_falls_evenly_across_its_buffer():
    penalty = rewards.overlong(100, 20)
    assert [penalty([0] * n) for n in (1, 80, 90, 100, 200)] == [0, 0, -0.5, -1, -1]
    assert penalty([0], truncated=True) == -1


def test_impossible_settings_are_refused_at_once():
    with pytest.raises(KitError, match="buffer"):
        rewards.overlong(10, 20)
    with pytest.raises(KitError, match="not a regular expression"):
        rewards.regex("(")
