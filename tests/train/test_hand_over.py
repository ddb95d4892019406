"""A warm start on true replies goes on while it pays, and then makes way for GRPO."""

import pytest

import kit
from kit.config import Config
from kit.evaluation.results import Evaluation
from kit.runs import stages
from kit.runs.stopping import warm_start_end
from kit.train.planning import planner
from kit.train.planning.speed import Speed
from kit.train.validation import Validator

SMALL = {"steps": 1, "groups": 1, "group_size": 2, "max_new_tokens": 3, "eval_episodes": 0}
SMALL |= {"warm_start_batch": 1, "warm_start_validate_every": 4}


@pytest.fixture(scope="module")
def policy(tiny_model):
    return kit.load_model(tiny_model, backend="transformers", lora_rank=2)


def table(rows=200):
    return kit.load_task([{"text": f"Case {n}", "answer": {"n": str(n)}} for n in range(rows)])


def scripted(monkeypatch, scores, stop_at=None):
    def measure(self, step):
        if step == stop_at:
            raise KeyboardInterrupt
        return Evaluation([scores[min(step // 4, len(scores)) - 1]], successes=[True])

    monkeypatch.setattr(Validator, "measure", measure)


def rows_of(scores, successes=1, step_time=1.0):
    return [
        {"stage": "sft", "step": 10 * n, "step_time": step_time, "validation": score}
        | {"validation/successes": successes}
        for n, score in enumerate(scores, 1)
    ]


@pytest.mark.parametrize(
    ("scores", "successes", "end"),
    [
        ((0.1, 0.2, 0.3), 1, 100),
        ((0.3, 0.2, 0.4, 0.3), 1, 100),
        ((0.3, 0.2, 0.3), 1, 35),
        ((-5, -6, -7), 0, 35),
        ((1, 1, 1), 9, 35),
        ((0, 0, 0, 0), 0, 100),  # GRPO would have nothing to work on yet
    ],
)
def test_it_ends_soon_after_two_validations_with_no_gain(scores, successes, end):
    config = Config(warm_start_steps=100, warm_start_validate_every=10)
    assert warm_start_end(config, None, rows_of(scores, successes)) == end
    assert warm_start_end(Config(warm_start_steps=100), None, rows_of(scores, successes)) == 100


def test_a_slow_machine_ends_within_the_budget():
    rows = [{"stage": "sft", "step": n, "step_time": 2.0} for n in range(1, 21)]
    assert warm_start_end(Config(warm_start_steps=100, minutes=1), None, rows) == 30
    assert warm_start_end(Config(warm_start_steps=100, minutes=9), None, rows) == 100


def test_a_stalled_warm_start_winds_down_and_resumes_exactly(policy, tmp_path, monkeypatch, capsys):
    scores = (0.1, 0.5, 0.4, 0.5)
    scripted(monkeypatch, scores, stop_at=16)
    with pytest.raises(KeyboardInterrupt):
        kit.warm_start(policy, table(), kit.Run(tmp_path / "stopped", minutes=60, **SMALL))
    scripted(monkeypatch, scores)
    for name in ("stopped", "whole"):
        kit.warm_start(policy, table(), run := kit.Run(tmp_path / name, minutes=60, **SMALL))
        assert [row["validation"] for row in run.metrics() if "validation" in row] == [*scores]
    assert stages.identity(tmp_path / "stopped", "sft") == stages.identity(run.path, "sft")
    assert "no longer raised the validation score" in capsys.readouterr().out
    rates = [row["learning_rate"] for row in run.metrics()]
    assert len(rates) == 18 < run.config.warm_start_steps
    assert rates[-1] < rates[-2] < rates[-3] / 5

    kit.warm_start(policy, table(), kit.Run(run.path, minutes=600, **SMALL))
    assert len(run.metrics()) == 18, "more time is no reason to teach what no longer pays"
    assert not kit.Run(run.path, warm_start_steps=1000).config.warm_start_validate_every


def brief(completion):
    return -len(completion) / 100


def planned(policy, folder, monkeypatch, minutes, *rewards):
    monkeypatch.setattr(planner, "speed_of", lambda *_: Speed(1.0, 0.001, 0.001))
    task, run = table(5000), kit.Run(folder, minutes=minutes, eval_episodes=2)
    kit.plan(policy, task, run, rewards=[*task.rewards, *rewards])
    seconds = run.record.plan.seconds
    assert sum(seconds.values()) <= 60 * minutes + 2
    return task, run, seconds.get("GRPO", 0) / (60 * minutes)


def test_true_replies_get_a_budget_first_but_leave_time_for_other_rewards(
    policy, tmp_path, monkeypatch
):
    _, run, share = planned(policy, tmp_path / "answers", monkeypatch, 30)
    assert 0 < share < 0.05 and run.config.warm_start_validate_every == 100
    assert run.config.steps > 100, "GRPO may inherit the time of a warm start that stalls"
    assert 0.2 < planned(policy, tmp_path / "brief", monkeypatch, 3, brief)[2] < 0.31


def test_a_budget_too_short_to_finish_teaching_has_no_grpo(policy, tmp_path, monkeypatch, capsys):
    task, run, _ = planned(policy, tmp_path, monkeypatch, 0.3)
    assert "GRPO: There is none, because true replies teach more" in capsys.readouterr().out
    kit.warm_start(policy, task, run)
    kit.grpo(policy, task, run)
    kit.evaluate(policy, task, run, "grpo")
    assert "grpo" not in kit.compare(run).policies and stages.latest(run.path) == "sft"
    kit.grpo(policy, task, kit.Run(tmp_path, steps=1))
    assert stages.steps_taken(run.path) == 1
