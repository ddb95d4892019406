"""Exports are checked before they are uploaded, and their cards' examples run."""

import json
import re
import shutil
import subprocess

import pytest
import safetensors.torch
from huggingface_hub import HfApi, ModelCard

import kit
from kit.publishing.export import reload
from kit.publishing.export.weights import verify
from kit.runs import checkpoints
from kit.runs.files import read_json, write_json
from kit.types import KitError
from tests.hub.scripted_run import add_steps, text_run
from tests.runs.editing import update


@pytest.fixture
def run(trained_run, tmp_path):
    return kit.Run(shutil.copytree(trained_run, tmp_path / "run"))


@pytest.fixture
def reload_here(monkeypatch, capsys):
    """Run the real check in this process, which saves importing torch again."""

    def here(*arguments):
        reload.main(*arguments)
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    monkeypatch.setattr("kit.publishing.export.weights._reload", here)


def example_prints(card, capsys):
    capsys.readouterr()
    exec(re.search(r"(?s)```python\n(.*?)```", card)[1], {})
    return capsys.readouterr().out.strip()


def first_reply(run, stage):
    return run.episodes(stage)[0]["turns"][0]["reply"].strip()


def test_the_uploaded_adapter_has_a_valid_card_whose_example_answers_as_the_policy(
    hub, run, tiny_model, reload_here, capsys
):
    HfApi().create_repo("tester/tiny")
    HfApi().upload_folder(repo_id="tester/tiny", folder_path=tiny_model)
    update(run, model={**run.info["model"], "name": "tester/tiny"})
    assert kit.publish_model(run, "adapter", private=False).url == f"{hub.url}/tester/adapter"
    files = hub.files("tester/adapter")
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == ("tester/tiny", "peft")
    assert "| After GRPO |" in card.text and "| group_size | 8 |" in card.text
    assert example_prints(card.text, capsys) == first_reply(run, "grpo") != first_reply(run, "base")
    # The probe holds a training prompt.
    assert "probe.json" not in files and not hub.repo("tester/adapter").private
    for secret in (hub.token, str(tiny_model)):
        assert secret.encode() not in b"".join(files.values())


def test_the_merged_model_is_checked_in_its_own_process_and_needs_no_peft(run, tiny_model, capsys):
    folder = kit.publish_model(run, merged=True).folder
    card = (folder / "README.md").read_text()
    assert "peft import" not in card and not (folder / "adapter_config.json").exists()
    assert ModelCard(card).data.base_model is None
    assert example_prints(card, capsys) == first_reply(run, "grpo")
    assert not any(str(tiny_model).encode() in path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize(("merged", "scale"), [(False, 0.0), (True, 0.5)])
def test_an_export_that_is_not_the_policy_is_never_uploaded(hub, run, reload_here, merged, scale):
    path = run.path / "adapter/adapter_model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    changed = {name: w * scale if "lora_B" in name else w for name, w in weights.items()}
    path.write_bytes(safetensors.torch.save(changed))
    with pytest.raises(KitError, match="doesn't answer as the trained policy"):
        kit.publish_model(run, "broken", merged=merged)
    assert not hub.repos and not list(run.path.glob("m*/README.md"))


def test_the_adapter_that_a_guard_kept_is_exported_and_its_card_names_the_step(
    tmp_path, monkeypatch
):
    path = text_run(tmp_path / "run")
    added = {
        "probe.json": json.dumps(PROBE).encode(),
        "state.json": b'{"step": 20, "last_step": 30}',
    }
    checkpoints.write(path / "adapter", checkpoints.read(path / "adapter") | added)
    reloaded = {"export": PROBE["policy"], "base": PROBE["base"]}
    monkeypatch.setattr("kit.publishing.export.weights._reload", lambda *_: reloaded)
    card = (kit.publish_model(path).folder / "README.md").read_text()
    assert "for 30 steps" in card and "the model from step 20" in card
    (path / "model/README.md").write_text(card + "My notes.")
    add_steps(path, [31])
    card = (kit.publish_model(path).folder / "README.md").read_text()
    assert "for 31 steps" in card and card.endswith("My notes.")


def test_an_adapter_that_training_has_left_behind_is_refused(run):
    files = checkpoints.read(run.path / "adapter")
    checkpoints.write(run.path / "adapter", files | {"state.json": b'{"step": 2, "last_step": 2}'})
    with pytest.raises(KitError, match="has trained on"):
        kit.publish_model(run)


def test_a_check_that_the_system_kills_is_explained(run, monkeypatch):
    killed = subprocess.CompletedProcess([], -9, "", "")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: killed)
    with pytest.raises(KitError, match="lack of memory"):
        kit.publish_model(run)


PROBE = {"policy": [-0.1, -0.5], "base": [-6.0, -4.0]}


def test_the_check_allows_for_the_shift_that_quantisation_gives_the_base_too():
    export = [-0.5, -1.4]
    assert verify(PROBE, {"export": export, "base": [-6.5, -3.6]}).from_policy == pytest.approx(
        0.65
    )
    with pytest.raises(KitError):
        verify(PROBE, {"export": export, "base": PROBE["base"]})


@pytest.mark.parametrize(
    ("probe", "export", "base", "cause"),
    [
        (PROBE, [-9.0, -8.0], [-12.0, -11.0], "doesn't answer"),
        (PROBE, [float("nan")] * 2, PROBE["base"], "doesn't answer"),
        ({**PROBE, "policy": PROBE["base"]}, PROBE["base"], PROBE["base"], "nothing to export"),
    ],
    ids=["another base", "not finite", "learned nothing"],
)
def test_the_check_refuses(probe, export, base, cause):
    with pytest.raises(KitError, match=cause):
        verify(probe, {"export": export, "base": base})


def test_a_merged_model_stops_where_the_kit_does_and_no_note_of_the_users_goes_with_it(
    run, reload_here
):
    probe = read_json(path := run.path / "adapter" / "probe.json")
    write_json(path, probe | {"stop": [*probe["stop"], 7]})
    (run.path / "adapter" / "NOTES.txt").write_text("Mine.")
    merged = kit.publish_model(run, merged=True).folder
    assert read_json(merged / "generation_config.json")["eos_token_id"] == [2, 7]
    assert not (kit.publish_model(run).folder / "NOTES.txt").exists()
