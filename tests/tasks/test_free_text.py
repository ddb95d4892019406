"""Free text earns part marks by default, and every other answer must be right."""

import random
import re

import pytest

import kit
from kit.rubric import Rubric
from kit.runs import record
from kit.tasks.as_saved import as_saved, rewards_as_saved
from kit.tasks.mixture import parts_of
from kit.types import Scripted

WORDS = re.findall(
    r"\w+",
    "lamp parcel friday broken refund quickly neighbour garden invoice wrong colour again driver "
    "window promise kitchen delay winter helpful manager button switch cable carpet",
)


def words(n, count=9, alphabet=WORDS, between=" "):
    return between.join(random.Random(n).sample(alphabet, count))


def table(answer=words, prompt="Sum up case {}.".format, **more):
    return [
        {"question": prompt(n), "answer": answer(n)} | {k: cell(n) for k, cell in more.items()}
        for n in range(40)
    ]


KANJI = [chr(0x4E00 + n) for n in range(200)]
FREE = {
    "summaries": table(),
    "headlines": table(lambda n: words(n, 6).title()),
    "no spaces": table(lambda n: words(n, 20, KANJI, "")),
    "markdown": table(lambda n: f"**{words(n, 2)}**\n* {words(n + 50)}\n* {words(n + 99)}"),
    "a citation": table(lambda n: f"{words(n, 22)} [1]. {words(n + 50, 22)}."),
    "alternatives": table(lambda n: [words(n), words(n + 50)]),
    "some unanswered": table(lambda n: words(n) if n % 3 == 0 else None),
}
EXACT = {
    "phrases": table(lambda n: words(n, 3)),
    "canned replies": table(lambda n: words(n % 4)),
    "worked solutions": table(lambda n: f"{words(n)}\n#### {n}"),
    "SQL": table(lambda n: f"SELECT {words(n, 4, between=', ')} FROM {words(n + 50, 1)}"),
    "Python": table(lambda n: f"def {words(n, 1)}({words(n, 6, between=', ')}): return {n}"),
    "JSON": table(lambda n: {"text": f"{words(n, 22)} {words(n + 50, 22)}"}),
    "one fact in a sentence": table("The customer in case {} wants the lamp sent again.".format),
    "corrections": table(words, lambda n: f"Mend the spelling: {words(n).replace('e', 'a', 1)}"),
    "extracts": table(words, lambda n: f"{words(n + 50)} {words(n)} {words(n + 99)}"),
    "sorted words": table(lambda n: " ".join(sorted(words(n).split())), words),
}


def score(task, reply):
    policy = Scripted(lambda env, rng: reply(env.problem.data["answer"]))
    return kit.evaluate(policy, task)


@pytest.mark.parametrize("kind", FREE)
def test_free_text_is_marked_by_similarity(kind, recwarn):
    task = kit.load_task(FREE[kind])
    assert task.score_name == task.rewards[0].name == "similarity"
    assert "earns part marks" in str(task)


@pytest.mark.parametrize("kind", EXACT)
def test_any_other_answer_must_be_right(kind):
    task = kit.load_task(EXACT[kind])
    assert task.score_name == task.rewards[0].name == "accuracy"


def test_a_reworded_reply_earns_most_of_the_marks_unless_the_same_words_are_asked_for():
    def reworded(answer):
        return " ".join(["so", *answer.split()[:-1]])

    near = score(kit.load_task(table()), reworded)
    assert 0.8 < near.mean < 0.99 and not near.successes  # which are unknown
    assert score(kit.load_task(table()), lambda answer: "No idea.").mean < 0.2
    assert score(kit.load_task(table(), accuracy="exact"), reworded).mean == 0


def test_free_text_has_a_success_only_if_the_user_says_what_that_is():
    declared = [kit.Reward(kit.rewards.similarity, success=0.5)]
    for options in ({"rewards": declared}, {"accuracy": "similarity"}):
        assert set(score(kit.load_task(table(), **options), str).successes) == {1}


def test_the_order_of_the_rows_does_not_choose_the_marking():
    rows = [{"question": f"Case {n}", "answer": words(n) if n < 300 else n} for n in range(500)]
    assert {kit.load_task(r).score_name for r in (rows, rows[::-1])} == {"similarity"}


def test_free_text_is_taught_without_a_rationale_that_would_lower_its_mark():
    task = kit.load_task(table(rationale=lambda n: "That is what the customer wrote to us."))
    problem = task.problem("train", 0, 0)
    assert task.demonstrate(task.start(problem), random.Random(0), True) == problem.data["answer"]


def shout(text: str) -> str:
    """Return the text in capitals.

    Args:
        text: What to shout.
    """
    return text.upper()


@pytest.mark.parametrize(
    ("source", "options", "name"),
    [
        (table, {}, "accuracy"),
        (table, {"accuracy": "similarity"}, "similarity"),
        (table, {"rewards": [kit.rewards.similarity]}, "reward (similarity)"),
        (table, {"tools": [shout]}, "accuracy"),
        (
            lambda: {"a": kit.load_task(table(), tools=[shout]), "b": kit.load_task("lookup")},
            {},
            "accuracy",
        ),
    ],
)
def test_a_run_of_an_earlier_release_keeps_its_marking(source, options, name, recwarn):
    task, saved = kit.load_task(source(), **options), record.parse({"format": 3}, "here").task
    older = as_saved(task, saved)
    assert Rubric(older, rewards_as_saved(task.rewards, saved)).name == Rubric(older).name == name
    assert next(iter(parts_of(task).values())).score_name == "similarity"
