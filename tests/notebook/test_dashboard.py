import json

import pytest

import kit
from kit.diagnosis.guards import check
from kit.notebook import dashboard
from tests.diagnosis.simulated import broken, healthy


class Output:
    def __init__(self, bundle):
        self.bundle = bundle

    def update(self, bundle, raw):
        self.bundle = bundle


@pytest.fixture
def outputs(monkeypatch):
    shown = []

    def publish(bundle, display_id):
        shown.append(Output(bundle))
        return shown[-1]

    monkeypatch.setattr(dashboard, "publish", publish)
    return shown


@pytest.mark.parametrize("step_time, drawing_time", [(0.5, 0.4), (4.0, 0.4), (4.0, 3.0)])
def test_drawing_is_spaced_to_stay_under_two_percent(
    outputs, monkeypatch, tmp_path, step_time, drawing_time
):
    now, drawn = [0.0], []

    def slow_html(logs, until):
        now[0] += drawing_time
        drawn.append(len(logs[""]))
        return ""

    monkeypatch.setattr(dashboard.plots, "html", slow_html)
    board = dashboard.Dashboard(kit.Run(tmp_path, steps=300), clock=lambda: now[0])
    for row in healthy(300):
        now[0] += step_time
        board.update(row, [], [])
    board.close()
    assert 0.01 < len(drawn) * drawing_time / (300 * step_time) < 0.02
    assert (drawn[0], drawn[-1], len(outputs)) == (5, 300, 3)


def test_a_resumed_run_shows_its_past_in_plain_outputs(outputs, tmp_path):
    rows = broken(healthy(30), 12, 12, {"reward": "nan"})
    saved = [{"stage": "sft", "step": 99, "loss": 1.0}, *rows[:14]]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in saved))
    board = dashboard.Dashboard(kit.Run(tmp_path, steps=30))
    sample = {"step": 12, "kind": "best", "prompt": "?", "reply": "<i>", "reward": "nan"}
    board.update(rows[10], [], [])
    assert 'alt="Reward"' in outputs[2].bundle["text/html"]
    board.update(rows[11], [sample | {"scores": {"a": None}, "picture": None}], check(rows[:12]))
    board.close()
    head, replies, _ = (output.bundle for output in outputs)
    assert "Step 12 " in head["text/html"]
    assert "non_finite" in head["text/html"] and "&lt;i&gt;" in replies["text/html"]
    assert not any("widget" in kind for output in outputs for kind in output.bundle)
