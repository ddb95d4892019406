import errno
import os
import random
import signal
import time

import pytest

import kit
from kit.bench.workload import noise
from kit.model import adapter
from kit.runs import checkpoints, files
from kit.types import KitError
from tests.policies import load
from tests.train import forks

SMALL = forks.SETTINGS | {"steps": 6, "save_every": 2, "warm_start_steps": 2, "validate_every": 0}


@pytest.fixture(scope="module")
def uninterrupted(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    (process := forks.start(tiny_model, folder)).join()
    assert process.exitcode == 0
    return forks.outcome(folder)


def half_written(folder):
    return [f for f in folder.glob("checkpoints/*") if checkpoints.listing(f) is None]


def test_a_run_killed_at_20_random_moments_ends_as_one_never_interrupted(
    tiny_model, tmp_path, uninterrupted
):
    rng, during_a_save = random.Random(0), 0
    for number, row in enumerate(sorted(rng.choices(range(28), k=20))):
        process, left_over = forks.start(tiny_model, tmp_path, True), half_written(tmp_path)
        began = time.time()
        log = tmp_path / "metrics.jsonl"
        forks.wait_for(
            process,
            lambda: log.exists() and log.stat().st_mtime > began and forks.rows_in(tmp_path) > row,  # noqa: B023
        )
        if number % 3 == 0:
            forks.wait_for(process, lambda: set(half_written(tmp_path)) - set(left_over))  # noqa: B023
        else:
            time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL or number > 15
        during_a_save += bool(half_written(tmp_path))
    (process := forks.start(tiny_model, tmp_path)).join()
    assert process.exitcode == 0 and during_a_save >= 2
    assert forks.outcome(tmp_path) == uninterrupted


def test_a_second_process_is_refused_and_the_stop_button_saves(tiny_model, tmp_path, uninterrupted):
    process = forks.start(tiny_model, tmp_path, save_every=0, validate_every=10)
    forks.wait_for(process, lambda: forks.rows_in(tmp_path) >= 11)
    os.kill(process.pid, signal.SIGSTOP)
    with pytest.raises(KitError, match="Another process is writing"):
        forks.train(tiny_model, tmp_path)
    os.kill(process.pid, signal.SIGINT)
    os.kill(process.pid, signal.SIGCONT)
    process.join()
    saved = checkpoints.step_of(checkpoints.completed(tmp_path)[-1])
    assert saved == kit.Run(tmp_path).metrics()[-1]["step"] < 24
    forks.train(tiny_model, tmp_path)
    assert forks.outcome(tmp_path) == uninterrupted


@pytest.fixture
def task():
    return kit.load_task("layout")


def grpo(policy, task, folder, rewards=(noise,), **settings):
    run = kit.Run(folder, **SMALL | settings)
    kit.warm_start(policy, task, run)
    kit.grpo(policy, task, run, rewards=rewards)
    return run


def steps_of(run):
    return [row["step"] for row in run.metrics() if row["stage"] == "grpo"]


def same(first, second):
    return all(first[name].equal(second[name]) for name in first)


def test_raising_steps_extends_a_textbook_run_as_if_it_had_been_longer(policy, task, tmp_path):
    for folder, steps in (("a", 3), ("a", 6), ("b", 6)):
        grpo(
            policy, task, tmp_path / folder, steps=steps, lr_schedule="constant", exploration="off"
        )
    assert forks.outcome(tmp_path / "a") == forks.outcome(tmp_path / "b")


def test_running_every_cell_again_redoes_and_overwrites_nothing(policy, task, tmp_path, tiny_model):
    run = grpo(policy, task, tmp_path)
    results = {stage: kit.evaluate(policy, task, run, stage) for stage in ("base", "sft", "grpo")}
    trained = adapter.snapshot(policy.model)
    stamps = {
        path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*") if path.name[0] != "."
    }
    again = load(tiny_model)
    kit.warm_start(again, task, run)
    assert same(adapter.snapshot(again.model), trained)
    kit.grpo(again, task, run, rewards=[noise])
    assert {stage: kit.evaluate(again, task, run, stage) for stage in results} == results
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    assert same(adapter.snapshot(again.model), trained)


def played(run, *stages):
    """Return the turns, less each reward's score, which depends on the rewards at hand."""
    episodes = [episode for stage in stages for episode in run.episodes(stage)]
    return [[turn | {"rewards": None} for turn in episode["turns"]] for episode in episodes]


def test_stages_evaluated_after_training_use_their_own_weights(policy, task, tmp_path):
    run = kit.Run(tmp_path / "late", **SMALL)
    early = kit.Run(tmp_path / "early", **SMALL)
    kit.evaluate(policy, task, early, "base")
    kit.warm_start(policy, task, early)
    kit.evaluate(policy, task, early, "sft")
    grpo(policy, task, run.path)
    for stage in ("base", "sft", "grpo"):
        kit.evaluate(policy, task, run, stage)
    assert played(run, "base", "sft") == played(early, "base", "sft")
    assert played(run, "base") != played(run, "sft") != played(run, "grpo")


def test_changes_are_named_and_the_user_chooses(policy, task, tmp_path):
    def length(completion):
        return len(completion)

    folder = tmp_path / "run"
    before = grpo(policy, task, folder, [length], steps=2).metrics()

    def length(completion):
        return -len(completion)

    with pytest.raises(
        KitError, match=r"(?s)learning_rate was 0.003.*`length` was edited.*restart"
    ):
        run = kit.Run(folder, **SMALL | {"learning_rate": 0.5})
        kit.grpo(policy, task, run, rewards=[length])
    assert kit.Run(folder).metrics() == before
    finished = kit.Run(folder).info
    assert grpo(policy, task, folder, [length], steps=2, on_change="continue").info == finished
    run = grpo(policy, task, folder, [length], steps=3, on_change="continue")
    assert steps_of(run) == [1, 2, 3]
    assert run.info["changes"] == [{"step": 2, "changes": ["reward `length` was edited"]}]
    for stage in ("base", "sft"):
        kit.evaluate(policy, task, run, stage)
    earlier = played(run, "base", "sft")
    run = grpo(policy, task, folder, steps=1, on_change="restart")
    assert played(run, "base", "sft") == earlier and run.evaluations()["score"] == "reward (noise)"
    assert [row["stage"] for row in run.metrics()] == ["sft", "sft", "grpo"]
    assert steps_of(kit.Run(tmp_path / "run-old1")) == [1, 2, 3]


def test_a_damaged_checkpoint_falls_back_to_the_one_before(policy, task, tmp_path, capsys):
    grpo(policy, task, tmp_path)
    weights = checkpoints.folder_of(tmp_path, 6) / checkpoints.WEIGHTS
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    run = grpo(policy, task, tmp_path, steps=7)
    assert "is damaged). Falling back to step-000004" in capsys.readouterr().out
    assert steps_of(run) == list(range(1, 8))


def test_the_best_and_the_last_few_are_kept_and_only_the_newest_optimizer(policy, task, tmp_path):
    task.score = lambda episode: -len(kit.Run(tmp_path).metrics())  # ever worse
    grpo(policy, task, tmp_path, [*task.rewards, noise], steps=8, validate_every=1)
    folders = checkpoints.completed(tmp_path)
    assert [checkpoints.step_of(folder) for folder in folders] == [1, 6, 8]
    assert [(f / checkpoints.OPTIMIZER).exists() for f in folders] == [False, False, True]
    saved = {path.suffix for path in tmp_path.glob("checkpoints/*/*")}
    assert saved == {".json", ".safetensors"}  # nothing pickled


def test_the_clock_saves_too(policy, task, tmp_path):
    grpo(policy, task, tmp_path, steps=3, save_every=0, save_minutes=1e-9)
    assert [checkpoints.step_of(folder) for folder in checkpoints.completed(tmp_path)] == [2, 3]


def test_a_full_disk_is_explained_and_harms_nothing(policy, task, tmp_path, monkeypatch):
    grpo(policy, task, tmp_path / "whole")
    real = files.os.fsync

    def fsync(descriptor):
        if (tmp_path / "run/checkpoints/step-000004" / checkpoints.OPTIMIZER).exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patch, pytest.raises(KitError, match="The disk is full"):
        patch.setattr(files.os, "fsync", fsync)
        grpo(policy, task, tmp_path / "run")
    assert not half_written(tmp_path / "run")
    grpo(policy, task, tmp_path / "run")
    assert forks.outcome(tmp_path / "run") == forks.outcome(tmp_path / "whole")


def test_training_needs_no_rename_as_drive_has_no_atomic_one(policy, task, tmp_path, monkeypatch):
    from kit.runs import drive

    (tmp_path / "MyDrive").mkdir()
    monkeypatch.setattr(drive, "MOUNT", tmp_path)
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, lambda *paths: pytest.fail(f"renamed {paths}"))
    run = grpo(policy, task, "runs/a", steps=2, drive=True)
    assert run.path == tmp_path / "MyDrive/grpo-kit/runs/a" and steps_of(run) == [1, 2]


@pytest.mark.parametrize("failure", [ValueError("oops"), KeyboardInterrupt()])
def test_a_failure_or_the_stop_button_saves_finished_steps(policy, task, tmp_path, failure):
    def fragile(completions, trainer_state, **_):
        if trainer_state.global_step == 3:
            raise failure
        return noise(completions)

    expected = KitError if isinstance(failure, Exception) else KeyboardInterrupt
    with pytest.raises(expected):
        grpo(policy, task, tmp_path, [fragile])
    assert same(adapter.read(checkpoints.folder_of(tmp_path, 3)), adapter.snapshot(policy.model))
    assert isinstance(policy("Hello"), str)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, None], ids=str)
def test_a_signal_or_a_failure_ends_validation_at_once_and_saves_its_step(
    policy, task, tmp_path, stop
):
    scored, real = [], task.score

    def score(episode):
        if episode.problem.split != "validation":
            return real(episode)
        scored.append(episode)
        return signal.raise_signal(stop) if stop else 1 / 0

    task.score, before = score, signal.getsignal(signal.SIGTERM)
    raised = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit}
    with pytest.raises(raised.get(stop, ZeroDivisionError)):
        grpo(policy, task, tmp_path, None, validate_every=3, validation_episodes=4, save_every=0)
    assert len(scored) == 1 and signal.getsignal(signal.SIGTERM) == before
    assert same(adapter.read(checkpoints.folder_of(tmp_path, 3)), adapter.snapshot(policy.model))
    assert steps_of(grpo(policy, task, tmp_path, None, validation_episodes=4)) == [1, 2, 3, 4, 5, 6]


def test_a_finished_adapter_outlives_a_failure_in_further_training(policy, task, tmp_path):
    def fragile(completions, trainer_state, **_):
        return 1 / 0 if trainer_state and trainer_state.global_step == 3 else noise(completions)

    grpo(policy, task, tmp_path, [fragile], steps=2)
    finished = adapter.read(tmp_path / "adapter")
    with pytest.raises(KitError):
        grpo(policy, task, tmp_path, [fragile], steps=6)
    assert same(adapter.read(tmp_path / "adapter"), finished)
