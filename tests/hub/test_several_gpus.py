"""The manual's recipe for several cards, run whole with tiny models and short replies."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys

import pytest

import kit
from kit.hub.auth import sign_in
from kit.hub.jobs import archive
from kit.model import adapter
from kit.model.server import command
from tests import tiny
from tests.conftest import ROOT
from tests.test_docs import blocks
from tests.vllm_stand_in import Server

PAGE = ROOT / "docs" / "several-gpus.md"
TOY = {
    "20_480": "12",
    '"dapo-math-17k"': '"sums.jsonl", accuracy="mathematical"',
    '"steps": 100': '"steps": 2',
    '"groups": 16': '"groups": 2',
    '"eval_episodes": 64': '"eval_episodes": 1',
}
THINKING = tiny.TEMPLATE + "{% if not enable_thinking %}<think></think>{% endif %}"


@pytest.fixture
def models(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = ({"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(30))
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, size in (("Qwen3-8B", 32), ("Qwen3-4B", 16)):
        folder = tiny.build(tmp_path / "Qwen" / name, "qwen3", tiny_model, hidden_size=size)
        (folder / "chat_template.jinja").write_text(THINKING)
    return tmp_path / "Qwen"


def script(ending, changes):
    text = blocks(PAGE, "python")[0] + blocks(PAGE, "python")[ending]
    for old, new in (TOY | changes).items():
        assert old in text
        text = text.replace(old, new)
    return text


def commands(program):
    text = "".join(blocks(PAGE, "sh")).replace("\\\n", " ")
    return [shlex.split(line) for line in re.findall(rf"\b{program} .*", text)]


def check(run):
    rows = run.metrics()
    assert [row["step"] for row in rows] == [1, 2]
    for row in rows:
        assert row["teacher/term"] > 0 > row["rewards/overlong/mean"]
        assert 0 < row["sampling/sampling_logp_difference/mean"] < 0.1
    assert {"base", "grpo"} <= set(run.evaluations()["policies"])
    assert any(w.any() for name, w in adapter.read(run.path / "adapter").items() if "_B" in name)


def test_the_pages_commands_are_the_kits_own():
    small, large = commands("vllm serve")
    assert small == command.words("HuggingFaceTB/SmolLM2-135M-Instruct", 16, 4096)
    assert large[:-2] == command.words("Qwen/Qwen3-8B", 16, 20_480 + 2048)


def test_on_a_machine(models, tmp_path):
    server = Server(commands("vllm serve")[1][1:])
    (tmp_path / "dapo.py").write_text(
        script(1, {"http://127.0.0.1:8000": server.url}) + "print(policy)"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", port]
    done = subprocess.run(
        [*launch, *commands("accelerate launch")[-1][2:]],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    server.stop()
    assert done.returncode == 0, done.stderr[-6000:]
    assert "in 2 shards, sampled by a server" in done.stdout and not server.adapters
    check(kit.Run("runs/dapo"))


def test_as_a_job(hub, models, monkeypatch, capsys):
    api, pack = sign_in("test").api, archive.pack
    for folder in models.iterdir():
        api.create_repo(folder.name, private=True)
        api.upload_folder(repo_id=f"tester/{folder.name}", folder_path=folder)
    # A job stops if it lacks the cards that it pays for.
    monkeypatch.setattr(archive, "pack", lambda job, *rest: pack(job | {"gpus": 0}, *rest))
    exec(script(2, {"Qwen/": "tester/", "**machine": "yes=True, **machine"}), names := {})
    assert "4 GPUs through Accelerate, of which vLLM has 2" in capsys.readouterr().out
    run = names["job"].watch(every=0.5)
    assert hub.jobs[0].stage == "COMPLETED", hub.jobs[0].log[-6000:]
    assert "in 2 shards, sampled by a server" in hub.jobs[0].log
    check(run)
