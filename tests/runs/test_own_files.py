"""The kit replaces only what it wrote, and obeys only what this user has named."""

import shutil
from pathlib import Path

import pytest

import kit
from kit.runs import checkpoints
from kit.tasks.data.replies_file import RepliesFile
from kit.types import KitError
from tests.runs.editing import update

SMALL = {"schedule": "smoke", "warm_start_steps": 0, "steps": 1, "groups": 1, "group_size": 2}
SMALL |= {"max_new_tokens": 2, "eval_episodes": 1, "validate_every": 0}
THEIRS = '''open("ran", "w").close()
import kit

def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

def length(completion):
    return len(completion)

task = kit.load_task("lookup")
'''


@pytest.fixture(scope="module")
def policy(tiny_model):
    return kit.load_model(tiny_model, backend="transformers")


def train(policy, folder, **settings):
    kit.grpo(policy, kit.load_task("lookup"), kit.Run(folder, **SMALL | settings))


@pytest.mark.parametrize("name", ["adapter/NOTES.txt", "metrics.jsonl", "checkpoints/mine"])
def test_a_folder_that_holds_what_a_run_would_write_is_refused(policy, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("Mine.")
    with pytest.raises(KitError, match="which a run would replace"):
        train(policy, tmp_path)
    assert path.read_text() == "Mine." and not (tmp_path / "run.json").exists()


def test_files_that_are_put_in_a_run_later_stay(policy, tmp_path):
    kit.evaluate(policy, kit.load_task("lookup"), kit.Run(tmp_path, **SMALL))
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / checkpoints.WEIGHTS).write_text("Mine.")
    train(policy, tmp_path)
    assert (tmp_path / "adapter-old1" / checkpoints.WEIGHTS).read_text() == "Mine."
    (notes := tmp_path / "adapter" / "NOTES.txt").write_text("Also mine.")
    train(policy, tmp_path, steps=2)
    assert notes.read_text() == "Also mine." and checkpoints.state_of(notes.parent)["step"] == 2


def test_a_file_of_replies_resumes_and_is_replaced_only_as_the_kit_left_it(tmp_path):
    out, rows = tmp_path / "out.csv", [{"n": n} for n in range(3)]

    def write(job, *replies):
        done = (file := RepliesFile(out, [])).begin(rows, job)
        file.add(replies)
        return done, out.read_text().split()

    assert write("one", "a") == (0, ["n,reply", "0,a"])
    assert write("one", "b", "c") == (1, ["n,reply", "0,a", "1,b", "2,c"])
    assert write("one", "d") == (0, ["n,reply", "0,d"])
    assert write("other", "e") == (0, ["n,reply", "0,e"])
    out.write_text("n,reply\n0,A person's correction\n")
    with pytest.raises(KitError, match="as the kit left it"):
        write("other", "f")


@pytest.mark.parametrize(
    ("flags", "stopped"),
    [
        ("--task lookup --tool theirs.py:add", ["ask run Hi --stage base", "eval run"]),
        ("--task theirs.py:task", ["eval run", "train --out run"]),
        ("--task lookup --reward theirs.py:length --steps 1", []),
    ],
)
def test_code_that_a_run_names_runs_only_for_whoever_named_it(
    command, tiny_model, tmp_path, monkeypatch, flags, stopped
):
    Path("theirs.py").write_text(THEIRS)
    settings = [
        f"--{key.replace('_', '-')}={value}" for key, value in (SMALL | {"steps": 0}).items()
    ]
    making = ["train", "--out=run", f"--model={tiny_model}", "--backend=transformers", *settings]
    assert command(*making, *flags.split())[0] == 0
    for is_author in (True, False):
        if not is_author:
            monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "reader"))
        Path("ran").unlink()
        for line in stopped or ["eval run"]:
            output = str(command(*line.split()))
            assert ("haven't named" in output) == (bool(stopped) and not is_author)
        assert Path("ran").exists() == is_author
    assert command(*making, *flags.split())[0] == 0 and Path("ran").exists()


def test_another_persons_mirror_and_logger_are_not_used(policy, tmp_path, capsys):
    train(policy, tmp_path / "theirs")
    run = kit.Run(shutil.copytree(tmp_path / "theirs", tmp_path / "run"))
    uploads = {"mirror": "copy", "mirror_private": False, "report_to": "wandb"}
    update(run, config=run.info["config"] | uploads)
    kit.evaluate(policy, kit.load_task("lookup"), run := kit.Run(run.path))
    assert (run.config.mirror, run.config.mirror_private, run.config.report_to) == (
        "",
        True,
        "none",
    )
    assert "mirror='copy'" in capsys.readouterr().out
