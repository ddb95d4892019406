import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import kit
from kit.rewards import Judge
from kit.rewards.scoring import score
from kit.types import KitError, Reply, Sample, Scripted

pytestmark = pytest.mark.filterwarnings("ignore:Reward .* gave None")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        answer = self.server.respond(body["messages"][0]["content"])
        if answer is None:
            return
        status = answer if isinstance(answer, int) else 200
        choice = answer if isinstance(answer, dict) else {"message": {"content": answer}}
        sent = {"choices": [choice]}
        if refused := [name for name in self.server.refuses if name in body]:
            status, sent = 400, {"error": {"message": f"Unsupported parameter: '{refused[0]}'"}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(sent).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.refuses = ()
        server.respond = lambda question: "Score: 9" if '"good' in question else "Score: 2"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def judged(judge, *replies, **trainer):
    prompt = [{"role": "user", "content": "What is the capital of France?"}]
    batch = [Sample(prompt, Reply(text), {"answer": "Paris"}) for text in replies]
    return score([judge], batch, **trainer).components["judge"]


def test_the_endpoint_gets_the_rubric_the_reply_and_the_key(server):
    judge = Judge("Is it sound?", "m", url=server.url, api_key="secret")
    assert judged(judge, "good", "bad") == [0.9, 0.2]
    path, authorization, body = server.requests[0]
    assert (path, authorization, body["model"]) == ("/v1/chat/completions", "Bearer secret", "m")
    assert all(part in body["messages"][0]["content"] for part in ("sound?", "France", "Paris"))
    assert "secret" not in repr(judge)


def test_requests_overlap_up_to_the_concurrency(server):
    together, room = threading.Barrier(3), threading.Semaphore(3)

    def respond(question):
        if not room.acquire(blocking=False):
            return 400
        together.wait(30)
        room.release()
        return "10"

    server.respond = respond
    assert judged(Judge("r", "m", url=server.url, concurrency=3), *"abcdef") == [1] * 6


def test_a_reply_is_judged_once_even_across_runs(server, tmp_path):
    for _ in range(2):
        judge = Judge("r", "m", url=server.url, api_key="secret", cache=tmp_path / "cache.db")
        assert judged(judge, "good", "good") + judged(judge, "good") == [0.9] * 3
    assert len(server.requests) == 1
    assert b"secret" not in (tmp_path / "cache.db").read_bytes()


def test_passing_failures_are_retried(server):
    answers = [429, None, "Score: 7/10"]
    server.respond = lambda question: answers.pop(0)
    judge = Judge("r", "m", url=server.url)
    assert (judged(judge, "a"), judge.failures) == ([0.7], {})


@pytest.mark.parametrize(
    ("answer", "reason", "requests"),
    [
        (500, "HTTP 500", 2),
        (400, "HTTP 400", 1),
        ("Hmm.", "no score in the verdict", 1),
        ({"message": {"content": None}}, "no score in the verdict", 1),
        ({"message": 7}, "the answer is not a chat completion", 1),
    ],
)
def test_a_failure_is_none_counted_and_not_cached(server, answer, reason, requests):
    server.respond = lambda question: answer if '"bad"' in question else "0"
    judge, logged = Judge("r", "m", url=server.url, retries=1), {}
    with pytest.warns(RuntimeWarning, match=reason):
        assert judged(judge, "bad", "other", log_metric=logged.__setitem__) == [None, 0]
    assert (judge.failures, logged) == ({reason: 1}, {"rewards/judge/failed": 0.5})
    assert len(server.requests) == requests + 1
    server.respond = lambda question: "5"
    assert judged(judge, "bad") == [0.5]


def test_a_reasoning_model_is_asked_without_the_settings_that_it_refuses(server):
    server.refuses = ("max_tokens", "temperature")
    judge = Judge("r", "m", url=server.url, max_new_tokens=900, retries=0)
    assert (judged(judge, "good") + judged(judge, "bad"), judge.failures) == ([0.9, 0.2], {})
    sent = [body for _, _, body in server.requests]
    assert (len(sent), sent[0]["temperature"], sent[-1]["max_completion_tokens"]) == (4, 0, 900)


def test_a_judge_that_runs_out_of_tokens_while_thinking_says_what_to_raise(server):
    server.respond = lambda question: {"message": {"content": None}, "finish_reason": "length"}
    with pytest.warns(RuntimeWarning, match="used its 32 tokens.*Raise max_new_tokens"):
        assert judged(Judge("r", "m", url=server.url), "a") == [None]
    assert len(server.requests) == 1


def test_no_key_is_sent_unless_one_was_given_and_half_an_emoji_is_judged(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-server")
    assert judged(Judge("r", "m", url=server.url), "good \ud83d") == [0.9]
    assert server.requests[0][1] is None


def test_a_cache_that_cant_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(KitError, match="as its cache"):
        Judge("r", Scripted(lambda env, rng: "1"), cache=tmp_path / "file" / "cache.db")


def test_a_silent_server_times_out(server):
    release = threading.Event()
    server.respond = lambda question: release.wait(30) and None
    judge = Judge("r", "m", url=server.url, timeout=0.2, retries=0)
    assert (judged(judge, "a"), judge.failures) == ([None], {"no answer in 0.2 s": 1})
    release.set()


@pytest.mark.parametrize(
    ("verdict", "scale", "expected"),
    [
        ("<think>Score: 1?</think>**Score:** 8", 10, 0.8),
        ('{"score": 4}', 5, 0.8),
        ("7 out of 10", 10, 0.7),
        ("Score: 11", 10, None),
        ("Score: 4/5", 10, None),
        ("3 steps are missing", 10, None),
        ("Yes, it does.", 1, 1),
        ("No.", 1, 0),
        ("Nothing to say", 1, None),
    ],
)
def test_a_verdict_counts_only_if_it_is_on_the_scale(verdict, scale, expected):
    assert judged(Judge("r", Scripted(lambda env, rng: verdict), scale=scale), "a") == [expected]


def test_local_judges_that_share_a_cache_keep_their_own_verdicts(tmp_path):
    for name, mark in (("mild", 9), ("harsh", 2)):
        sample = Scripted(lambda env, rng, mark=mark: f"Score: {mark}").sample
        model = SimpleNamespace(sample=sample, loaded=SimpleNamespace(name=name))
        assert judged(Judge("r", model, cache=tmp_path / "cache.db"), "a") == [mark / 10]


def test_a_models_name_needs_an_endpoint():
    with pytest.raises(KitError, match="url="):
        Judge("r", "some-model")


def test_a_real_small_model_gives_a_verdict():
    policy = kit.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", backend="transformers")
    judge = Judge("Does the reply match the reference answer?", policy, scale=1, max_new_tokens=3)
    assert (judged(judge, "Paris"), judge.failures) == ([1], {})
