"""A judgement that failed is no score, in training and in evaluation."""

import pytest

import kit
from kit.rewards import Judge, outage
from kit.rubric import Rubric
from kit.runs import stages
from kit.types import KitError, Reply, Reward, Sample
from tests.rewards.test_judge import server  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Reward .* gave None")

SMALL = {"schedule": "smoke", "warm_start_steps": 0, "steps": 3, "groups": 2, "group_size": 4}
SMALL |= {"max_new_tokens": 2, "eval_episodes": 4, "validate_every": 0, "learning_rate": 0.05}


@pytest.fixture
def judge(server, monkeypatch):  # noqa: F811
    monkeypatch.setattr(outage, "PAUSES", (0.0, 0.0))
    judge = Judge("Is it good?", "m", url=server.url, retries=0)
    judge.server = server
    return judge


@pytest.fixture(scope="module")
def policy(tiny_model):
    return kit.load_model(tiny_model, backend="transformers")


def tidy(completion):
    return 1


def totals(rewards, *replies):
    samples = [Sample([{"role": "user", "content": "Hi."}], Reply(text)) for text in replies]
    return [mark.total for mark in Rubric(kit.Task(), rewards).mark(samples)]


@pytest.mark.parametrize("failure", [500, "I can't say."])
def test_a_reply_whose_judgement_failed_gets_no_total(judge, failure, capsys):
    def wrapped(prompts, completions):
        return judge(prompts, completions)

    judge.server.respond = lambda question: failure if '"odd' in question else "Score: 5"
    assert totals([judge, tidy], "plain", "odd") == [1.5, None]
    assert totals([wrapped, tidy], "plain", "odd") == [1.5, None]  # only "odd" is asked about
    assert totals([Reward(judge, 0), tidy], "plain", "odd") == [1, 1]
    assert "is down" not in capsys.readouterr().out


def test_a_short_outage_is_waited_out(judge, capsys):
    judge.server.respond = lambda question: 503 if len(judge.server.requests) < 4 else "Score: 5"
    assert totals([judge], "a", "b") == [0.5, 0.5]
    assert "is down (HTTP 503). Waiting" in capsys.readouterr().out


def test_a_long_outage_stops_the_run_with_its_steps_saved(judge, policy, tmp_path):
    task, run = kit.load_task("lookup"), kit.Run(tmp_path, **SMALL)

    def respond(question):
        is_down = len(run.metrics()) == 2 and not is_back
        return 503 if is_down else f"Score: {len(question) % 10}"

    judge.server.respond, is_back = respond, False
    with pytest.raises(KitError, match="`judge` is still down"):
        kit.grpo(policy, task, run, rewards=[judge])
    assert stages.steps_taken(tmp_path) == 2
    is_back = True
    kit.grpo(policy, task, run, rewards=[judge])
    assert [row["step"] for row in run.metrics()] == [1, 2, 3]


@pytest.mark.parametrize(
    ("failure", "said"), [(503, "still down"), ("Hmm.", "gave no mark to 4 of 4 replies")]
)
def test_no_evaluation_with_missing_marks_is_kept(judge, policy, tmp_path, failure, said):
    task, run = kit.load_task("lookup"), kit.Run(tmp_path, **SMALL)
    kit.grpo(policy, task, run, rewards=[lambda completion: len(completion)])
    judge.server.respond = lambda question: failure
    with pytest.raises(KitError, match=said):
        kit.evaluate(policy, task, run, rewards=[judge, tidy])
    assert not run.evaluations()
    judge.server.respond = lambda question: "Score: 7"
    assert kit.evaluate(policy, task, run).mean == pytest.approx(1.7)
