import errno
import json
import os
import sys
import types

import pytest

from kit.runs import checkpoints, drive, files, stages
from kit.runs.folder import Run, locked
from kit.types import KitError


def save(folder, weights, **state):
    state_file = json.dumps(state).encode()
    checkpoints.write(folder, {checkpoints.WEIGHTS: weights, checkpoints.STATE: state_file})


def newest_weights(run):
    return (stages.weights_of(run, "grpo") / checkpoints.WEIGHTS).read_bytes()


@pytest.mark.parametrize("failure", [SystemExit(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("writes", range(6))
def test_a_replaced_adapter_is_whole_wherever_writing_stops(tmp_path, monkeypatch, writes, failure):
    save(tmp_path / "adapter", b"old", step=1)
    left = iter(range(writes))

    def fsync(descriptor):
        if next(left, None) is None:
            os.ftruncate(descriptor, 1)
            raise failure

    with monkeypatch.context() as patch, pytest.raises((SystemExit, KitError)):
        patch.setattr(files.os, "fsync", fsync)
        save(tmp_path / "adapter", b"new", step=2)
    expected = b"old" if writes < 3 else b"new"
    assert newest_weights(tmp_path) == expected
    with locked(Run(tmp_path)):
        assert stages.result_is_current(tmp_path) and newest_weights(tmp_path) == expected
    assert not list(tmp_path.glob(".*.new"))


@pytest.mark.parametrize("marked", [{"last_step": 8}, {}], ids=["format 2", "format 1"])
def test_a_guards_best_step_is_the_result_until_training_passes_the_stop(tmp_path, marked):
    for step in (4, 8):
        save(checkpoints.folder_of(tmp_path, step), b"%d" % step, step=step)
    save(tmp_path / "adapter", b"best", step=4, **marked)
    stages.protect_result(tmp_path)
    assert newest_weights(tmp_path) == b"best"
    save(checkpoints.folder_of(tmp_path, 9), b"9", step=9)
    assert newest_weights(tmp_path) == b"9" and not stages.is_finished(tmp_path, 8)
    (checkpoints.folder_of(tmp_path, 9) / checkpoints.WEIGHTS).write_bytes(b"damaged")
    assert newest_weights(tmp_path) == b"best"


def test_a_read_only_place_is_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(KitError, match="Can't write"), locked(Run(tmp_path / "file" / "run")):
        pass

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch, pytest.raises(KitError, match="Read-only file system"):
        patch.setattr("pathlib.Path.open", refuse)
        files.write_bytes(tmp_path / "run.json", b"{}")


def test_what_is_pruned_on_drive_reaches_its_bin_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(drive, "MOUNT", tmp_path / "drive")
    run, bin_ = tmp_path / "drive" / "run", tmp_path / "bin"
    bin_.mkdir()
    for step in (1, 2, 3):
        contents = dict.fromkeys((checkpoints.WEIGHTS, checkpoints.OPTIMIZER), b"x" * 1000)
        checkpoints.write(checkpoints.folder_of(run, step), contents)
    for number, path in enumerate(run.glob("checkpoints/*/*.safetensors")):
        os.link(path, bin_ / str(number))  # like the bin, a link keeps what a deleted file held
    checkpoints.prune(run, keep=2, best_step=None)
    binned = [path.stat().st_size for path in bin_.iterdir() if path.stat().st_nlink == 1]
    assert binned == [0, 0, 0]
    assert [checkpoints.damage(folder) for folder in checkpoints.completed(run)] == [None, None]


def test_a_flush_that_fails_only_warns(monkeypatch, capsys):
    def fail():
        raise ValueError("timed out")

    colab = types.SimpleNamespace(flush_and_unmount=fail)
    monkeypatch.setitem(sys.modules, "google.colab.drive", colab)
    drive.flush()
    assert "timed out" in capsys.readouterr().out


def test_pruning_leaves_a_file_that_the_user_put_in_a_checkpoint(tmp_path):
    for step in (1, 2, 3):
        checkpoints.write(checkpoints.folder_of(tmp_path, step), {checkpoints.WEIGHTS: b"w"})
    (notes := checkpoints.folder_of(tmp_path, 1) / "notes.txt").write_text("Mine.")
    for _ in range(2):
        checkpoints.prune(tmp_path, 2, None)
        assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.parametrize("name", ["../secret", "/etc/hostname", "..", ""])
def test_a_marker_that_names_another_place_counts_for_nothing(tmp_path, name):
    (tmp_path / checkpoints.MARKER).write_text(json.dumps({"files": {name: {}}}))
    assert checkpoints.read(tmp_path) == {} and checkpoints.damage(tmp_path)
