import json
import random
import re
from dataclasses import dataclass

import pytest

import kit
from kit.rewards import accuracy, json_object, overlong, regex, repetition, similarity, tags
from kit.types import Reply, Reward

ROWS = [{"question": f"What is {n} + 13?", "answer": f"{n + 13}.0"} for n in range(60)]


@pytest.fixture(scope="module")
def task():
    return kit.load_task(ROWS)


def notes(result):
    return {(f.code, f.reward) for f in result.findings if f.severity == "note"}


def problems(result):
    return {(f.code, f.reward) for f in result.findings if f.severity == "problem"}


def concise(completion):
    return -len(completion) / 1000


def in_tags(completions, answer, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    found = [text.split("<answer>")[-1].split("</answer>")[0].strip() for text in texts]
    return [
        2.0 * ("<answer>" in t and f == a) for t, f, a in zip(texts, found, answer, strict=True)
    ]


@pytest.mark.parametrize(
    "rewards",
    [
        None,
        [lambda completion, answer: completion.strip() == answer],
        [accuracy, Reward(concise, 0.05), repetition, overlong(128)],
        [accuracy, Reward(tags("think", "answer"), 0.2)],
        [accuracy, Reward(json_object("answer"), 0.2)],
        [in_tags, Reward(tags("reasoning", "answer"), 0.5)],
        [similarity],
        [accuracy, Reward(lambda completion: 1.0, 0)],
    ],
)
def test_sound_rewards_pass(task, rewards):
    result = kit.audit(task, rewards)
    assert result.ok, result


def noise(completion):
    return random.random()


@pytest.mark.parametrize(
    ("function", "weight", "code"),
    [
        (lambda completion: 1.0, 1, "constant"),
        (lambda completion: None, 1, "constant"),
        (lambda prompt, answer: float(answer), 1, "constant"),
        (lambda completion, answer: completion == float(answer), 1, "constant"),
        (lambda completion, answer: completion != answer, 1, "inverted"),
        (accuracy, -2, "inverted"),
        (lambda completion, answer: answer in completion, 2, "gameable"),
        (lambda completion, answer: completion.count(answer), 1, "gameable"),
        (lambda completion: len(completion) / 200, 1, "gameable"),
        (lambda completion, prompt: similarity(completion, prompt), 2, "gameable"),
        (noise, 1, "random"),
        (lambda completion: 1 / len(completion), 1, "broken"),
        (lambda completion, solution: 1, 1, "broken"),
    ],
)
def test_a_faulty_reward_is_found_beside_a_sound_one(task, function, weight, code):
    result = kit.audit(task, [accuracy, Reward(function, weight, "mine")])
    assert (code, "mine") in problems(result), result
    assert not result.ok


def test_a_loud_reward_swamps_accuracy(task):
    assert ("swamped", "accuracy") in problems(kit.audit(task, [accuracy, Reward(concise, 100)]))


def test_format_alone_teaches_no_answer(task):
    assert problems(kit.audit(task, [tags("answer")])) == {("blind", None)}


def test_matching_a_worked_solution_word_for_word_never_pays():
    task = kit.load_task([{**row, "answer": f"Add.\n#### {row['answer']}"} for row in ROWS])
    result = kit.audit(task, [lambda completion, answer: completion == answer])
    assert ("constant", "lambda") in problems(result)


def test_a_format_of_ones_own_is_learned_from_the_task():
    rewards = [accuracy, regex(r"RESULT \S+")]
    assert notes(kit.audit(kit.load_task(ROWS), rewards)) == {("constant", "regex")}
    assert kit.audit(kit.load_task(ROWS, reply="RESULT {answer}"), rewards).ok
    tagged = kit.load_task(ROWS, system="Use <work> and <final> tags.")
    assert kit.audit(tagged, [accuracy, tags("work", "final")]).ok


def test_a_format_that_rules_out_the_others_is_never_earned(task):
    result = kit.audit(task, [accuracy, tags("answer"), Reward(json_object("answer"), 0.5)])
    assert problems(result) == {("unearned", "json_object")}


def one_line(completion):
    return bool(re.match(r"<reasoning>.*?</reasoning>\s*<answer>.*?</answer>", completion))


def test_a_pattern_that_misses_the_line_breaks_that_the_prompt_shows_is_never_earned():
    system = "Reply so:\n<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"
    result = kit.audit(kit.load_task(ROWS, system=system), [accuracy, one_line])
    assert problems(result) == {("constant", "one_line")}


def test_a_format_that_nothing_shows_is_a_note_until_the_model_fails_to_write_it(task):
    rewards, asked = [accuracy, tags("answer")], kit.load_task(ROWS, system="Use <answer> tags.")

    def found(*arguments):
        return [(f.code, f.severity) for f in kit.audit(*arguments).findings]

    assert (found(task, rewards), found(asked, rewards)) == ([("unearned", "note")], [])
    assert found(task, rewards, Talker(5, 0.5)) == [("unearned", "problem")]
    assert found(asked, rewards, Talker(5, 0.5)) == [("unearned", "note")]


def of_messages(completions, answer, **kwargs):
    said = [c[-1]["content"] if isinstance(c, list) else "" for c in completions]
    return [text == one for text, one in zip(said, answer, strict=True)]


@pytest.mark.parametrize(
    ("function", "system", "code"),
    [
        (of_messages, "", "expects_messages"),
        (lambda completion, answer: completion[0]["content"] == answer, "", "expects_messages"),
        (lambda completions, **kwargs: ["." in c for c in completions], "Hi.", "expects_text"),
    ],
)
def test_a_reward_written_for_the_other_form_of_reply_is_told_so(function, system, code):
    task = kit.load_task([{**row, "system": system} for row in ROWS])
    assert (code, "mine") in problems(kit.audit(task, [Reward(function, name="mine")]))


def test_an_accepted_answer_is_never_tried_as_a_wrong_one():
    task = kit.load_task([{"question": f"{n}?", "answer": ["ab"[n % 2], "a"]} for n in range(30)])
    table = {line.reply: line.total for line in kit.audit(task).table}
    assert (table["right"], table["wrong"]) == (1, 0)


def test_without_answers_the_audit_says_what_it_cant_check():
    task = kit.load_task([f"Write poem {n}." for n in range(9)], answer="")
    assert [finding.code for finding in kit.audit(task, [concise]).findings] == ["no_answers"]
    assert problems(kit.audit(task, [noise])) == {("random", "noise")}


@pytest.mark.parametrize("name", ["layout", "guess"])
def test_an_environment_is_tried_with_its_scripted_policies(name):
    task = kit.load_task(name)
    result = kit.audit(task)
    assert result.ok, result
    assert {f"policy: {name}" for name in task.baselines()} <= {x.reply for x in result.table}
    flipped = [Reward(reward.function, -1) for reward in task.rewards]
    assert "inverted" in dict(problems(kit.audit(task, flipped)))


def test_paying_by_the_turn_is_gamed_by_a_policy_that_stalls():
    task = kit.load_task("layout")
    result = kit.audit(task, [*task.rewards, Reward(lambda valid: valid, 0.3, "legal")])
    assert ("gameable", "legal") in problems(result), result


@dataclass
class Talker:
    """Needs `tokens` tokens to finish, and is right in a share of its replies."""

    tokens: int
    right: float

    def sample(self, queries, n, sampling):
        cut = self.tokens > sampling.max_new_tokens
        ids = (0,) * min(self.tokens, sampling.max_new_tokens)
        answers = [query.env.problem.data["answer"] for query in queries]
        return [
            [Reply(a if i < self.right * n else "no", ids, truncated=cut) for i in range(n)]
            for a in answers
        ]


@pytest.mark.parametrize(
    ("policy", "advice"),
    [
        (Talker(5, 0.5), {}),
        (Talker(50, 0.5), {"truncated": "max_new_tokens=56"}),
        (Talker(10**6, 0.5), {"never_ends": "warm_start"}),
        (Talker(5, 0), {"tied": "warm_start"}),
        (Talker(5, 1), {"tied": "harder"}),
    ],
)
def test_a_policy_is_measured_with_the_runs_settings(task, tmp_path, policy, advice):
    run = kit.Run(tmp_path, max_new_tokens=20, group_size=4, steps=7)
    result = kit.audit(task, policy=policy, run=run)
    assert [finding.code for finding in result.findings] == list(advice)
    assert all(advice[finding.code] in finding.message for finding in result.findings)
    assert (result.measured.solved, result.measured.replies) == (policy.right, 32)
    assert "so 7 steps should take" in str(result)


def test_the_result_is_json_and_its_page_keeps_text_as_text():
    task = kit.load_task([{"question": f"<script>{n}", "answer": f'"><b{n}'} for n in range(9)])
    result = kit.audit(task, [accuracy, Reward(lambda completion: 0, name="<img>")])
    assert json.loads(json.dumps(result.to_json()))["findings"][0]["reward"] == "img"
    page = result._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert '"><b1' not in page


def same_object(completion, answer):
    return completion is answer


def all_the_same(completions, answer):
    return [reply is wanted for reply, wanted in zip(completions, answer, strict=True)]


@pytest.mark.parametrize("reward", [same_object, all_the_same])
def test_comparing_with_is_is_found_even_beside_a_sound_reward(reward):
    task = kit.load_task([{"question": f"Digit {n}?", "answer": str(n % 10)} for n in range(60)])
    assert problems(kit.audit(task, [accuracy, reward])) == {("constant", reward.__name__)}


OPEN = [{"prompt": f"Write a line about {n}."} for n in range(40)]


def mentions_the_sea(completion):
    return bool(re.search(r"\bsea\b", completion))


def test_a_sound_reward_that_no_probe_triggers_is_only_untested_until_a_reply_does():
    task, rewards = kit.load_task(OPEN, answer=""), [mentions_the_sea]
    untested = ("constant", "mentions_the_sea")
    assert kit.audit(task, rewards).ok and untested in notes(kit.audit(task, rewards))
    shown = kit.audit(task, rewards, examples=["The sea is calm."])
    assert untested not in notes(shown) and (shown.table[-1].reply, shown.table[-1].total) == (
        "example 1",
        1,
    )
    model = kit.types.Scripted(lambda env, rng: rng.choice(["The sea.", "The hills."]))
    tried = kit.audit(task, rewards, model)
    assert untested not in notes(tried) and 0.2 < tried.table[-1].total < 0.8


@pytest.mark.parametrize("examples", ["One text.", [3], ["a"] * 51, 7])
def test_examples_that_are_no_short_list_of_texts_are_refused(task, examples):
    with pytest.raises(kit.KitError, match="examples"):
        kit.audit(task, examples=examples)


@pytest.mark.parametrize(
    ("length", "swamps"),
    [
        (lambda completion: len(completion), True),
        (lambda completion: -abs(50 - len(completion)), True),
        (lambda completion: len(completion.split()) / 2, True),
        (lambda completion: -len(completion) / 1000, False),
    ],
)
def test_a_length_reward_that_swamps_the_others_is_found_with_no_answers(length, swamps):
    found = kit.audit(kit.load_task(OPEN, answer=""), [mentions_the_sea, Reward(length, 1, "size")])
    assert problems(found) == ({("swamped", "mentions_the_sea")} if swamps else set())
