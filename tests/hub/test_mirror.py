import json
import os
import random
import shutil
import threading

import pytest

from kit.hub import errors
from kit.hub.mirror import compare, restore, sync
from kit.hub.mirror.sync import Mirror
from kit.runs import checkpoints
from kit.runs.files import append_rows, read_rows, write_bytes, write_json
from kit.types import KitError

REPO = "tester/run"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(errors, "FIRST_WAIT", 0.01)
    monkeypatch.setattr(errors, "LONGEST_WAIT", 0.05)
    monkeypatch.setattr(sync, "SPACING", 0)


def start(run, name="one", replaces=()):
    write_json(run / "run.json", {"format": 1, "id": name, "replaces": list(replaces)})
    return run


def train(run, *steps, reward=0.5):
    """Write what the trainer does at each step, in its order."""
    for step in steps:
        append_rows(run / "metrics.jsonl", [{"stage": "grpo", "step": step, "reward": reward}])
        files = {
            checkpoints.WEIGHTS: random.Random(step + reward).randbytes(2000),
            checkpoints.OPTIMIZER: random.Random(-step - 0.1).randbytes(4000),
            checkpoints.STATE: json.dumps({"step": step}).encode(),
        }
        checkpoints.write(checkpoints.folder_of(run, step), files)
        checkpoints.prune(run, keep=2, best_step=1)
    return run


def finish(run):
    for folder in ("checkpoints/sft", "adapter"):
        checkpoints.write(run / folder, {checkpoints.WEIGHTS: folder.encode()})
    write_json(run / "trained.json", {"questions": []})
    write_json(run / "eval-unseen.json", {"policies": {}})
    write_json(run / "episodes" / "grpo.json", [{"index": 0}])
    write_json(run / "eval.json", {"policies": {"grpo": {"mean": 1}}})
    return run


def contents(run):
    files = (path for path in run.rglob("*") if path.is_file())
    return {path.relative_to(run).as_posix(): path.read_bytes() for path in files}


def mirrored(hub):
    return {name: data for name, data in hub.files(REPO).items() if name != ".gitattributes"}


def upload(run):
    copy = Mirror(run, "run")
    copy.push()
    return copy.close()


def assert_resumable(run, optimizer=True):
    """Check that every marker is true, and that the logs reach the newest checkpoint."""
    folders = checkpoints.completed(run)
    assert [checkpoints.damage(folder) for folder in folders] == [None] * len(folders)
    if folders:
        last = checkpoints.step_of(folders[-1])
        assert (folders[-1] / checkpoints.OPTIMIZER).exists() or not optimizer
        assert [row["step"] for row in read_rows(run / "metrics.jsonl")][:last] == [
            *range(1, last + 1)
        ]


@pytest.fixture
def run(tmp_path):
    return train(start(tmp_path / "run"), 1, 2, 3)


def test_a_run_comes_back_on_an_empty_machine_from_a_private_repo(hub, run, tmp_path):
    before = contents(finish(run))
    for stray in (".lock", "space/index.html", "secrets.json", "adapter/.hidden"):
        (run / stray).parent.mkdir(exist_ok=True)
        (run / stray).write_text("{}")
    assert upload(run)
    assert hub.repo(REPO).private
    assert hub.repo(REPO).large
    assert mirrored(hub) == before
    elsewhere = Mirror(tmp_path / "new", "run")
    assert elsewhere.restore()
    assert contents(tmp_path / "new") == before
    assert not elsewhere.restore()


def test_old_optimizers_and_checkpoints_leave_in_the_commit_that_brings_their_successor(hub, run):
    copy = Mirror(run, "run")
    for step in (4, 5, 6):
        train(run, step)
        copy.push()
        assert copy.close()
        assert mirrored(hub) == contents(run)
    assert len(hub.repo(REPO).commits) == 4
    last = [r for r in hub.requests if "/commit/" in r.path][-1]
    added = [line for line in map(json.loads, last.body.splitlines()) if "ile" in line["key"]]
    added = [line["value"]["path"] for line in added if line["key"] != "deletedFile"]
    assert added[-1] == "checkpoints/step-000006/complete.json"
    assert not any("step-000005" in name for name in added)
    copy.push()
    assert copy.close()
    assert len(hub.repo(REPO).commits) == 4


def test_training_goes_on_while_an_upload_hangs_and_its_pushes_share_one_commit(hub, run):
    copy, reached, release = Mirror(run, "run"), threading.Event(), threading.Event()
    hub.on_request = lambda r: r.method == "PUT" and (reached.set(), release.wait(30))
    copy.restore()
    copy.push()
    assert reached.wait(30)
    assert not copy.restore()  # as the next stage begins
    for step in range(4, 12):
        train(run, step)
        copy.push()
    assert len(hub.repo(REPO).commits) == 1
    release.set()
    assert copy.close()
    assert len(hub.repo(REPO).commits) == 3
    assert mirrored(hub) == contents(run)


def test_every_commit_is_resumable_while_the_trainer_writes_and_prunes(hub, run, tmp_path):
    copy, step = Mirror(run, "run"), 3
    while len(hub.repo(REPO).commits) < 12 and step < 5000:
        step += 1
        train(run, step)
        copy.push()
    assert copy.close()
    assert len(hub.repo(REPO).commits) >= 12
    assert mirrored(hub) == contents(run)
    for commit in hub.repo(REPO).commits[1:]:
        for name, data in commit.files.items():
            (tmp_path / commit.sha / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / commit.sha / name).write_bytes(data)
        assert checkpoints.completed(tmp_path / commit.sha)
        assert_resumable(tmp_path / commit.sha)


def test_after_a_burst_commits_are_spaced_but_the_last_is_not_delayed(hub, run, monkeypatch):
    monkeypatch.setattr(sync, "SPACING", 3600)
    monkeypatch.setattr(sync, "BURST", 1)
    copy = Mirror(run, "run")
    copy.push()
    assert copy.close()
    train(run, 4)
    copy.push()
    threading.Event().wait(0.5)
    assert len(hub.repo(REPO).commits) == 2
    assert copy.close()
    assert mirrored(hub) == contents(run)


def test_half_written_and_damaged_files_stay_out_and_the_sound_checkpoint_stays(hub, run):
    copy = Mirror(run, "run")
    copy.push()
    copy.close()
    sound = mirrored(hub)
    train(run, 4)
    (checkpoints.folder_of(run, 4) / checkpoints.WEIGHTS).write_bytes(b"rot")
    checkpoints.folder_of(run, 5).mkdir()
    (checkpoints.folder_of(run, 5) / checkpoints.WEIGHTS).write_bytes(b"half")
    log = (run / "metrics.jsonl").read_bytes()
    (run / "metrics.jsonl").write_bytes(log + b'{"stage": "gr')
    copy.push()
    assert copy.close()
    assert mirrored(hub) == {**sound, "metrics.jsonl": log}


@pytest.mark.parametrize(
    ("status", "where", "after"),
    [
        (429, "/commit/", False),
        (500, "/commit/", False),
        (502, "/commit/", True),
        (503, "/tree/", False),
    ],
)
def test_server_errors_are_retried_and_reported(hub, run, capsys, status, where, after):
    hub.fail(status, where, times=1 if after else 3, after=after)
    assert upload(run)
    assert mirrored(hub) == contents(run)
    assert len(hub.repo(REPO).commits) == 2
    said = capsys.readouterr().err
    assert said.count(f"answered {status}") == 1
    assert "up to date again" in said


def test_a_failed_large_file_is_sent_again_before_any_marker_arrives(hub, run):
    hub.fail(500, "PUT /lfs/")
    assert upload(run)
    assert [commit.files for commit in hub.repo(REPO).commits[1:]] == [hub.files(REPO)]
    assert mirrored(hub) == contents(run)


@pytest.mark.parametrize("headers", [{"Retry-After": "3000"}, {"RateLimit": '"api";r=0;t=3000'}])
def test_a_rate_limit_is_respected_and_close_does_not_wait_it_out(hub, run, capsys, headers):
    hub.fail(429, "/commit/", headers=headers)
    assert not upload(run)
    assert sum("/commit/" in request.path for request in hub.requests) == 1
    assert "NOT up to date: the Hub answered 429" in capsys.readouterr().err


def test_an_outage_is_reported_at_the_end_and_the_next_push_catches_up(
    hub, run, capsys, monkeypatch
):
    copy = Mirror(run, "run")
    hub.outage = True
    monkeypatch.setattr(errors, "PATIENCE", 0.2)
    copy.push()
    assert not copy.close()
    assert "NOT up to date: the Hub can't be reached" in capsys.readouterr().err
    with pytest.raises(KitError, match=r"Can't restore.*can't be reached"):
        copy.restore()
    hub.outage = False
    copy.push()
    assert copy.close()
    assert mirrored(hub) == contents(run)


def test_an_outage_between_stages_only_warns_and_a_deleted_folder_still_comes_back(
    hub, run, capsys
):
    first, before = sync.mirror_of(run, "run"), contents(run)
    first.restore()
    first.push()
    first.close()
    hub.outage = True
    assert not sync.mirror_of(run, "run").restore()
    assert "carrying on" in capsys.readouterr().err
    hub.outage = False
    shutil.rmtree(run)
    assert sync.mirror_of(run, "run").restore()
    assert contents(run) == before


def test_a_revoked_token_is_not_retried(hub, run, capsys):
    hub.fail(403, "/commit/", times=99)
    assert not upload(run)
    assert sum("/commit/" in request.path for request in hub.requests) == 1
    assert hub.token not in capsys.readouterr().err


def test_a_moment_of_trouble_at_the_start_is_waited_out(hub, run):
    hub.fail(500, "whoami")
    hub.fail(503, "repos/create")
    assert upload(run)


def test_a_missing_token_a_public_repo_and_a_foreign_repo_are_refused_first(hub, run):
    api = sync.sign_in("test").api
    api.create_repo("open", private=False)
    with pytest.raises(KitError, match="is public"):
        Mirror(run, "open")
    api.upload_file(path_or_fileobj=b"x", path_in_repo="adapter/mine.txt", repo_id="tester/open")
    with pytest.raises(KitError, match="no grpo-kit run"):
        Mirror(run, "open", private=False).restore()
    with pytest.raises(KitError, match="403"):
        Mirror(run, "someone/else")
    hub.sign_out()
    with pytest.raises(KitError, match="token is needed"):
        Mirror(run, "run")


def test_a_file_with_the_token_in_it_is_never_uploaded(hub, run, capsys):
    append_rows(run / "samples.jsonl", [{"step": 1, "prompt": hub.token}])
    assert not upload(run)
    assert mirrored(hub) == {}
    assert "samples.jsonl has your Hub token" in capsys.readouterr().err


def test_a_different_run_overwrites_neither_the_folder_nor_the_repo(hub, run, tmp_path):
    upload(run)
    other = train(start(tmp_path / "other", "two"), 1)
    before = contents(other)
    with pytest.raises(KitError, match="holds a different run"):
        Mirror(other, "run").restore()
    assert not upload(other)
    assert (contents(other), mirrored(hub)) == (before, contents(run))


def test_a_restart_replaces_the_mirror_aloud_and_the_old_run_cannot_undo_it(
    hub, run, tmp_path, capsys
):
    upload(finish(run))
    old = hub.repo(REPO).commits[-1].sha
    anew = start(tmp_path / "anew", "two", replaces=["one"])
    assert not Mirror(anew, "run").restore()
    assert upload(anew)
    assert mirrored(hub) == contents(anew)
    assert old in capsys.readouterr().out
    with pytest.raises(KitError, match="started anew"):
        Mirror(run, "run").restore()


def test_a_folder_that_is_behind_catches_up_and_one_that_is_ahead_is_left(hub, run, tmp_path):
    behind = train(start(tmp_path / "behind"), 1, 2)
    append_rows(behind / "metrics.jsonl", [{"stage": "grpo", "step": 3, "reward": "unsaved"}])
    upload(train(run, 4, 5))
    assert not upload(behind)
    assert Mirror(behind, "run").restore()
    assert contents(behind) == contents(run)
    assert not Mirror(train(behind, 6), "run").restore()
    assert checkpoints.step_of(checkpoints.completed(behind)[-1]) == 6


def test_a_damaged_local_checkpoint_is_mended_from_the_mirror(hub, run):
    upload(run)
    before = contents(run)
    (checkpoints.folder_of(run, 3) / checkpoints.WEIGHTS).write_bytes(b"rot")
    assert Mirror(run, "run").restore()
    assert contents(run) == before


def test_a_damaged_checkpoint_in_the_mirror_is_left_out_with_a_warning(hub, run, tmp_path, capsys):
    upload(run)
    name = f"checkpoints/step-000003/{checkpoints.WEIGHTS}"
    sync.sign_in("test").api.upload_file(path_or_fileobj=b"x", path_in_repo=name, repo_id=REPO)
    assert Mirror(tmp_path / "new", "run").restore()
    assert "step-000003 in tester/run is damaged" in capsys.readouterr().err
    assert checkpoints.step_of(checkpoints.completed(tmp_path / "new")[-1]) == 2


def test_two_machines_that_train_one_run_apart_are_never_mixed(hub, run, tmp_path, capsys):
    upload(run)
    first, second = Mirror(run, "run"), Mirror(tmp_path / "second", "run")
    first.restore()
    second.restore()
    train(run, 4)
    first.push()
    assert first.close()
    train(second.path, 4, 5, reward=0.7)
    second.push()
    assert not second.close()
    assert "trained separately from grpo step 4" in capsys.readouterr().err
    assert mirrored(hub) == contents(run)
    with pytest.raises(KitError, match="trained separately"):
        second.restore()


def test_other_commits_to_the_repo_are_kept_and_raise_no_alarm(hub, run, capsys):
    copy = Mirror(run, "run")
    copy.restore()
    sync.sign_in("test").api.upload_file(path_or_fileobj=b"x", path_in_repo="NOTES", repo_id=REPO)
    copy.push()
    assert copy.close()
    assert mirrored(hub) == {**contents(run), "NOTES": b"x"}
    assert "Warning" not in capsys.readouterr().err


class Killed(BaseException):
    pass


@pytest.mark.parametrize("had", [(), (1, 2)])
def test_a_restore_that_is_cut_off_at_any_write_is_safe_and_is_finished_later(
    hub, run, tmp_path, monkeypatch, had
):
    upload(finish(train(run, 4)))
    api, fsync = sync.sign_in("test").api, os.fsync
    head, there = compare.remote_copy(api, REPO)
    monkeypatch.setattr(compare, "remote_copy", lambda *_: (head, there))

    def download(api, repo, commit, names, folder):
        for name in names:
            write_bytes(folder / name, hub.files(REPO)[name])

    def dying(descriptor):
        nonlocal writes
        if ".download" not in os.readlink(f"/proc/self/fd/{descriptor}"):
            writes -= 1
            if writes == -1:
                os.ftruncate(descriptor, max(os.fstat(descriptor).st_size - 5, 0))
                raise Killed

    monkeypatch.setattr(compare, "download", download)
    for moment in range(100):
        writes, folder = 10**6, tmp_path / f"cut{moment}"
        monkeypatch.setattr(os, "fsync", dying)
        if had:
            train(start(folder), *had)
        writes = moment
        try:
            restore.fetch(api, REPO, folder)
            break
        except Killed:
            assert_resumable(folder, optimizer=False)
        restore.fetch(api, REPO, folder)
        assert contents(folder) == contents(run), moment
    monkeypatch.setattr(os, "fsync", fsync)
    assert 15 < moment < 99
