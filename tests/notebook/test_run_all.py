"""Run all in every notebook, with its form fields as they are, in a real kernel.

Only the amount of work shrinks, from outside: shrink.py caps steps and episodes, and a private Hub
cache holds tiny bf16 models under the real names.
"""

import json
import shutil
from collections import Counter

import pytest

import kit
from kit.model import adapter
from tests import families, tiny
from tests.conftest import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def hub_cache(tiny_model, tmp_path_factory):
    import torch
    from transformers import AutoModelForCausalLM

    cache, commit = tmp_path_factory.mktemp("hub-cache"), "0" * 40
    for name, width in ((SMALL, 32), (LARGE, 48)):
        repo = cache / f"models--{name.replace('/', '--')}"
        folder = tiny.build(repo / "snapshots" / commit, like=tiny_model, hidden_size=width)
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
        (repo / "refs").mkdir()
        (repo / "refs/main").write_text(commit)
    repo = cache / f"models--{SEEING.replace('/', '--')}"
    families.build(repo / "snapshots" / commit, "SmolVLM", tiny_model)
    shutil.copytree(cache / f"models--{SMALL.replace('/', '--')}/refs", repo / "refs")
    return cache


@pytest.fixture
def run_all(run_notebook, hub_cache, tmp_path, monkeypatch):
    """Run a notebook, check what holds for all of them, and return what each cell showed."""
    startup = tmp_path / ".ipython/profile_default/startup"
    startup.mkdir(parents=True)
    shutil.copy(ROOT / "tests/notebook/shrink.py", startup)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / ".huggingface"))
    monkeypatch.setenv("HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("UNSLOTH_CPU_FROZEN_BF16", "training")  # as on a CPU without AVX-512
    monkeypatch.delenv("HF_TOKEN", raising=False)
    loaded = tmp_path / "policies.txt"
    loaded.touch()

    def run(name, models, **fields):
        notebook = run_notebook(name, tmp_path, **fields)
        cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        assert ("widgets" in notebook.metadata) == (name == "04_diagnose")  # the playground's
        policies = loaded.read_text().splitlines()
        assert [policy.split()[0] for policy in policies] == models
        loader = "transformers" if SEEING in models else "unsloth"
        assert all(loader in policy and "fast engine" in policy for policy in policies), policies
        assert not [line for line, times in warnings_in(cells).items() if times > 1]
        return {cell.id: shown_by(cell) for cell in cells}

    return run


def warnings_in(cells):
    """Count the lines that went to standard error, or that call themselves warnings."""
    return Counter(
        line.strip()
        for cell in cells
        for output in cell.outputs
        if output.output_type == "stream"
        for line in output.text.split("\n")
        if line.strip() and (output.name == "stderr" or "warning" in line.lower())
    )


def shown_by(cell):
    """Join a cell's outputs by MIME type. What it printed counts as plain text."""
    shown = {}
    for output in cell.outputs:
        for kind, data in output.get("data", {"text/plain": output.get("text")}).items():
            shown[kind] = shown.get(kind, "") + str(data)
    return shown


def grpo_moved_the_weights(folder):
    warm, trained = adapter.read(folder / "checkpoints/sft"), adapter.read(folder / "adapter")
    return all(not warm[name].equal(trained[name]) for name in warm)


def test_the_quickstart_trains_and_shows_its_figures(run_all, tmp_path):
    shown = run_all("01_quickstart", [SMALL])
    folder = tmp_path / "runs/layout"
    assert grpo_moved_the_weights(folder)
    assert "rewards/concise/mean" in kit.Run(folder).metrics()[-1]
    assert "concise" in shown["rewards"]["text/html"]
    assert len(shown["curves"]["image/png"]) > 10_000
    assert "grpo - sft" in shown["compare"]["text/html"]
    assert shown["task"]["text/html"].count("image/svg+xml") == 3
    assert shown["pages"]["text/html"].count("image/svg+xml") >= 16
    assert "never trained on, the model's quality gain" in shown["compare"]["text/plain"]
    assert shown["try"]["text/html"].count("image/svg+xml") == 4
    assert all(f"{stage}: " in shown["try"]["text/plain"] for stage in ("Base", "SFT", "GRPO"))
    assert (folder / "space/index.html").exists()
    assert "def concise(" in (folder / "space/notebooks/reproduce.ipynb").read_text()


def test_a_table_is_planned_trained_asked_and_published(run_all, tmp_path):
    shown = run_all("02_custom_rewards", [SMALL])
    folder = tmp_path / "runs/my-table"
    assert "bike_shop.csv" in shown["table"]["text/html"]
    assert "the rows hold labels" in shown["plan"]["text/plain"]
    assert "never trained on, the model's accuracy" in shown["compare"]["text/plain"]
    assert "fixed" in shown["changes"]["text/plain"]
    assert "Problem: gameable" in shown["mistake"]["text/html"]
    assert "No problems found" in shown["rewards"]["text/html"]
    assert {"base", "sft", "grpo", "commonest"} == set(kit.Run(folder).evaluations()["policies"])
    assert (folder / "space/model.gguf").exists()


def test_an_uploaded_table_is_trained_on_again_with_the_users_rewards(run_all, tmp_path):
    rows = [f"Is {n} odd or even?;{'odd' if n % 2 else 'even'}" for n in range(40)]
    (tmp_path / "my file.csv").write_text("\n".join(["Asked;Said", *rows]))
    table = {"TABLE": "my file.csv", "PROMPT": "Asked", "ANSWER": "Said"}
    run_all("02_custom_rewards", [SMALL], TRAIN_AGAIN=True, IN_BROWSER=False, **table)
    run = kit.Run(tmp_path / "runs/my-table-my-rewards")
    logged = {f"rewards/{name}/mean" for name in ("correct", "finished", "length")}
    assert logged <= set(run.metrics()[-1])
    assert (run.path / "space/index.html").exists()


def test_environments_train_in_the_users_game_and_against_a_server(run_all, tmp_path):
    pytest.importorskip("openenv")
    shown = run_all("03_environments", [SMALL])
    assert "`my-guess` passed" in shown["check"]["text/plain"]
    assert "`layout` passed" in shown["openenv"]["text/plain"]
    game, served = kit.Run(tmp_path / "runs/my-guess"), kit.Run(tmp_path / "runs/openenv")
    assert "grpo - sft" in game.evaluations()["differences"]
    tools = kit.Run(tmp_path / "runs/tools")
    assert (
        tools.record.task.tools == ["multiply"]
        and "sft - base" in tools.evaluations()["differences"]
    )
    assert [row["stage"] for row in served.metrics()] == ["sft"] * 2 + ["grpo"] * 3
    assert served.record.task.source.source.startswith("openenv:http://127.0.0.1:")


def test_the_doctor_needs_no_model_and_no_log(run_all):
    shown = run_all("04_diagnose", [])
    for code in ("one_component_gain", "truncated", "length_growth"):
        assert code in shown["doctor"]["text/html"] and code in shown["doctor"]["text/plain"]
    assert "image/png" in shown["plot"]
    assert "application/vnd.jupyter.widget-view+json" in shown["playground"]
    assert "<b>greedy</b>" in shown["playground"]["text/html"]


def test_the_doctor_reads_a_kit_run(run_notebook, trained_run, tmp_path):
    notebook = run_notebook("04_diagnose", tmp_path, LOG=trained_run, SAVE_AS="run.svg")
    doctor = next(cell for cell in notebook.cells if cell.id == "doctor")
    assert "6 rows, steps 1 to 6" in shown_by(doctor)["text/plain"]
    assert "<svg" in (tmp_path / "run.svg").read_text()


def test_jobs_are_a_dry_run(run_all):
    assert "This was a dry run" in run_all("05_full_run_on_jobs", [])["launch"]["text/plain"]


def test_a_small_model_teaches_a_larger_one(run_all, tmp_path):
    shown = run_all("06_weak_to_strong", [SMALL, LARGE])["compare"]
    assert len(shown["image/png"]) > 10_000 and "taught - alone" in shown["text/html"]
    alone, taught = (kit.Run(tmp_path / "runs" / f"student-{name}") for name in ("alone", "taught"))
    assert not any("teacher/term" in row for row in alone.metrics())
    assert [row["teacher/term"] > 0 for row in taught.metrics()[2:]] == [True] * 3
    assert grpo_moved_the_weights(taught.path)


def test_a_folder_of_pictures_is_trained_on_shown_and_published(run_all, tmp_path):
    shown = run_all("07_pictures", [SEEING])
    assert shown["pictures"]["text/html"].count("<img") == 5 and "image/png" in shown["ask"]
    assert "the rows hold labels" in shown["plan"]["text/plain"]
    assert "never trained on, the model's accuracy" in shown["compare"]["text/plain"]
    assert "No problems found" in shown["rewards"]["text/html"]
    assert "Your rows are left out" in shown["publish"]["text/plain"]
    assert (tmp_path / "runs/my-pictures/space/index.html").exists()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_clean_source_for_a_t4(path):
    notebook = json.loads(path.read_text())
    assert notebook["metadata"]["colab"]["gpuType"] == "T4"
    assert "widgets" not in notebook["metadata"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook["cells"])
