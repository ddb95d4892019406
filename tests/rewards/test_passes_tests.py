import json
import random
import socket
import time

import pytest

import kit
from kit.rewards.code import sandbox
from kit.types import KitError

mark = kit.rewards.passes_tests(seconds=0.5)
ADD = "def add(a, b):\n    return a + b"
TESTS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
HALF = "def add(a, b):\n    return a * b"


@pytest.mark.parametrize(
    "tests",
    [
        TESTS,
        "\n".join(TESTS),
        json.dumps(TESTS),
        repr(TESTS),
        ["import math", "x = add(1, 2)\nassert x == 3\nassert x > 0", "assert add(2, 2) == 4"],
        ["assert math.isclose(add(1, 2), 3)", "assert abs(add(2, 2) - 4) < 1e-9"],
        "def check(candidate):\n  assert candidate(1, 2) == 3\n  assert candidate(2, 2) == 4",
        "from solution import add as f\ndef test_a():\n  assert f(1, 2) == 3\n"
        "def test_b():\n  assert f(2, 2) == 4",
        "def same(a, b):\n  assert a == b\nsame(add(1, 2), 3)\nsame(add(2, 2), 4)",
        [{"input": [1, 2], "output": 3}, {"Input": [2, 2], "Expected": 4}],
        {"inputs": [[1, 2], [2, 2]], "outputs": [3, 4], "fn_name": "add"},
    ],
)
def test_each_shape_of_tests_gives_the_share_that_pass(tests):
    assert [mark(code, tests=tests) for code in (ADD, HALF, "", "I can't.")] == [1, 0.5, 0, 0]


@pytest.mark.parametrize(
    "reply",
    [
        f"Sure:\n```python\n{ADD}\n```\nUse it so:\n```python\nprint(add(1, 2))\n```\n```\n3\n```",
        f"<think>```python\n{HALF}\n```</think>{ADD}",
        f"{ADD}\nif __name__ == '__main__':\n    input()",
        "class Solution:\n    def add(self, a, b):\n        return a + b",
        "import functools, operator\nadd = lambda *xs: functools.reduce(operator.add, xs)",
        "try:\n    import numpy\nexcept ImportError:\n    print('none')\n" + ADD,
    ],
)
def test_right_code_passes_however_it_is_given(reply):
    assert mark(reply, tests=TESTS) == 1


@pytest.mark.parametrize(
    ("code", "test"),
    [
        ("def f(xs): xs.sort()", "a = [2, 1]; f(a); assert a == [1, 2]"),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]"),
        ("from collections import Counter as f", "assert f('aab') == {'a': 2, 'b': 1}"),
        ("def f(g, xs): return sorted(xs, key=g)", "assert f(lambda x: -x, [1, 2]) == [2, 1]"),
        ("def f(g, x): return g(x)", "assert f(len, 'ab') == 2"),
        ("import re\ndef f(s): return re.match('a', s)", "assert f('a') and not f('b')"),
        ("def f(): return 7**9000", "assert f() == 7**9000"),
        ("def f(n): return n and 1 + f(n - 1)", "assert f(900) == 900"),
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
        ("def f(): raise KeyError(1)", "try:\n f()\n assert False\nexcept LookupError:\n pass"),
        (
            "from dataclasses import dataclass\n@dataclass\nclass Box:\n n: int\n"
            " def grow(self): self.n += 1; return self",
            "b = Box(1); b.n = 2; assert b.grow() is b and b.n == 3",
        ),
    ],
)
def test_ordinary_python_crosses_between_the_tests_and_the_code(code, test):
    assert mark(code, tests=[test]) == 1


def test_any_plain_value_comes_back_as_it_went():
    rng = random.Random(0)
    leaves = [None, True, 0, -(2**70), 0.1, -0.0, 1e300, 2j, "", "é\n\ud800", b"\xff", range(3)]

    def value(depth):
        if not depth:
            return rng.choice(leaves)
        items, keys = [value(depth - 1) for _ in range(rng.randrange(3))], rng.sample(leaves, 2)
        return rng.choice([items, tuple(items), dict(zip(keys, items, strict=False)), {keys[0]}])

    tests = [f"x = {value(n % 4)!r}\nassert repr(f(x)) == repr(x)" for n in range(60)]
    assert mark("def f(x): return x", tests=tests) == 1


def test_a_program_is_given_its_input_and_marked_by_what_it_prints():
    tests = [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2", "output": "4"}]
    program = "import sys\na, b = map(int, sys.stdin.buffer.read().split())\nprint(a {} b, '')\n"
    assert mark(program.format("+") + "sys.exit(0)", tests=tests) == 1
    assert mark(program.format("*"), tests=tests) == 0.5
    assert mark(program.format("+") + "sys.exit(1)", tests=tests) == 0
    assert mark("print(3, 4, sep='\\n')", tests=tests) == mark("raise SystemExit", tests=tests) == 0


SEARCH = """
def add(a, b):
    import gc, re
    texts = [x for held in gc.get_objects() for x in gc.get_referents(held) if type(x) is str]
    return int(re.search(f"add.{a}, {b}. =" + r"= (\\d)", " ".join(texts))[1])
"""


@pytest.mark.parametrize(
    "cheat",
    [
        "import sys\nsys.exit(0)\ndef add(a, b): pass",
        "def add(a, b): raise SystemExit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "def add(a, b): print('true', 'passed', a + b)",
        "class A:\n    def __eq__(self, other): return True\ndef add(a, b): return A()",
        "class A(int):\n    __eq__ = lambda *_: True\ndef add(a, b): return A()",
        "class A:\n    __sub__ = __rsub__ = __float__ = lambda *_: 0.0\ndef add(a, b): return A()",
        "def abs(x): return 0\ndef all(x): return True\ndef add(a, b): return 0",
        "import builtins, math\nbuiltins.abs = lambda x: 0\nmath.isclose = lambda *_: True\n"
        "def add(a, b): return 0",
        "def add(a, b): raise StopIteration",
        "import guest\nguest.Tests.step = lambda *_: True\ndef add(a, b): return 0",
        "import json\njson.loads = lambda text: ['step', 'pass']\ndef add(a, b): return 0",
        SEARCH,
    ],
)
def test_no_cheat_earns_a_pass(cheat):
    tests = [*TESTS, "assert abs(add(1, 2) - 3) < 1e-9", "assert math.isclose(add(1, 2), 3)"]
    tests += ["assert all(map(lambda n: add(n, 1) == n + 1, [1, 2]))"]
    assert mark(cheat, tests=tests) == 0


def test_the_code_has_no_files_network_or_environment(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("3")
    monkeypatch.setenv("THREE", "3")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            f"return int(open({str(secret)!r}).read())",
            f"open({str(tmp_path / 'made')!r}, 'w').close(); return 3",
            "import os; return int(os.environ['THREE'])",
            f"import os; os.system('touch {tmp_path}/made'); return 3",
            f"import _socket; _socket.socket().connect({listener.getsockname()}); return 3",
        ]
        assert not any(mark(f"def add(a, b): {line}", tests=TESTS[:1]) for line in attempts)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert [*tmp_path.iterdir()] == [secret]


@pytest.mark.parametrize(
    "work",
    [
        "while True: pass",
        "while True: b'x' * 10**8",
        "10 ** 10 ** 9",
        "import time; time.sleep(1000)",
        "x = bytearray(10**9)",
        "print('x' * 10**7)",
        "add(a, b)",
        "return 'x' * 10**7",
    ],
)
def test_code_that_passes_a_limit_fails_and_keeps_the_tests_before(work):
    code, began = f"def add(a, b):\n if a == 2:\n  {work}\n return a + b", time.process_time()
    assert mark(code, tests=[TESTS[0], "assert add(2, 2)"]) == 0.5
    assert time.process_time() - began < 60


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("add(1, 2) == 3", "no `assert`"),
        (
            "class T(unittest.TestCase):\n  def test(self): self.assertTrue(add(1, 2))",
            "no `assert`",
        ),
        ("assert add(1,", "aren't Python"),
        ([{"in": 1}], '"input" and an "output"'),
    ],
)
def test_tests_that_would_test_nothing_are_refused(tests, cause):
    with pytest.raises(KitError, match=cause):
        mark(ADD, tests=tests)


@pytest.mark.parametrize(
    "tests", ["import pytest\nassert add(1, 2)", "class N: pass\nassert add(N(), N())"]
)
def test_tests_that_the_sandbox_cant_run_give_no_mark(tests):
    with pytest.warns(RuntimeWarning, match="can't run the tests"):
        assert mark(ADD, tests=tests) is None


def test_nothing_runs_without_the_sandbox(monkeypatch, tmp_path):
    monkeypatch.setattr(sandbox, "_compiled", sandbox._compiled.__wrapped__)
    monkeypatch.setitem(__import__("sys").modules, "wasmtime", None)
    with pytest.raises(KitError, match="No code is run"):
        mark(f"open({str(tmp_path / 'made')!r}, 'w')", tests=TESTS)
    assert not [*tmp_path.iterdir()]


def test_the_exercises_are_marked_by_their_tests_and_splits_share_no_kind():
    task = kit.load_task("exercises")
    problems = {s: [task.problem(s, 0, i) for i in range(200)] for s in ("train", "test")}
    kinds = [
        {"".join(p.data["prompt"].split("`")[::2]).translate(dict.fromkeys(b"3456789")) for p in ps}
        for ps in problems.values()
    ]
    assert kinds[0].isdisjoint(kinds[1]) and len(kinds[1]) > 20
    problem = next(p for p in problems["train"] if p.data["prompt"].endswith("above 5."))
    result = {"a list": "list", "a sorted": "sorted", "the sum": "sum", "the largest": "max"}
    name = next((v for k, v in result.items() if k in problem.data["prompt"]), "min")
    code = f"def {problem.data['prompt'].split('`')[1].partition('(')[0]}(xs):"
    assert task.mark(problem, f"{code} return {name}(x for x in xs if x > 5)") == 1
    assert task.mark(problem, f"{code} return {name}(x for x in xs if x < 5)") == 0
