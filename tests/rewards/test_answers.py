import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kit.rewards import accuracy, exact, mathematical, numeric, similarity
from kit.rewards.scoring import score
from kit.types import Reply, Sample

# An answer, then the replies that are right, then those that are wrong. `|` parts the replies.
CASES = [
    (
        "5",
        r"5 apples|It's 5!|€5|5kg|5 m|5 km/h|$5/hour|5 cm²|\boxed{5\text{ cm}^2}|\boxed{5^\circ}"
        r"|x = 5|(5)|**5**|B) 5|5 ✅|about 5|the 5th|It is 5, not 6.|<final>5</final>|\(5\)|5°C"
        r"|5mph|5GB|$5/day"
        r"|Those who did not come number 5.|\boxed{\sqrt{25}}|2+3=<<2+3=5>>5|- 5|A 5-year plan"
        r"|5 times|5 times a day|It's plus 5|two plus 3 = 5|Two plus three is 5.|5 N m|5 m a day"
        r"|5 m I think|Day one **5**",
        r"5 million|The answer is 5 million.|\boxed{5\text{ million}}|5k|5万|5 dozen|\boxed{5x}|5xy"
        r"|5 x|\boxed{x^5}|x+5|f(5)|x_5|\boxed{5\pi}|5π|√5|5²|5½|\boxed{5!}|5 + 5|2+3|x > 5|x != 5"
        r"|\boxed{x \neq 5}|not 5|The answer is not 5.|It isn't 5.|It cannot be 5.|5 is wrong"
        r"|It is not \boxed{5}.|I don't think the answer is 5.|anything but 5|more than 5|5 or more"
        r"|5 or six|four or 5|\boxed{5} or 6|5+|minus 5|\boxed{- 5}|5 squared|5 and a half|±5"
        r"|5 mil|–5|5abc|five times 5|The answer is 5 times five.|ten plus 5|five * 5|five + 5"
        r"|5 * five|n times 5|twenty divided by 5|5 to the power of two|double 5|the square of 5"
        r"|\boxed{5 m n}|5 g h|\boxed{5m + n}|\boxed{5 m \cdot n}|\boxed{5 s \pi}",
    ),
    ("-5", "minus 5|It is minus 5.|It's -5", "ten minus 5|five times -5"),
    ("5000000", r"5 million|$5M|\boxed{5 \times 10^6}|5e6|500万", "5|5 billion"),
    ("0.5", r"½|\boxed{\frac12}|\dfrac{1}{2}|50%|.5", "¼|1½|5%|-½"),
    ("½", "0.5|1/2", "1|2|12"),
    ("1.5", r"1½|1 1/2|\boxed{1\frac{1}{2}}", "11/2"),
    ("-0.5", r"-\frac{1}{2}|\frac{-1}{2}|negative 0.5|-$0.50", "0.5"),
    ("50%", "50|0.5|50 percent", "0.5%|5000"),
    ("5 kg", r"5|5kg|It weighs 5 kilograms.|\boxed{5.0\text{ kg}}", "5 g|5 percent|6 kg|not 5 kg"),
    ("10²", "100|10^2", "102"),
    ("yes", "Yes!|**Yes!**|Yes, it is.", "No!|not yes|Yes or no|Yes, or maybe no.|Yes?|Yesterday"),
    (
        "B",
        r"B) Paris|(B)|b)|B. Paris|Option B|The answer is (B) Paris.|\boxed{\text{B}}|**B) Paris**",
        "C) Rome|A) B|B) Paris C) Rome|B) Paris or C|B or C|not B|B) is wrong|Berlin",
    ),
    ("Paris", r"B) Paris|Paris!|\boxed{\text{Paris}}", "C) Rome|B) Paris or Rome|not Paris"),
    ("B) Paris", "B|Paris|(b) paris", "C) Paris|B) Rome|C"),
    ("E. coli", "e. coli", "E|coli"),
    ("2024-01-02", "2024-01-02", "2021"),
    (
        r"\sqrt{2}",
        r"√2|So it is \(2^{1/2}\).|A) $\sqrt{2}$",
        r"2|It is not $\sqrt{2}$.|$\sqrt{2}$ or 3|\boxed{\sqrt{2}\text{ million}}",
    ),
    (["New York", "NYC"], 'New York|nyc.|["New York", "NYC"]', "Boston|New York or Boston"),
    ([3, 1, 2], "[3, 1, 2]|[3,1,2]", "3|[1, 2, 3]|1, 2, 3"),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), CASES, ids=[str(case[0]) for case in CASES])
def test_right_replies_are_paid_and_wrong_ones_are_not(answer, right, wrong):
    refused = [reply for reply in right.split("|") if accuracy(reply, answer) != 1]
    paid = [reply for reply in wrong.split("|") if accuracy(reply, answer) != 0]
    assert (refused, paid) == ([], [])


@pytest.mark.parametrize("check", [numeric, mathematical])
def test_no_checker_pays_a_number_that_means_something_else(check):
    wrong = CASES[0][2].replace("|2+3", "").split("|")
    assert [reply for reply in wrong if check(reply, "5")] == []


def test_mathematical_works_out_arithmetic():
    assert mathematical("2+3", "5") == 1


FORMULAS = {
    "(1, 2)": ["(1,2)", "(2, 1)", "[1, 2]", r"\left(1, \frac{4}{2}\right)", "2"],
    "[0, 1)": ["[0,1)", "[0, 1]", "(0, 1)", "1"],
    "(3, 2, 1)": ["(3,2,1)", "(1,2,3)", "(3, 2)"],
    r"\{1, 2\}": [r"\{2, 1\}", r"\{1\}", r"\{1, 2, 3\}"],
    r"(-\infty, 3]": [r"(-\infty,3]", r"(-\infty, 3)"],
    "2x+1": ["1 + 2x", "2x", "2y+1"],
    "x = 5": ["5", "y = 5", "x = 6"],
    r"2\pi": [r"\pi \cdot 2", "2", r"2\pi \text{ cm}", r"\pi \text{ or } 2\pi"],
    "8": ["2^3", "8x", "x^8", r"8 \text{ cm}", r"\frac{16}{2}", r"8\sqrt{2}"],
}


def test_formulas_get_math_verifys_own_verdict():
    from math_verify import parse, verify

    def read(formula):
        return parse(f"${formula}$", parsing_timeout=60)

    pairs = [(answer, reply) for answer, replies in FORMULAS.items() for reply in replies]
    ours = {(a, r): accuracy(f"So \\boxed{{{r}}}.", a) for a, r in pairs}
    assert ours == {(a, r): verify(read(a), read(r), timeout_seconds=60) for a, r in pairs}
    assert set(ours.values()) == {0, 1}


def test_every_checker_reads_a_list_of_strings_as_alternatives():
    for check in (exact, numeric, mathematical, similarity):
        assert (check("4", ["3", "4"]), check("7", ["3", "4"]), check("4", [])) == (1, 0, None)


def test_a_tower_of_powers_scores_0_from_an_async_reward_and_checking_goes_on():
    async def correct(completion):
        with ThreadPoolExecutor() as pool:
            return await asyncio.wrap_future(pool.submit(mathematical, completion, r"\sqrt{3}"))

    replies = [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{3^{1/2}}"]
    assert score([correct], [Sample([], Reply(text)) for text in replies]).totals == [0, 1]
    assert mathematical(r"\frac{3}{\sqrt{3}}", r"\sqrt{3}") == 1


MARKS = (
    "So it is $\\boxed{{{}}}$.",
    "<answer>{}</answer>",
    "Working.\n#### {}",
    "The answer is ${}$.",
    "After some work, we get ${}$.",
)
MUTATIONS = [
    "-{}",
    "- {}",
    "-\\,{}",
    "\\pm {}",
    "({}, \\infty)",
    "(-\\infty, {}]",
    "[0, {})",
    "\\{{{}, \\pi\\}}",
    "{}, \\pi",
    "x > {}",
    "x \\le {}",
    "{} \\times 10^{{3}}",
    "{} \\times 10^{{-9}}",
    "{}\\pi",
    "{} \\sqrt{{2}}",
    "{}x",
    "\\frac{{{}}}{{7}}",
    "\\sqrt{{{}}}",
    "{} + i",
    "({}, y)",
    "\\log {}",
]


def some_answer(rng):
    whole, other = rng.randint(2, 999), rng.choice([1009, 1013])
    return rng.choice(
        [
            f"{whole}",
            f"{whole}.{rng.randint(1, 9)}",
            rf"\frac{{{whole}}}{{{other}}}",
            rf"{whole / 100} \times 10^{{-{rng.randint(7, 34)}}}",
            rf"\frac{{{whole}}}{{10^{{20}}}}",
            rf"{whole}\sqrt{{3}}",
        ]
    )


@pytest.mark.parametrize("check", [accuracy, mathematical])
def test_a_right_answer_is_paid_and_no_mutation_of_it_is(check):
    rng, wrongly = random.Random(0), []
    for mutation in MUTATIONS * 10:
        answer, mark = some_answer(rng), rng.choice(MARKS)
        right, wrong = mark.format(answer), mark.format(mutation.format(answer))
        wrongly += [f"refused {right}"] * (check(right, answer) != 1)
        wrongly += [f"paid {wrong} for {answer}"] * (check(wrong, answer) != 0)
    assert wrongly == []


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"1.6 \times 10^{-19}", r"1.6e-19|16 \cdot 10^{-20}|1.6 × 10⁻¹⁹", "4.8e-19|0|0.0|1.6"),
        (r"2 \times 10^{-9} x", r"\frac{2x}{10^{9}}", r"3 \times 10^{-9} x|0"),
        (r"(1, 2.5 \times 10^{-8})", r"(1, 0.000000025)", r"(1, 3.5 \times 10^{-8})|(1, 0)"),
    ],
)
def test_tiny_numbers_are_told_apart(answer, right, wrong):
    marks = {
        reply: accuracy(rf"\boxed{{{reply}}}", answer) for reply in f"{right}|{wrong}".split("|")
    }
    assert marks == dict.fromkeys(right.split("|"), 1) | dict.fromkeys(wrong.split("|"), 0)


@pytest.mark.parametrize("as_text", [False, True])
def test_json_is_compared_as_a_value(as_text):
    value = {"city": "Oslo", "nights": 2, "paid": True, "note": "The answer is ```no```."}
    answer, turned = json.dumps(value) if as_text else value, dict(reversed(value.items()))
    spellings = [json.dumps(turned, indent=2), json.dumps(value | {"nights": 2.0})]
    spellings += [f"Here:\n```json\n{spellings[0]}\n```", f"<think>Hm.</think>{spellings[0]}"]
    assert [accuracy(text, answer) for text in spellings] == [1] * 4
    others = [value | change for change in ({"paid": 1}, {"nights": "2"}, {"more": 0})]
    assert [accuracy(text, answer) for text in (*map(json.dumps, others), "```no```")] == [0] * 4


def test_a_stated_choice_counts_when_a_reason_comes_with_it():
    reasoned = [
        "The answer is {} because warm air rises.",
        "The answer is {}, since A is about cold air.",
        "Answer: ({}), as the land warms. So the answer is ({}).",
        "{} because warm air rises.",
        "{}) A sea breeze\n\nThe land warms faster than the water.",
        "The land warms faster than the water.\n\n**{}**",
    ]
    assert [accuracy(reply.replace("{}", "C"), "C") for reply in reasoned] == [1] * 6
    assert [accuracy(reply.replace("{}", "B"), "C") for reply in reasoned] == [0] * 6
    hedged = ["C) Wind\nD) Rain", "C\n\nOr maybe B.", "The answer is C because of heat, or else B."]
    assert [accuracy(reply, "C") for reply in hedged] == [0] * 3
    assert accuracy("The answer is 6 because 2 + 3 = 5.", "5") == 0
    assert accuracy("The answer is calm, because nothing moves.", "calm") == 1
    assert accuracy("Answer: late because of rain", "late because of rain") == 1


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>", "</think>"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_guess_in_a_thought_is_no_answer_even_if_the_thought_never_ends(opening, closing):
    thought = opening + "The answer is Bergen. No, I must"
    assert accuracy(thought, "Bergen") == accuracy(f"{thought}{closing}Oslo", "Bergen") == 0
    assert accuracy(f"{thought}{closing}Oslo", "Oslo") == 1
