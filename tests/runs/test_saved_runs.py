"""Runs that earlier releases saved open whole and train on.

Release 0.1.0 wrote saved/format-1. Each run was made from inside saved/, with

    python -m kit train --model /tmp/tiny-model --backend transformers --lora-rank 1 --steps 2
        --groups 2 --group-size 2 --warmup-steps 0 --warm-start-steps 1 --warm-start-batch 1
        --max-new-tokens 2 --eval-episodes 2 --validate-every 2 --validation-episodes 1

and the arguments in RUNS. Commit 7bc1047 wrote format-3/notes in the same way, with
`--task notes.csv --schedule smoke`.
"""

import shutil
from pathlib import Path

import pytest

import kit
from kit import api
from kit.publishing.export.quantized import Conversion
from kit.publishing.facts import facts_of
from kit.runs import checkpoints, stages
from kit.runs.files import read_json, write_json
from kit.runs.register import register
from kit.tasks.data.dataset import DataWarning
from tests.runs.editing import update

SAVED = Path(__file__).with_name("saved")
RUNS = {"data": "--task sums.csv --reward mine.py:varied", "game": "--task mine.py:Game"}


@pytest.mark.parametrize("folder", [f"format-{n}/data" for n in (1, 2, 3, 4)])
def test_a_saved_run_opens_whole(folder):
    run = kit.Run(SAVED / folder)
    assert (run.config.steps, run.config.group_size, run.record.model.lora_rank) == (2, 2, 1)
    assert [reward.name for reward in run.record.rewards] == ["varied"]
    steps = [(row["stage"], row["step"]) for row in run.metrics()]
    assert steps == [("sft", 1), ("grpo", 1), ("grpo", 2)]
    assert len(run.samples()) == 4 and run.episodes("grpo")[0]["turns"]
    assert list(kit.compare(run).policies) == ["base", "sft", "grpo", "commonest"]
    assert stages.reached(run.path, "sft") and checkpoints.damage(run.path / "adapter") is None


@pytest.mark.parametrize("folder", ["format-1/game", *(f"format-{n}/data" for n in (1, 2, 3, 4))])
def test_a_saved_run_trains_on_with_no_change_reported(folder, command, tmp_path, tiny_model):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    run = kit.Run(folder)
    # The model isn't among the fixtures, and one built here needn't match it to the byte.
    update(run, model=run.info["model"] | {"name": str(tmp_path / "gone"), "fingerprint": ""})
    before, evaluated, name = run.metrics(), run.evaluations()["policies"], run.path.name
    arguments = f"{RUNS[name]} --out {run.path}".split()
    assert "Give its new place with --model" in command("train", *arguments)[0]
    code, output = command("train", *arguments, "--steps", 3, "--model", tiny_model)
    assert code == 0 and "after step 2 of 3" in output
    assert run.metrics()[:-1] == before and run.record.changes == []
    if folder in ("format-1/data", "format-2/data"):  # scored by accuracy, whatever it trained on
        assert "The score was accuracy and is now reward (varied)" in output
    else:
        assert run.evaluations()["policies"]["base"]["scores"] == evaluated["base"]["scores"]
    assert "optimism" in run.metrics()[-1]
    assert ("older exploration rule" in output) == (folder == "format-3/data")
    assert checkpoints.state_of(stages.weights_of(run.path, "grpo"))["step"] == 3


@pytest.fixture
def notes(tmp_path, tiny_model, monkeypatch):
    """A run on free text, from when that was marked word for word."""
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True))
    run = kit.Run("format-3/notes")
    update(run, model=run.info["model"] | {"name": str(tiny_model), "fingerprint": ""})
    with pytest.warns(DataWarning, match="A run in a new folder gives part marks"):
        yield kit.Run(run.path, steps=3)


@pytest.mark.parametrize("how", ["command", "python", "python, with the task's rewards"])
def test_a_saved_run_on_free_text_keeps_its_marking(notes, command, how):
    task = kit.load_task("notes.csv")
    if how == "command":
        assert command("train", "--out", notes.path, "--steps", 3)[0] == 0
    else:
        api.train(task, notes, rewards=[*task.rewards] if "rewards" in how else None)
    assert task.score_name == "similarity" and notes.evaluations()["score"] == "accuracy"
    assert notes.metrics()[-1]["step"] == 3 and notes.record.changes == []
    assert [reward.name for reward in notes.record.rewards] == ["accuracy"]


def test_a_saved_runs_gguf_file_is_scored_on_that_runs_split_and_marking(notes):
    task = Conversion(notes, facts_of(notes), kit.load_task("notes.csv"), "f16").task
    assert (task.fingerprint, task.score_name) == (notes.record.task.fingerprint, "accuracy")


def test_a_run_saved_under_the_older_exploration_rule_says_so(tmp_path):
    for folder in ("format-1/data", "format-2/data", "format-4/data"):
        assert "older exploration rule" not in repr(kit.compare(SAVED / folder))
    saved = kit.Run(SAVED / "format-3/data")
    assert "older exploration rule, which forgave" in repr(kit.compare(saved))
    for unaffected in ({"rewards": []}, {"config": {"exploration": "off"}}):
        write_json(tmp_path / "run.json", read_json(saved.path / "run.json") | unaffected)
        assert kit.Run(tmp_path).record.aids == []


def test_a_saved_mixture_keeps_the_levels_of_a_part_that_has_more_than_layout(tmp_path):
    saved = kit.Run(SAVED / "format-1/data").info
    saved["task"]["name"], saved["config"]["levels"] = "layout+maze", 0
    write_json(tmp_path / "run.json", saved)
    write_json(tmp_path / "eval.json", {"levels": list(range(7))})
    assert kit.Run(tmp_path).config.levels == kit.Run(tmp_path, levels=0).config.levels == 7


@pytest.mark.parametrize("settings", [{}, {"levels": 0}])
def test_a_saved_layout_run_on_all_levels_keeps_to_its_four(settings, tmp_path):
    saved = kit.Run(SAVED / "format-1/data").info
    saved["task"]["name"], saved["config"]["levels"] = "layout", 0
    write_json(tmp_path / "run.json", saved)
    task = kit.load_task("layout")
    for _ in range(2):  # before and after it is saved in the newest format
        run = kit.Run(tmp_path, **settings)
        assert run.config.levels_of(task) == 4 and run.config == run.record.config
        register(run)
    assert kit.Run(tmp_path, levels=5).config.levels_of(task) == 5
    assert kit.Run(tmp_path / "new", levels=0).config.levels_of(task) == 5
