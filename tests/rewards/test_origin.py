import pytest

import kit
from kit.rewards.origin import origin
from kit.rewards.source import load_reward

REPLIES = ["", "12 apples", "one\n    two", "7 and 8 and 9"]


def recorded(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    reward = load_reward(f"{tmp_path / 'mine.py'}:mine")
    return reward.function, *origin(reward, kit.load_task("guess"))


@pytest.mark.parametrize(
    "source",
    [
        "def mine(completion):\n    return -len(completion) / 1000",
        "import re\nfrom math import sqrt\nSCALE, DIGITS = 3, re.compile(r'\\d')\n"
        "def count(text):\n    return sum(SCALE for _ in DIGITS.findall(text))\n"
        "def mine(completion, shift=SCALE):\n    return sqrt(count(completion)) + shift\n"
        "SCALE = 5",
        "def make(limit):\n    def inner(completion):\n"
        "        return limit * (completion == '''one\n    two''')\n    return inner\n"
        "mine = make(4)",
    ],
    ids=["alone", "with helpers and constants", "a closure"],
)
def test_a_users_function_is_written_out_and_pays_the_same(tmp_path, source):
    function, expression, code = recorded(tmp_path, source)
    exec(code, names := {})
    again = eval(expression, names)
    assert list(map(again, REPLIES)) == list(map(function, REPLIES))
    assert any(map(function, REPLIES))


@pytest.mark.parametrize(
    "source",
    [
        "mine = lambda completion: 1",
        "thing = object()\ndef mine(completion):\n    return id(thing)",
        "API_KEY = 'open sesame'\ndef mine(completion):\n    return len(API_KEY)",
        f"def mine(completion):\n    return len('sk-{'a1' * 20}')",
        "def mine(completion, password='open sesame'):\n    return len(password)",
        "calls = 0\ndef mine(completion):\n    global calls\n    calls += 1\n    return calls",
    ],
    ids=["lambda", "object", "secret name", "key", "secret default", "state"],
)
def test_what_cannot_be_written_out_whole_is_left_out(tmp_path, source):
    assert recorded(tmp_path, source)[1:] == ("", "")


def test_the_kits_rewards_and_the_tasks_own_are_named_without_code():
    task = kit.load_task("layout")
    assert origin(kit.Reward(kit.rewards.exact), task) == ("kit.rewards.exact", "")
    renamed = kit.Reward(task.rewards[0].function, name="other")
    assert origin(renamed, task) == ("own['gain']", "")
