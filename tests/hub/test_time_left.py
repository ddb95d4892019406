import kit
from kit.hub.jobs.handle import _minutes_left
from kit.runs.files import append_rows


def test_a_jobs_time_left_follows_its_latest_steps(tmp_path):
    run = kit.Run(tmp_path, steps=50)
    assert _minutes_left(run) == 0
    rows = [{"stage": "grpo", "step": n, "step_time": 6 if n > 10 else 60} for n in range(1, 21)]
    append_rows(tmp_path / "metrics.jsonl", rows)
    assert _minutes_left(run) == 3
