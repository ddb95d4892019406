import json

import pytest

import kit
from kit.lifecycle.reload import task_for
from kit.runs import files
from kit.runs.folder import existing
from kit.types import KitError


def test_a_newer_format_and_a_folder_without_a_run_are_explained(tmp_path):
    with pytest.raises(KitError, match="holds no run"):
        existing(tmp_path)
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(KitError, match="newer grpo-kit"):
        kit.Run(tmp_path)


@pytest.mark.parametrize("write", [0, 1])
@pytest.mark.parametrize("share", [0, 0.5])
def test_json_is_whole_wherever_its_writing_is_cut(tmp_path, monkeypatch, write, share):
    path, real, writes = tmp_path / "run.json", files.write_bytes, []
    files.write_json(path, {"step": 1})

    def cut(target, data):
        writes.append(target)
        real(target, data[: int(len(data) * share)] if len(writes) > write else data)
        if len(writes) > write:
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(files, "write_bytes", cut)
        files.write_json(path, {"step": 2})
    assert files.read_json(path) == {"step": 1 + write}


def test_a_row_cut_short_is_dropped_and_non_finite_numbers_stay_json(tmp_path):
    path = tmp_path / "metrics.jsonl"
    files.append_rows(path, [{"stage": "grpo", "step": 1, "loss": float("nan")}])
    files.write_bytes(path, b'{"stage": "grpo", "st', mode="ab")
    files.rewind_rows(path, "grpo", 5)
    files.append_rows(path, [{"stage": "grpo", "step": 2}])
    assert [(row["step"], row.get("loss")) for row in files.read_rows(path)] == [
        (1, "nan"),
        (2, None),
    ]


def test_an_older_run_without_answers_doesnt_gain_a_label_column(tmp_path):
    rows = "".join(f"Write about thing {n},{'ab'[n % 2]}\n" for n in range(12))
    (file := tmp_path / "prompts.csv").write_text(f"prompt,category\n{rows}")
    before = kit.load_task(file, answer="").split_by_wording().fingerprint
    task = {"name": file.name, "source": {"source": str(file)}, "fingerprint": before}
    (tmp_path / "run.json").write_text(json.dumps({"format": 2, "task": task}))
    run = kit.Run(tmp_path)
    assert task_for(run).fingerprint == before != kit.load_task(file).fingerprint
    assert (run.config.schedule, run.config.patience, run.config.keep_best) == ("smoke", 0, False)
