"""Runs, and baselines, side by side on the rows that all of them held out."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import kit
from kit import api
from kit.evaluation.few_shot import few_shot
from kit.evaluation.intervals import paired_interval
from kit.runs.files import read_json, write_json
from kit.types import KitError, Query, Reply, Sampling
from tests.commands import command  # noqa: F401

ROWS = [(f"<b>case</b> {n}", "abc"[n % 3]) for n in range(60)]
SETTINGS = {"schedule": "smoke", "warm_start_steps": 0, "steps": 2, "groups": 1, "group_size": 4}
SETTINGS |= {"guards": False, "max_new_tokens": 4}


def length(completion, text):
    return len(completion) + int(text.split()[-1]) / 100


def is_empty(completion):
    return float(not completion)


def table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    """The second has more rows, in another order and wording, and so holds out others."""
    folder, rewards = tmp_path_factory.mktemp("runs"), [length, kit.Reward(is_empty, weight=0)]
    more = [*ROWS, *((f"<b>case</b> {n}", "a") for n in range(60, 99))][::-1]
    tasks = {
        "base": kit.load_task(table(folder / "a.csv", ROWS), held_out=12),
        "b": kit.load_task(table(folder / "b.csv", more), held_out=12, prompt="Sort: {text}"),
    }
    for (name, task), rate in zip(tasks.items(), (1e-3, 1e-2), strict=True):
        run = kit.Run(folder / name, learning_rate=rate, **SETTINGS)
        api.train(task, run, rewards=rewards, model=str(tiny_model), backend="transformers")
    return [kit.Run(folder / name) for name in tasks]


def by_row(run):
    return {e["question"].split()[-1]: e["score"] for e in run.episodes("grpo")}


def test_runs_are_paired_on_the_rows_that_both_held_out(runs):
    first, second = map(by_row, runs)
    shared = [row for row in first if row in second]
    assert 2 < len(shared) < 12
    compared = kit.compare(a=runs[0], b=runs[1].path)
    expected = paired_interval(*([scores[row] for row in shared] for scores in (second, first)))
    assert compared.differences == {"b - a": expected}
    assert f"{12 - len(shared)} of a's 12 problems are left out" in repr(compared)
    assert compared.settings["learning_rate"] == {"a": 1e-3, "b": 1e-2}
    assert "seed" not in compared.settings and "Training helped" not in repr(compared)
    assert "data:image/png" in compared._repr_html_()
    changes = compared.changes()
    assert "<b>case" not in changes._repr_html_() + compared._repr_html_()
    for change in (*changes.fixed, *changes.broke):
        row = change.question.split()[-1]
        assert (change.score_before, change.score_after) == (first[row], second[row])


def test_the_command_takes_runs_with_any_names_and_draws_them(runs, command):  # noqa: F811
    paths = [run.path for run in runs]
    code, said = command("compare", *paths, "--plot", "both.png")
    assert not code and "b - base: " in said and "learning_rate " in said
    assert Path("both.png").read_bytes().startswith(b"\x89PNG")
    found = json.loads(command("compare", *paths, "--json")[1])
    assert [*found["differences"]] == ["b - base"] and (runs[0].path / "compare.png").exists()


def test_a_run_that_saved_no_ids_is_paired_by_its_questions(runs, tmp_path):
    older = shutil.copytree(runs[0].path, tmp_path / "older")
    episodes = read_json(older / "episodes/grpo.json")[::-1]
    write_json(older / "episodes/grpo.json", [{**e, "problem": None} for e in episodes])
    saved = read_json(older / "eval.json")
    saved["policies"]["grpo"] |= {"scores": [e["score"] for e in episodes]}
    saved["policies"]["grpo"] |= {"problems": "other", "series": "other"}
    write_json(older / "eval.json", saved)
    compared = kit.compare(runs[0], older)
    assert compared.policies["older"].scores == compared.policies["base"].scores
    with pytest.raises(KitError, match="no held-out problem in common"):
        kit.compare(runs[1], older)


def test_each_saved_reply_has_what_each_reward_gave_it(runs, trained_run):
    for episode in runs[0].episodes("grpo"):
        reply = episode["turns"][0]["reply"]
        assert episode["rewards"]["length"] == length(reply, episode["question"])
        assert episode["rewards"]["is_empty"] == is_empty(reply)
    assert "Rewards: length " in repr(kit.compare(a=runs[0], b=runs[1]).changes())
    for episode in kit.Run(trained_run).episodes("grpo"):
        for name, total in episode["rewards"].items():
            assert total == pytest.approx(sum(t["rewards"][name] for t in episode["turns"]))


class Listener:
    def sample(self, queries, n, sampling):
        self.prompts = [query.messages for query in queries]
        return [[Reply("a")] * n for _ in queries]


def test_a_few_shot_prompt_has_training_rows_of_every_label(runs):
    task, heard = kit.load_task(runs[0].path.with_name("a.csv"), system="Sort."), Listener()
    asked = task.start(task.problem("test", 0, 0)).prompt()
    few_shot(heard, task, 3).sample([Query(asked)], 1, Sampling())
    system, *shown, last = heard.prompts[0]
    pairs = {(a["content"], b["content"]) for a, b in zip(shown[::2], shown[1::2], strict=True)}
    assert [system, last] == asked and {label for _, label in pairs} == {*"abc"}
    assert pairs <= {(row["prompt"], row["answer"]) for row in task.splits["train"]}
    with pytest.raises(KitError, match="shots is 500"):
        few_shot(heard, task, 500)


def test_a_prompted_model_is_a_baseline_in_the_table(runs, tiny_model, command):  # noqa: F811
    task = kit.load_task(runs[0].path.with_name("a.csv"), held_out=12)
    rewards = [length, kit.Reward(is_empty, weight=0)]
    result = kit.evaluate(Listener(), task, rewards=rewards, shots=2, like=runs[0])
    assert result.scores == [1 + int(row) / 100 for row in by_row(runs[0])]
    assert "grpo - large" in kit.compare(runs[0], large=result).differences
    compared = kit.compare(*runs, large=result)
    assert [*compared.differences] == ["b - base", "base - large", "b - large"]
    assert "2 worked examples" in repr(compared)


def test_the_command_evaluates_a_baseline(trained_run, tiny_model, command):  # noqa: F811
    options = "--shots", 1, "--backend", "transformers"
    code, said = command("compare", trained_run, "--baseline", tiny_model, *options)
    assert not code and f"grpo - {tiny_model.name}, 1-shot" in said
