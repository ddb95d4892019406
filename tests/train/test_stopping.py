"""Whatever a user's code is doing, a signal saves the run and ends it."""

import os
import signal
import time

import pytest

import kit
from kit.runs import stages
from tests.train import forks


def hang(folder):
    (folder / "hanging").touch()
    time.sleep(600)


def catch_it_once(folder):
    try:
        hang(folder)
    except BaseException:
        return


def catch_it_always(folder):
    while True:
        catch_it_once(folder)


def train(model, folder, misbehave, concurrency):
    def remote(completions):
        if (folder / "metrics.jsonl").exists():
            misbehave(folder)
        return [len(str(reply)) for reply in completions]

    shape = {"steps": 5, "groups": 1, "group_size": 4, "max_new_tokens": 2, "validate_every": 0}
    run, reward = (
        kit.Run(folder, schedule="smoke", **shape),
        kit.Reward(remote, 1, "", "", concurrency),
    )
    policy = kit.load_model(model, backend="transformers")
    kit.grpo(policy, kit.load_task("lookup"), run, rewards=[reward])


@pytest.mark.parametrize(
    ("misbehave", "concurrency", "stop"),
    [
        (hang, 1, signal.SIGTERM),
        (hang, 2, signal.SIGTERM),
        (catch_it_once, 1, signal.SIGINT),
        (catch_it_always, 1, signal.SIGTERM),
    ],
)
def test_a_stop_ends_a_run_whose_reward_hangs(tiny_model, tmp_path, misbehave, concurrency, stop):
    process = forks.start(tiny_model, tmp_path, misbehave, concurrency, target=train)
    forks.wait_for(process, (tmp_path / "hanging").exists)
    os.kill(process.pid, stop)
    process.join(60)
    code = process.exitcode
    process.kill()
    assert code == (143 if stop == signal.SIGTERM else 1) and stages.steps_taken(tmp_path) in (1, 2)
