"""Jobs that really train, started from the notebook and followed from a new session."""

import json
import sys

import pytest

import kit
from kit.cli import main
from kit.hub.auth import sign_in
from kit.runs import checkpoints
from kit.types import KitError
from tests.hub.loopback_jobs import wait_until
from tests.hub.test_jobs import cell, unzipped

NOTEBOOK = "05_full_run_on_jobs"


@pytest.fixture
def model(hub, tiny_model):
    api = sign_in("test").api
    api.create_repo("tiny-1M", private=True)
    api.upload_folder(repo_id="tester/tiny-1M", folder_path=tiny_model)
    return "tester/tiny-1M"


def printed(notebook):
    outputs = [output for each in notebook.cells for output in each.get("outputs", [])]
    return "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)


def test_a_cancelled_job_resumes_on_relaunch_and_its_run_comes_back(
    hub, model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.csv").write_text(
        "question,answer\n" + "".join(f"{n}+1?,{n + 1}\n" for n in range(30))
    )
    short = cell("SCALE = 7\ndef short(completion):\n    return -len(completion) / SCALE")["short"]
    task = kit.load_task("sums.csv", max_new_tokens=4)
    options = {"rewards": [*task.rewards, short], "model": model, "backend": "transformers"}
    options |= {"warm_start_steps": 2, "groups": 1, "group_size": 4, "save_every": 1}
    options |= {"eval_episodes": 2, "eval_seeds": 1, "guards": False, "yes": True}
    options |= {"flavor": "cpu-basic", "schedule": "full"}

    kit.launch(task, "sums", steps=10_000, **options)
    first = hub.jobs[0]
    wait_until(
        lambda: any(name.startswith("checkpoints/step") for name in hub.files("tester/sums")),
        unless=lambda: first.ended.is_set() and first.log,
    )
    job = kit.Job("sums")
    assert job.pull().metrics()
    job.cancel()
    step, early = job.status().step, job.pull().metrics()
    assert (first.stage, first.process.returncode) == ("CANCELED", -9)
    with pytest.raises(KitError, match="learning_rate was"):
        kit.launch(task, "sums", learning_rate=0.5, **options)

    for _ in range(2):  # the second finds nothing left to pay for
        run = kit.launch(task, "sums", steps=step + 2, **options).watch(every=0.5)
    assert [job.stage for job in hub.jobs] == ["CANCELED", "COMPLETED"], hub.jobs[-1].log
    rows = run.metrics()
    assert [row["step"] for row in rows if row["stage"] == "grpo"] == [*range(1, step + 3)]
    assert rows[: step + 2] == early[: step + 2]
    assert rows[-1]["rewards/short/mean"] < 0
    assert {"base", "sft", "grpo"} <= set(run.evaluations()["policies"])
    assert checkpoints.damage(run.path / "adapter") is None
    assert run.record.task.source.model_dump() == task.source

    capsys.readouterr()
    for words in (["logs", "sums", "--follow"], ["pull", "sums", "--out", "again"]):
        monkeypatch.setattr(sys, "argv", ["kit", "job", *words])
        with pytest.raises(SystemExit, match="0"):
            main()
    said = capsys.readouterr().out
    assert f"The kit is in {hub.jobs[1].folder}" in said
    assert f"Resuming GRPO after step {step} " in said
    assert json.loads((tmp_path / "again" / "run.json").read_text()) == run.info

    saved = [data for commit in hub.repo("tester/sums").commits for data in commit.files.values()]
    saved += unzipped(hub.files("tester/sums")["job/archive.zip"]).values()
    saved += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(hub.token.encode() in data for data in [*saved, said.encode()])


def test_run_all_is_a_dry_run_that_needs_no_token(hub, run_notebook, tmp_path):
    hub.sign_out()
    said = printed(run_notebook(NOTEBOOK, tmp_path))
    assert "At most:  $" in said
    assert "This was a dry run" in said and "tick SPEND_MONEY" in said
    assert not hub.requests


def test_the_notebook_launches_plots_and_compares_on_a_yes(hub, model, run_notebook, tmp_path):
    settings = {"schedule": "smoke", "steps": 2, "warm_start_steps": 2, "eval_episodes": 2}
    settings |= {"groups": 1, "group_size": 4, "backend": "transformers"}
    notebook = run_notebook(
        NOTEBOOK, tmp_path, MODEL=model, SETTINGS=settings, FLAVOR="cpu-basic", SPEND_MONEY=True
    )
    assert [job.stage for job in hub.jobs] == ["COMPLETED"]
    (watched,) = (each for each in notebook.cells if each.id == "watch")
    assert any("image/png" in output.get("data", {}) for output in watched.outputs)
    (run,) = (tmp_path / "runs").iterdir()
    assert "rewards/concise/mean" in kit.Run(run).metrics()[-1]
    assert hub.token not in json.dumps(notebook)
