import json
import subprocess
import sys

import pytest

REWARDS = """
print("loading")

def sound(completion, answer):
    return completion == answer

def loose(completion, answer):
    return answer in completion
"""


@pytest.fixture
def command(tmp_path):
    rows = "".join(f"Agent {n}?;00{n};spy\n" for n in range(9))
    (tmp_path / "quiz.csv").write_text(f"\ufeffQuiz\n\nQuestion;Answer;topic\n{rows}", "utf-8")
    (tmp_path / "cards.csv").write_text("front,back\nchat,cat\n")
    (tmp_path / "mine.py").write_text(REWARDS)

    def run(line):
        arguments = [sys.executable, "-m", "kit", *line.split()]
        return subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_data_shows_what_was_read(command):
    rows = json.loads(command("data quiz.csv --json").stdout)
    assert (len(rows), rows[7]) == (9, {"prompt": "Agent 7?", "answer": "007", "topic": "spy"})
    assert "Prompt: Question. Answer: Answer." in command("data quiz.csv").stdout


def test_data_asks_about_unclear_columns_and_takes_the_answer(command):
    asked = command("data cards.csv")
    assert asked.returncode == 1
    assert "front, back" in asked.stderr
    assert "Traceback" not in asked.stderr
    told = command("data cards.csv --prompt front --answer back --json")
    assert json.loads(told.stdout) == [{"prompt": "chat", "answer": "cat"}]


@pytest.mark.parametrize(("name", "codes"), [("sound", []), ("loose", ["gameable"])])
def test_audit_prints_one_json_value_and_fails_on_a_problem(command, name, codes):
    done = command(f"audit --task quiz.csv --reward mine.py:{name} --json")
    result = json.loads(done.stdout)
    assert [finding["code"] for finding in result["findings"]] == codes
    assert (result["ok"], done.returncode) == (not codes, len(codes))


def test_the_way_of_marking_can_be_named(command):
    assert "similarity" in command("audit --task quiz.csv --accuracy similarity").stdout
    assert "is not one of: auto" in command("audit --task quiz.csv --accuracy rouge").stderr
