import functools
import os
import random
import subprocess
import sys
import types

import pytest

import kit
from kit.evaluation import behaviour
from kit.runs.changes import differing
from kit.runs.record import Behaviour, Probe
from kit.types import Reward, Scripted

TASK = kit.load_task([{"question": f"What is {n} + 7?", "answer": n + 7} for n in range(20)])
CELL = """
import random, re, types
LIMIT = 9000
WORDS = {"alpha", "beta", "gamma"}
PATTERN = re.compile("a+")
API_KEY = "first-secret"
ANSWER_KEY = "3"
weights = {"length": 2}
grader = types.SimpleNamespace(grade=lambda text: len(text) * 5)
CALLS, seen, CACHE = 0, [], {}

def helper(text):
    return len(text) * weights["length"]

class Scaled:
    def __init__(self, scale):
        self.scale, self.count = scale, 0
    def __call__(self, text):
        self.count += 1
        return self.scale

def make(bonus, inner):
    def reward(completion, answer, floor=0.5):
        global CALLS
        CALLS += 1
        seen.append(completion)
        CACHE[completion] = API_KEY
        hit = completion in WORDS or completion in {"x", "y", "z"} or PATTERN.match(completion)
        right = correct(completion, answer) + (len(completion) > LIMIT) + (len(completion) == 777)
        paid = helper(completion) + grader.grade(completion) + int(ANSWER_KEY) + random.random()
        return paid + right + bonus * bool(hit) + floor + inner(completion)
    return reward

prizes = [100]
def correct(completion, answer):
    return prizes[0] * (str(answer) in completion and "Let me" not in completion and answer != 7)

reward = make(3, Scaled(7))
"""


def defined(text, name="reward"):
    namespace = {"__name__": "cell"}
    exec(text, namespace)
    return namespace[name]


def edited(before, after):
    """Whether a run that saved what `before` does would take `after` for an edit."""
    old = behaviour.observe(TASK, [Reward(before, name="pay")])
    old = Behaviour.model_validate_json(old.model_dump_json())
    new = behaviour.observe(TASK, [Reward(after, name="pay")], old)
    return bool(differing(old.rewards["pay"], new.rewards["pay"]))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LIMIT = 9000", "LIMIT = 9001"),
        ("== 777", "== 778"),
        ('"beta"', '"delta"'),
        ('"a+"', '"b+"'),
        ('{"length": 2}', '{"length": 3}'),
        ("len(text) * 5", "len(text) * 6"),
        ('ANSWER_KEY = "3"', 'ANSWER_KEY = "4"'),
        ("[100]", "[50]"),
        ("make(3,", "make(4,"),
        ("floor=0.5", "floor=0.6"),
        ("Scaled(7)", "Scaled(8)"),
        ("return self.scale", "return -self.scale"),
    ],
)
def test_an_edit_is_noticed_wherever_it_lies(old, new):
    assert edited(defined(CELL), defined(CELL.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        CALLS += 1", "        # a comment\n\n        CALLS += 1"),
        ("def helper(text):", 'def helper(text):\n    """Twice the length."""'),
        ("first-secret", "second-secret"),
        ("CACHE = 0,", "CACHE = 500,"),
    ],
)
def test_comments_secrets_and_counters_are_no_edit(old, new):
    assert old in CELL and not edited(defined(CELL), defined(CELL.replace(old, new)))


@pytest.mark.parametrize("share", [0.02, 0.2, 0.5])
def test_a_random_reward_is_not_taken_for_an_edit(share):
    def noisy(seed):
        rng = random.Random(seed)
        return lambda completion: float(rng.random() < share)

    assert not any(edited(noisy(seed), noisy(-seed - 99)) for seed in range(25))


def test_an_edit_to_a_random_rewards_own_code_is_noticed():
    assert edited(lambda completion: os.urandom(1)[0], lambda completion: -os.urandom(1)[0])


def test_a_reward_that_drifts_in_training_is_not_compared():
    clock = types.SimpleNamespace(late=False)
    rewards = [Reward(lambda completion: float(clock.late), name="pay")]
    at_start = behaviour.observe(TASK, rewards)
    clock.late = True
    saved = behaviour.extend(TASK, rewards, at_start, [])
    clock.late = False
    assert not differing(
        *(b.rewards["pay"] for b in (saved, behaviour.observe(TASK, rewards, saved)))
    )


def test_a_policys_own_replies_show_an_edit_that_the_first_probes_miss():
    prize = types.SimpleNamespace(size=1)
    rewards = [Reward(lambda completion: prize.size * ("!!" in completion), name="pay")]
    first = behaviour.observe(TASK, rewards)
    saved = behaviour.extend(TASK, rewards, first, [Probe(index=0, replies=["Hi!!"])])
    prize.size = 2
    noticed = [
        differing(old.rewards["pay"], behaviour.observe(TASK, rewards, old).rewards["pay"])
        for old in (first, saved)
    ]
    assert noticed == [set(), {"scores"}]


def test_a_judge_is_never_asked_and_only_its_rubric_counts():
    asked = []
    model = Scripted(lambda env, rng: asked.append(1) or "Score: 5")
    kind, harsh = (kit.rewards.Judge(rubric, model) for rubric in ("Be kind.", "Be harsh."))
    assert edited(kind, harsh) and not edited(kind, kit.rewards.Judge("Be kind.", model))

    def wrapped(prompts, completions):
        return kind(prompts, completions)

    assert not edited(wrapped, wrapped) and not asked


def test_the_arguments_of_a_built_in_reward_count():
    rewards = [
        kit.rewards.exact,
        kit.rewards.numeric,
        Reward(kit.rewards.numeric, 2),
        *(kit.rewards.tags(name) for name in "ab"),
        *(kit.rewards.overlong(limit) for limit in (9000, 9500)),
        *(functools.partial(kit.rewards.exact, answer=answer) for answer in "ab"),
    ]
    wrapped = [reward if isinstance(reward, Reward) else Reward(reward) for reward in rewards]
    assert len({behaviour.signature(TASK, [reward]) for reward in wrapped}) == len(rewards)


def test_the_signature_is_the_same_in_other_processes(tmp_path):
    (tmp_path / "mine.py").write_text(CELL.replace(", answer, floor", ", answer=1, floor"))
    code = (
        "import kit; from kit.evaluation.behaviour import signature;"
        "from kit.rewards.source import load_reward;"
        "print(signature(kit.load_task('guess'), [load_reward('mine.py:reward')]))"
    )
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, cwd=tmp_path
        )
        for seed in "12"
    }
    assert len(printed) == 1


def test_looking_leaves_the_global_random_stream_alone():
    state = random.getstate()
    behaviour.observe(TASK, [Reward(defined(CELL))])
    assert random.getstate() == state
