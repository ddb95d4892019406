"""The real OpenEnv client and server, on loopback."""

import json
import random
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

import kit
from kit.cli.serve import serve
from kit.pictures import pictures_in, received
from kit.rollout import State, branch, first_prompt, pictures_of, play, started
from kit.types import KitError, Sampling, Scripted

pytest.importorskip("openenv")

from fastapi import FastAPI
from openenv.cli.commands.validate import validate
from openenv.core import GenericEnvClient
from openenv.core import env_server as openenv

from kit.tasks.layout.package import export
from kit.tasks.openenv.server import run_app

ROOT = Path(__file__).parents[2]


class Count(openenv.Action):
    by: int


class Total(openenv.Observation):
    text: str
    total: int


class Counter(openenv.Environment):
    """Someone else's environment: reach a target in three moves. It takes one connection."""

    state = openenv.State()

    def reset(self, seed=None, start=0):
        self.target, self.total, self.moves = random.Random(seed).randrange(10**9), start, 0
        return Total(text=f"Reach {self.target}", total=start)

    def step(self, action):
        self.total, self.moves = self.total + action.by, self.moves + 1
        done = self.moves == 3
        paid = self.total == self.target if done else None
        return Total(text=f"At {self.total}", total=self.total, done=done, reward=paid)


@contextmanager
def foreign(environment=Counter, action=Count, port=0):
    with run_app(
        openenv.create_fastapi_app(environment, action, Total), "127.0.0.1", port
    ) as server:
        yield f"openenv:{server.url}"


@pytest.fixture(scope="module")
def layout():
    with kit.serve("layout") as server:
        yield server.url


def transcripts(task, policy, count=6, split="test", level=0):
    problems = [task.problem(split, level, index) for index in range(count)]
    return [
        [(t.prompt, t.reply.text, t.step.reward, json.dumps(dict(t.step.info))) for t in e.turns]
        for e in play(policy, task, problems, Sampling())
    ]


def saying(*replies):
    return Scripted(lambda env, rng: rng.choice(replies))


def test_the_layout_server_passes_openenv_validate(layout, capsys):
    validate(url=layout, json_output=True, timeout=60)
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    assert report["criteria"]


def test_the_exported_package_passes_openenv_validate_and_its_app_serves(tmp_path, capsys):
    serve(export=tmp_path)
    validate(str(tmp_path), level="static", skip_build=True)
    assert "Verdict: PASS" in capsys.readouterr().out
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name in (tmp_path / "Dockerfile").read_text()
    with run_app(runpy.run_path(tmp_path / "server/app.py")["app"], "127.0.0.1", 0) as server:
        assert kit.load_task(f"openenv:{server.url}").name == "layout"
    with pytest.raises(KitError, match="isn't empty"):
        serve(export=tmp_path)


def test_an_export_that_fills_the_disk_says_so_and_leaves_its_folder_empty(tmp_path):
    def pack(folder):
        Path("/dev/full").write_text("a wheel")

    with pytest.raises(KitError, match="No space left"):
        export(tmp_path, pack)
    assert not list(tmp_path.iterdir())


def test_the_stock_client_plays_the_layout_gym(layout):
    with GenericEnvClient(layout).sync() as client:
        first = client.reset(seed=3)
        assert client.reset(seed=4).observation != first.observation
        assert client.reset(seed=3).observation == first.observation
        result = client.step({"reply": "no such edit"})
        assert result.reward < 0
        assert result.observation["info"]["valid"] is False
        assert client.state()["step_count"] == 1
        assert client.step({"reply": "finalize"}).done
        with pytest.raises(RuntimeError, match="Reset first"):
            client.step({"reply": "finalize"})
        with pytest.raises(RuntimeError, match="levels run from 0"):
            client.reset(level=99)


def test_a_step_over_http_says_to_use_the_socket(layout):
    response = httpx.post(f"{layout}/step", json={"action": {"reply": "x"}}, trust_env=False)
    assert response.status_code == 400
    assert "/ws" in response.json()["detail"]


def test_the_served_layout_gym_plays_and_draws_like_the_local_one(layout):
    local, remote = kit.load_task("layout"), kit.load_task(f"openenv:{layout}")
    assert (remote.credit, remote.levels) == ("state", local.levels)
    shown = Scripted(lambda env, rng: remote.demonstrate(env, rng, False))
    played = transcripts(remote, shown, count=2, level=1)
    for index, turns in enumerate(played):
        with started(local, State(local.problem("test", 1, index))) as env:
            for prompt, reply, reward, _ in turns:
                assert prompt == kit.rollout.messages_of(env)
                assert env.step(reply).reward == reward
    lead_in = max(
        (remote.lead_in(remote.problem("train", 1, 0), random.Random(s)) for s in range(9)), key=len
    )
    assert lead_in
    here, there = (State(task.problem("train", 1, 0), tuple(lead_in)) for task in (local, remote))
    assert pictures_of(remote, there, []) == pictures_of(local, here, [])
    groups = [
        branch(saying("finalize", "oops"), task, [state], 4, Sampling())[0]
        for task, state in ((local, here), (remote, there))
    ]
    assert [e.turns[0].step.reward for e in groups[0]] == [
        e.turns[0].step.reward for e in groups[1]
    ]


@pytest.mark.parametrize("sessions", [1, 3, 64])
def test_episodes_are_the_same_however_few_connections_the_server_takes(sessions):
    policy = saying(*"0123456789", "pass")
    with kit.serve("guess", sessions=sessions) as server:
        remote = kit.load_task(f"openenv:{server.url}")
        assert transcripts(remote, policy) == transcripts(kit.load_task("guess"), policy)


def test_a_foreign_server_is_read_from_its_schema_and_passes_the_check():
    with foreign() as source:
        task = kit.load_task(source, system="Reply with a number.", reset={"start": 5})
        assert "replayed exactly" in str(kit.check_task(task, problems=5))
        with started(task, State(task.problem("train", 0, 0))) as env:
            system, user = env.prompt()
            assert system["content"] == "Reply with a number."
            assert env.step("1").info["observation"]["total"] == 6
            assert env.prompt() == "At 6"
            env.step("-6")
            assert env.step(user["content"].split()[1]).reward == 1


def test_a_reply_that_the_schema_refuses_is_an_invalid_move():
    with foreign() as source:
        task = kit.load_task(source, invalid_reward=-0.5)
        with started(task, State(task.problem("train", 0, 0))) as env:
            step = env.step("three")
            assert (step.reward, step.done, step.info["valid"]) == (-0.5, False, False)
            assert "not a valid action" in env.prompt()
            assert env.step("3").info["valid"]


def test_unclear_fields_are_listed_and_functions_settle_them():
    class Two(Count):
        why: str

    with foreign(action=Two) as source:
        with pytest.raises(KitError, match="action has by, why"):
            kit.load_task(source)
        with pytest.raises(KitError, match=r"no field `txt`.*text, total"):
            kit.load_task(source, prompt="txt")
        task = kit.load_task(
            source,
            prompt=lambda seen: f"total={seen['total']}",
            action=lambda reply: {"by": len(reply), "why": reply},
        )
        with started(task, State(task.problem("train", 0, 0), ("abc",))) as env:
            assert env.prompt() == "total=3"


def test_a_server_that_ignores_the_seed_is_refused():
    class Unseeded(Counter):
        def reset(self):
            return super().reset()

    with foreign(Unseeded) as source, pytest.raises(KitError, match="one seed in two ways"):
        kit.load_task(source)


def test_unseeded_steps_are_caught_when_an_episode_is_replayed():
    class Drifting(Counter):
        def step(self, action):
            return super().step(Count(by=random.randrange(10**9)))

    with foreign(Drifting) as source, pytest.raises(KitError, match="one seed in two ways"):
        transcripts(kit.load_task(source), saying("1"))


def test_an_episode_survives_a_restart_of_the_server_and_a_dead_server_is_named():
    with foreign() as source:
        task = kit.load_task(source)
        env = task.start(task.problem("train", 0, 0))
        env.step("2")
    with foreign(port=int(source.rpartition(":")[2])):
        assert env.step("3").info["observation"]["total"] == 5
    with pytest.raises(KitError, match=task.url):
        env.step("1")
    with pytest.raises(KitError, match="Is an OpenEnv server running there"):
        kit.load_task(source)


def test_a_full_server_is_named_and_closing_a_task_frees_it():
    with foreign() as source:
        task = kit.load_task(source)
        assert kit.load_task(source).fingerprint == task.fingerprint
        with pytest.raises(KitError, match="Close its other clients"):
            kit.load_task(source, timeout=30)
        task.close()
        assert kit.load_task(source, timeout=30).fingerprint == task.fingerprint


def test_an_error_or_a_silence_on_the_server_is_never_scored():
    wake = threading.Event()

    class Broken(Counter):
        def step(self, action):
            wake.wait(60 * action.by)
            raise ValueError("the board is on fire")

    with foreign(Broken) as source:
        task = kit.load_task(source, timeout=2)
        with pytest.raises(KitError, match="the board is on fire"):
            task.start(task.problem("train", 0, 0)).step("0")
        with pytest.raises(KitError, match="no answer in 2 s"):
            task.start(task.problem("train", 0, 0)).step("1")
        wake.set()


def test_a_wrong_address_or_a_taken_port_is_explained():
    with run_app(FastAPI(), "127.0.0.1", 0) as server:
        with pytest.raises(KitError, match="no OpenEnv /schema"):
            kit.load_task(f"openenv:{server.url}")
        for url in (server.url.removeprefix("http://"), server.url.replace("//", "//me:pw@")):
            with pytest.raises(KitError, match="Give the server as"):
                kit.load_task(f"openenv:{url}")
        with pytest.raises(KitError, match="Choose another port"):
            kit.serve("guess", port=int(server.url.rpartition(":")[2]))


def test_the_serve_command_serves_until_interrupted():
    command = [sys.executable, "-m", "kit", "serve", "--task", "guess", "--port", "0"]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            task = kit.load_task(f"openenv:{process.stdout.readline().split()[-1]}")
            assert task.size("test") == 96
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_picture_reaches_the_client_but_a_server_cant_name_a_file(tmp_path):
    with kit.serve("bins") as server:
        tasks = kit.load_task(f"openenv:{server.url}"), kit.load_task("bins")
        seen = [pictures_in(first_prompt(task, task.problem("test", 0, 1))) for task in tasks]
    assert seen[0][0].pixels == seen[1][0].pixels
    seen[1][0].open().save(private := tmp_path / "private.png")
    for named in (
        {"content": [{"type": "image", "path": str(private)}]},
        {"images": [str(private)]},
    ):
        with pytest.raises(KitError, match="must send data URLs"):
            received({"role": "user", "content": "Describe it."} | named)
