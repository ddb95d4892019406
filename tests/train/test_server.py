"""Training through a stand-in for vLLM, which runs the model in bf16."""

import gc
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

import kit
from kit import api
from kit.model import adapter
from kit.model.sampler import Recording, Sampler
from kit.model.server import client, command, sampler
from kit.types import KitError, Query, Retry, Sampling
from tests import policies, tiny
from tests.vllm_stand_in import Refusal, Server

SETTINGS = {"schedule": "smoke", "warm_start_steps": 0, "steps": 4, "groups": 2, "group_size": 4}
SETTINGS |= {"learning_rate": 1e-2, "warmup_steps": 0, "max_new_tokens": 5, "exploration": "off"}
SETTINGS |= {"eval_episodes": 2, "validate_every": 2, "validation_episodes": 2, "guards": False}
QUERIES = [Query([{"role": "user", "content": text}], 3) for text in ("Hello", "Who are you?")]
GAP = "sampling/sampling_logp_difference/mean"
KEY = "a-key-of-the-server"


@pytest.fixture
def serve(tiny_model, monkeypatch, tmp_path):
    """Start a server with the kit's own command, less one flag, and with some more."""
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    monkeypatch.setattr(sampler, "PATIENCE", 3.0)
    servers = []

    def start(*more, model=tiny_model, without=None, **options):
        words = [word for word in command.words(str(model), 4, 2048)[1:] if word != without]
        servers.append(Server([*words, *more], **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


def load(model, server, **options):
    return kit.load_model(model, backend="transformers", lora_rank=4, server=server.url, **options)


def letters(completion):
    return completion.count("e") + len(completion) / 10


def train(model, server, folder, task="lookup", **settings):
    run = kit.Run(folder, **SETTINGS | settings)
    loading = {"backend": "transformers", "lora_rank": 4, "server": server and server.url}
    return api.train(kit.load_task(task), run, rewards=[letters], model=str(model), **loading), run


def asked(server, path):
    return [body for own, body in server.requests if own == path]


@pytest.mark.parametrize("task", ["lookup", "guess"])
def test_every_reply_of_a_run_comes_from_the_server_with_its_steps_adapter(
    task, serve, tiny_model, tmp_path, monkeypatch
):
    server, most = serve(), []
    server.before = lambda path, body: most.append(len(server.adapters))
    monkeypatch.delattr(Sampler, "draw")
    policy, run = train(tiny_model, server, tmp_path / "run", task, temperature=0.7)
    rows = run.metrics()
    assert all(0 < row[GAP] < 0.1 for row in rows) and "validation" in rows[1]
    assert {"base", "grpo"} <= set(run.evaluations()["policies"])
    sampled = [body for body in asked(server, "/v1/completions") if body["temperature"] == 0.7]
    assert len(sampled) == sum(row["completions/count"] for row in rows)
    assert len({body["model"] for body in sampled}) == 4 and max(most) == 1
    assert server.url not in (run.path / "run.json").read_text()
    del policy
    gc.collect()
    assert not server.adapters and not [*Path(tempfile.gettempdir()).glob("grpo-kit-*")]


def test_a_server_in_our_precision_gives_our_update(serve, tiny_model, tmp_path):
    runs = [
        train(tiny_model, server, tmp_path / name, "guess", steps=2, beta=0.1)[1]
        for name, server in (("here", None), ("there", serve("--dtype", "float32")))
    ]
    here, there = (adapter.read(run.path / "adapter") for run in runs)
    torch.testing.assert_close(here, there, atol=2e-4, rtol=0)


def test_the_update_weighs_each_token_by_the_gap(serve, tiny_model, tmp_path):
    """A server that says each token was twice as likely as it was halves the gradient."""
    norms = []
    for shift in (0.0, 0.693147):
        server = serve("--dtype", "float32")
        policy, replies = load(tiny_model, server), server._replies
        server._replies = lambda *given, replies=replies, shift=shift: [
            (ids, [value + shift for value in values]) for ids, values in replies(*given)
        ]
        run = kit.Run(tmp_path / str(shift), **SETTINGS | {"steps": 1})
        kit.grpo(policy, kit.load_task("lookup"), run, rewards=[letters])
        assert run.metrics()[0][GAP] == pytest.approx(shift, abs=1e-4)
        norms.append(run.metrics()[0]["grad_norm"])
    assert norms[1] == pytest.approx(norms[0] / 2, rel=1e-3)


def test_a_retry_begins_here_and_ends_on_the_server(serve, tiny_model):
    server = serve("--dtype", "float32")
    policy, local = policies.nudged(load(tiny_model, server)), policies.load(tiny_model)
    how, recording = Sampling(20, retry=Retry((), ((5, 6, 7),))), Recording()
    ours, theirs = local.sample(QUERIES, 4, how), policy.sample(QUERIES, 4, how, recording)
    assert [[r.ids[:16] for r in group] for group in ours] == [
        [r.ids[:16] for r in group] for group in theirs
    ]
    assert any(len(reply.ids) == 20 and reply.ids[:3] == (5, 6, 7) for reply in theirs[0])
    for pair, scores in local.scorer.score(recording.drawn).items():
        assert recording.drawn[pair].log_probs == pytest.approx(scores[:, 0].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("more", "options", "fix"),
    [
        ((), {"without": "--enable-lora"}, "needs --enable-lora"),
        ((), {"updates_adapters": False}, "needs .* VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (("--max-lora-rank", "1"), {}, "higher --max-lora-rank"),
        (("--logprobs-mode", "raw_logprobs"), {}, "needs --logprobs-mode processed_logprobs"),
        (("--data-parallel-size", "2"), {}, "doesn't always answer with all of it"),
        (("--data-parallel-size", "8"), {}, "doesn't always answer with all of it"),
    ],
)
def test_a_missing_flag_is_named_with_the_whole_command(more, options, fix, serve, tiny_model):
    server = serve(*more, **options)
    with pytest.raises(KitError, match=fix) as caught:
        load(tiny_model, server)
    assert str(caught.value).endswith(command.line(str(tiny_model), 4, 2048))
    assert not server.adapters


def test_another_model_or_tokenizer_is_refused(serve, tiny_model, tmp_path):
    tuned = policies.load(tiny_model)
    tuned.model.merge_and_unload().save_pretrained(other := tmp_path / "tuned")
    tuned.tokenizer.save_pretrained(other)
    with pytest.raises(KitError, match=r"tuned, isn't .* differ by"):
        load(tiny_model, serve(model=other))
    tuned.tokenizer.add_tokens(["e"])
    tuned.tokenizer.save_pretrained(other)
    with pytest.raises(KitError, match="another tokenizer"):
        load(tiny_model, serve("--tokenizer", str(other)))
    load(shutil.copytree(tiny_model, tmp_path / "copy"), serve())


def test_a_model_that_finds_all_tokens_alike_is_still_told_apart(serve, tiny_model, tmp_path):
    flat = tiny.build(tmp_path / "flat", like=tiny_model, initializer_range=0.02)
    other = tiny.build(tmp_path / "other", like=tiny_model, initializer_range=0.02, hidden_size=16)
    load(flat, serve(model=flat))
    with pytest.raises(KitError, match="differ by"):
        load(flat, serve(model=other))


def test_a_server_that_cant_read_our_files_or_isnt_there_is_named(serve, tiny_model):
    server = serve()
    server.before = lambda path, body: body.update({"lora_path": "/no"} if "/load" in path else {})
    with pytest.raises(KitError, match="set TMPDIR"):
        load(tiny_model, server)
    server.stop()
    with pytest.raises(KitError, match=r"(?s)doesn't answer.*vllm serve"):
        load(tiny_model, server)


def test_a_limit_of_the_servers_own_is_named(serve, tiny_model, tmp_path):
    with pytest.raises(KitError, match="the server's --max-model-len"):
        train(tiny_model, serve("--max-model-len", "64"), tmp_path / "run", max_new_tokens=60)
    assert not kit.Run(tmp_path / "run").metrics()
    server = serve("--generation-config", "auto")
    server.model.generation_config.max_new_tokens = 15
    with pytest.raises(KitError, match="--generation-config vllm"):
        load(tiny_model, server).sample(QUERIES, 4, Sampling(30))


def test_the_models_own_sampling_settings_have_no_say(serve, tiny_model):
    server = serve("--generation-config", "auto", "--dtype", "float32")
    server.model.generation_config.update(do_sample=True, top_k=2, top_p=0.3, min_p=0.5)
    both = policies.nudged(load(tiny_model, server)), policies.load(tiny_model)
    assert both[0].sample(QUERIES, 4, Sampling(6)) == both[1].sample(QUERIES, 4, Sampling(6))


def at_request(server, count, trouble):
    """Make trouble once, at a training sample."""
    lock, seen = threading.Lock(), []

    def before(path, body):
        with lock:
            seen.extend([path] * (body.get("max_tokens") == 5 and body["temperature"] == 1))
            is_it = len(seen) == count and not seen.append(path)
        if is_it:
            trouble()

    server.before = before


@pytest.mark.parametrize("trouble", ["stalls", "restarts", "forgets", "fails"])
def test_a_server_in_trouble_changes_nothing(trouble, serve, tiny_model, tmp_path, monkeypatch):
    server = serve("--dtype", "float32")
    calm = train(tiny_model, server, tmp_path / "calm", steps=3)[1]
    over, happened = threading.Event(), []

    def make():
        happened.append(trouble)
        if trouble == "stalls":
            monkeypatch.setattr(client, "STALL", 1.0)
            over.wait()
        elif trouble == "restarts":
            server.stop()
            time.sleep(0.3)
            server.start()
        elif trouble == "forgets":
            server.adapters.clear()
        else:
            raise Refusal(500, "EngineCore encountered an issue")

    at_request(server, 11, make)
    troubled = train(tiny_model, server, tmp_path / "troubled", steps=3)[1]
    over.set()
    assert happened
    weights = [adapter.read(run.path / "adapter") for run in (calm, troubled)]
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


def test_a_long_reply_isnt_a_stall_while_the_server_counts_tokens(serve, tiny_model, monkeypatch):
    server = serve()
    policy = load(tiny_model, server)
    monkeypatch.setattr(client, "STALL", 0.5)

    def slowly(path, body):
        server.tokens += 1
        time.sleep(1.5 * (path == "/v1/completions"))

    server.before, server.requests = slowly, []
    policy("Hello", 3)
    assert len(asked(server, "/v1/completions")) == 1 and asked(server, "/metrics")


def test_a_server_that_dies_loses_no_step_and_its_key_is_nowhere(
    serve, tiny_model, tmp_path, monkeypatch, capsys
):
    server = serve("--api-key", KEY)
    with pytest.raises(KitError, match=r"refuses the key.*VLLM_API_KEY"):
        load(tiny_model, server)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setattr(sampler, "PATIENCE", 0.5)

    def echo(path, body):
        raise Refusal(500, f"The request with Bearer {KEY} failed")

    policy, server.before = load(tiny_model, server), echo
    with pytest.raises(KitError, match=r"Bearer \[token removed\] failed"):
        policy("Hello")
    at_request(server, 26, server.stop)
    with pytest.raises(KitError, match="keeps its finished steps") as caught:
        train(tiny_model, server, tmp_path / "run")
    before = kit.Run(tmp_path / "run").metrics()
    assert [row["step"] for row in before] == [1, 2, 3]
    server.start()
    after = train(tiny_model, server, tmp_path / "run")[1].metrics()
    assert after[:3] == before and len(after) == 4
    said = "".join(capsys.readouterr()) + str(caught.value)
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in data for data in [said.encode(), *files])


@pytest.mark.parametrize(
    "url", [f"http://me:{KEY}@127.0.0.1:1", f"http://127.0.0.1:1?key={KEY}", KEY]
)
def test_an_address_with_a_key_in_it_is_refused_unquoted(url):
    with pytest.raises(KitError, match="plain address") as caught:
        kit.load_model(server=url)
    assert KEY not in str(caught.value)


def test_a_server_that_comes_back_with_another_model_is_refused(serve, tiny_model):
    server = serve()
    policy = load(tiny_model, server)
    server.flags.model = "another/model"
    with pytest.raises(KitError, match="now has another/model"):
        policy("Hello")


def test_only_a_killed_processs_adapter_is_cleared_away(serve, tiny_model):
    server = serve()
    live = load(tiny_model, server)
    live("Hello", 2)
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    left = Path(tempfile.mkdtemp(prefix=f"grpo-kit-adapter-{ended.pid}-"))
    kept = {**server.adapters, "theirs": f"/elsewhere/{left.name}"}
    server.adapters = kept | {"left": str(left)}
    load(tiny_model, server)
    assert server.adapters == kept and not left.exists()
