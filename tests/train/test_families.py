"""Each current family trains, resumes, answers and exports, on every back end."""

import json
import os
import re
import subprocess
import sys

import pytest

import kit
from kit.publishing.export import reload, weights
from kit.publishing.facts import facts_of
from tests import families
from tests.conftest import ROOT

NAMES = [name for name in families.FAMILIES if "-VL" not in name]


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return {
        name: families.build(folder / f"m{n}", name, tiny_model) for n, name in enumerate(NAMES)
    }


@pytest.fixture(scope="module", params=["transformers", "unsloth", "gpu"])
def runs(request, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    command = [sys.executable, "-m", "tests.train.whole_runs", request.param, folder]
    environment = os.environ | {"UNSLOTH_COMPILE_LOCATION": str(folder / "cache")}
    done = subprocess.run(
        [*command, *models.values()], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return {name: folder / model.name for name, model in models.items()}


@pytest.mark.parametrize("name", NAMES)
def test_a_family_goes_from_loading_to_a_merged_export(runs, name, tmp_path, monkeypatch, capsys):
    def in_this_process(*arguments):  # which has no Unsloth, and saves starting another
        reload.main(*arguments)
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    seen = json.loads((runs[name] / "seen.json").read_text())
    assert "error" not in seen, seen["error"][-3000:]
    assert seen["engine"] == f"{families.FAMILIES[name][2]} engine", seen
    assert not seen["bare"] and isinstance(seen["reply"], str)
    assert "again for each" not in str(seen["fallbacks"])
    run = kit.Run(runs[name])
    steps = [(row["stage"], row["step"]) for row in run.metrics() if row["grad_norm"] > 0]
    assert steps == [("sft", 1), ("sft", 2), ("grpo", 1), ("grpo", 2)]
    monkeypatch.setattr(weights, "_reload", in_this_process)
    files, check = weights.export(run, facts_of(run), tmp_path, merged=True)
    assert "model.safetensors" in files and check.from_policy < check.from_base / 2


def test_the_manuals_table_says_what_is_tested():
    rows = re.findall(r"(?m)^\| (.+?) \| (fast|general) \|", (ROOT / "docs/models.md").read_text())
    assert {*rows} >= {(name, families.FAMILIES[name][2]) for name in NAMES}
