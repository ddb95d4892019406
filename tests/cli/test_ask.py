import csv
import json

import pytest

import kit
from kit.model.policy import LoraPolicy
from kit.restore import follow
from kit.runs.record import TaskRecord, TaskSource
from kit.tasks.data import new_rows
from kit.types import KitError, Reply

SYSTEM, TEMPLATE = "Name the intent.", "Ticket: {Body}\nIntent:"


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    rows = [{"Body": f"My card {n} is lost", "answer": n % 2} for n in range(30)]
    task = kit.load_task(rows, prompt=TEMPLATE, system=SYSTEM)
    sizes = {"warm_start_steps": 2, "warm_start_learning_rate": 0.02, "max_new_tokens": 5}
    run = kit.Run(tmp_path_factory.mktemp("run"), schedule="smoke", eval_episodes=3, **sizes)
    policy = kit.load_model(tiny_model, backend="transformers")
    kit.warm_start(policy, task, run)
    episodes = kit.evaluate(policy, task, run).episodes
    return run.path, policy, {e["question"]: e["turns"][0]["reply"] for e in episodes}


def body(question):
    return question.removeprefix("Ticket: ").removesuffix("\nIntent:")


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_trained_policy_answers_a_list_as_it_did_in_evaluation(trained):
    run, in_memory, held_out = trained
    questions, replies = list(held_out), list(held_out.values())
    policy = kit.load_model(run)
    assert policy(questions) == in_memory(iter(questions)) == replies
    assert policy(questions[0]) == policy([{"role": "user", "content": questions[0]}]) == replies[0]
    assert policy(questions, system="") != replies and policy([]) == []
    with pytest.raises(KitError, match="Prompt 2 is nan"):
        policy(["Hello", float("nan")])


def test_a_question_is_prompted_as_in_training(command, trained):
    run, _, held_out = trained
    question, reply = next(iter(held_out.items()))
    assert json.loads(command("ask", run, body(question), "--json")[1]) == {"reply": reply}


def test_a_tasks_examples_come_before_the_question(command, trained, tmp_path, monkeypatch):
    task, run = kit.load_task("sql"), kit.Run(tmp_path / "sql", schedule="smoke")
    kit.plan(trained[1], task, run)
    follow(trained[1], kit.Run(trained[0]))  # as the other tests expect it
    asked, problem = [], task.problem("test", 0, 0)
    monkeypatch.setattr(LoraPolicy, "sample", lambda _, q, *__: asked.extend(q) or [[Reply("")]])
    assert command("ask", run.path, problem.data["prompt"], "--stage", "base")[0] == 0
    assert asked[0].messages == task.start(problem).prompt() and len(asked[0].messages) == 10


def test_every_row_and_column_is_kept(command, trained, tmp_path):
    run, _, held_out = trained
    question, reply = next(iter(held_out.items()))
    rows = [["007", body(question), "old"], ["-2", "", ""], ["3", "qz " * 3000 + "!", "a, b"]]
    text = "Export\n\nid;BODY;Reply\n" + "".join(";".join(row) + "\n" for row in [*rows, rows[0]])
    (tmp_path / "new.csv").write_text(text)
    for _ in range(2):  # its own result may be replaced
        assert command("ask", run, "--file", "new.csv", "--out", "out.csv")[0] == 0
    header, *written = rows_of("out.csv")
    assert header == ["id", "BODY", "Reply", "reply_2"]
    assert [row[:3] for row in written] == [*rows, rows[0]]
    assert [row[3] for row in written] == [reply, "", "", reply]
    assert (tmp_path / "new.csv").read_text() == text


def test_formulas_stay_text(command, trained, tmp_path, monkeypatch):
    texts = ["=1+1", "+1+1", "-2+3", "@SUM(A1)", "\tx", " =A1", "-1", 'a "b",\nc']
    monkeypatch.setattr(LoraPolicy, "answer", lambda *_, **__: [Reply(text) for text in texts])
    (tmp_path / "new.jsonl").write_text('{"ticket": "=A1"}\n' * len(texts))
    arguments = ["--file", "new.jsonl", "--out", "out.csv", "--prompt", "ticket"]
    assert command("ask", trained[0], *arguments)[0] == 0
    expected = [f"'{text}" for text in texts[:-2]] + texts[-2:]
    assert rows_of("out.csv")[1:] == [["'=A1", text] for text in expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give either"),
        ("Hello --file new.csv --out out.csv", "Give either"),
        ("--file new.csv", "--out"),
        ("--file new.csv --out link.csv", "never written"),
        ("--file new.csv --out other.csv", "isn't a file of replies"),
        ("--file new.csv --out out.xlsx", ".csv or .tsv"),
        ("--file new.csv --out nowhere/out.csv", "no folder"),
        ("--file missing.csv --out out.csv", "no file"),
        ("--file other.csv --out out.csv", "made its prompts from: Body"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(command, trained, tmp_path, arguments, message):
    (tmp_path / "new.csv").write_text("Body,reply\nHello,\n")
    (tmp_path / "other.csv").write_text("id,note\n1,Hello\n")
    (tmp_path / "link.csv").symlink_to("new.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in command("ask", trained[0], *arguments.split())[0]
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("options", "prompt"),
    [({}, "Why?"), ({"prompt": "note"}, "Hi"), ({"prompt": "{note}! {Question}"}, "Hi! Why?")],
)
def test_a_run_that_saved_no_columns_goes_by_its_options(options, prompt, tmp_path):
    (file := tmp_path / "new.csv").write_text("note,question\nHi,Why?\n")
    task = TaskRecord(source=TaskSource(source="gone.csv", options=options))
    assert new_rows.read_prompts(task, file, None, None, None)[1] == [prompt]
