import pytest

from kit.rewards.source import load_reward
from kit.types import KitError


@pytest.mark.parametrize(
    ("text", "source", "cause"),
    [
        ("def a(completion): ...", "mine.py:b", "has no `b`. It defines: a"),
        ("def a(completion): ...", "mine.py", "FILE.py:NAME"),
        ("", "other.py:a", "no file"),
        ("a = 1", "mine.py:a", "Name a function"),
        ("\n1 / 0", "mine.py:a", "ZeroDivisionError at line 2"),
        ("raise SystemExit(0)", "mine.py:a", "SystemExit at line 1"),
        ("def a(", "mine.py:a", "SyntaxError"),
    ],
)
def test_a_reward_that_cant_be_loaded_says_why(tmp_path, text, source, cause):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(KitError, match=cause):
        load_reward(f"{tmp_path}/{source}")
