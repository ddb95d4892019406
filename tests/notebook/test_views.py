import shutil

import pytest

import kit
from kit.notebook import html


@pytest.fixture
def shown(monkeypatch):
    bundles = []
    monkeypatch.setattr(html, "in_notebook", lambda: True)
    monkeypatch.setattr(html, "publish", bundles.append)
    return bundles


def test_a_preview_shows_pictures_as_images(shown):
    kit.preview(kit.load_task("layout"))
    assert shown[0]["text/html"].count('<img src="data:image/svg+xml') == 3
    assert "<svg" not in shown[0]["text/html"]


def test_a_preview_of_data_shows_markup_as_text(shown):
    kit.preview(kit.load_task([{"prompt": f"<script>{n}", "answer": "<i>"} for n in range(20)]))
    page = shown[0]["text/html"]
    assert page.count("&lt;script&gt;") == 3 and "<script" not in page and "<i>" not in page


def test_a_terminal_gets_the_prompts_as_text(capsys):
    kit.preview(kit.load_task("layout"), problems=2)
    assert capsys.readouterr().out.count("Critic") == 2


def test_a_replay_shows_the_start_and_each_stage(shown, trained_run):
    kit.replay(trained_run, episodes=2)
    page = shown[0]["text/html"]
    assert page.count("<img") == 8
    assert [page.count(f"<b>{name}</b>") for name in ("Base", "SFT", "GRPO")] == [2, 2, 2]


def test_a_replay_leaves_out_weights_that_were_trained_further(
    shown, trained_run, tmp_path, capsys
):
    def length(completion):  # At a high temperature lengths differ, so the weights must move.
        return len(completion)

    folder = shutil.copytree(trained_run, tmp_path / "run")
    run = kit.Run(folder, steps=7, temperature=5.0, on_change="continue")
    policy, task = kit.load_model(run), kit.load_task("layout")
    kit.grpo(policy, task, run, rewards=[length])
    kit.replay(run)
    assert "GRPO is left out" in capsys.readouterr().out
    kit.evaluate(policy, task, run, "grpo")
    kit.replay(run)
    assert "left out" not in capsys.readouterr().out
    assert ["<b>GRPO</b>" in bundle["text/html"] for bundle in shown] == [False, True]


def test_a_replay_before_evaluating_says_what_to_do(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1}')
    with pytest.raises(kit.KitError, match="evaluate first"):
        kit.replay(tmp_path)
