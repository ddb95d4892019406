import json
import random
from pathlib import Path

import pytest

import kit
from kit.bench.learning import arms, curves, report, suite
from kit.bench.learning.curves import Curve, Point
from kit.bench.learning.stock import train_stock
from kit.config import Config
from kit.model import adapter
from kit.runs import stages
from tests.scripts import hard_levels, trials

FOLDER = Path("runs/learning/seed-0")


@pytest.fixture
def trained(monkeypatch):
    """Train arms in this process, and list them."""
    calls = []

    def call(function, **job):
        calls.append(job["arm"])
        return arms.train_arm(**json.loads(json.dumps(job)))

    monkeypatch.setattr(suite, "call", call)
    monkeypatch.setattr(arms, "default_backend", lambda: "transformers")
    return calls


def test_every_arm_trains_from_one_start_and_the_same_command_resumes(command, tiny_model, trained):
    def bench(more):
        quick = "--task guess --warm-start-steps 2 --eval-episodes 6 --groups 2 --group-size 4"
        return command("bench", "--learning", "--model", tiny_model, *f"{quick} {more}".split())

    code, output = bench("--minutes 0.005 --json")
    result = json.loads(output)
    assert code == 0 and trained == ["kit", "off", "trl"] and "table" in result["left_out"]
    assert Path(result["picture"]).read_bytes().startswith(b"\x89PNG")
    for name, arm in result["tasks"]["guess"]["arms"].items():
        (point,) = arm["points"]
        assert point["replies"] == point["steps"] * 2 * 4 * 2 and "threads" in arm["machine"]
        assert point["seconds"] <= 0.3 or (name != "trl" and point["steps"] > 0)
    runs = {name: kit.Run(FOLDER / "guess" / name) for name in ("start", "kit", "off")}
    assert len({stages.identity(run.path, "sft") for run in runs.values()}) == 1
    assert [run.config.exploration for run in runs.values()] == ["on", "on", "off"]
    assert runs["kit"].config.demonstrations == "format"

    assert "needs --table FILE" in bench("--minutes 0.005")[1] and len(trained) == 3
    before = runs["off"].metrics()
    assert bench("--minutes 0.01 --arm off")[0] == 0 and trained[3:] == ["off"]
    assert runs["off"].metrics()[: len(before)] == before
    assert [point.minutes for point in curves.read(runs["off"].path).points] == [0.005, 0.01]
    assert "another --out" in bench("--minutes 1 --learning-rate 0.1")[0] and len(trained) == 4


def test_replies_to_a_table_end_just_past_its_longest_label(command, tiny_model, trained):
    labels = ("no", "a much longer label")
    rows = (f"ticket {number},{labels[number % 2]}" for number in range(60))
    Path("tickets.csv").write_text("\n".join(["text,label", *rows]))
    quick = "--arm kit --minutes 0.001 --warm-start-steps 1 --eval-episodes 2 --group-size 2"
    words = f"--task table --table tickets.csv {quick}".split()
    assert command("bench", "--learning", "--model", tiny_model, *words)[0] == 0
    longest = kit.load_model(tiny_model, backend="transformers").renderer.encode(labels[1])
    assert kit.Run(FOLDER / "table" / "kit").config.max_new_tokens == len(longest) + 2


def test_a_trials_arm_trains_with_its_teacher(tiny_model, trained_run, trained, tmp_path, capsys):
    given = f"shift --teacher {trained_run} --model {tiny_model} --minutes 0.001"
    trials.main([str(tmp_path), *given.split(), "--arms", "alone", "shift-2-floor"])
    alone, taught = (kit.Run(tmp_path / "shift" / arm) for arm in ("alone", "shift-2-floor"))
    assert "teacher/term" in taught.metrics()[-1] and "teacher/term" not in alone.metrics()[-1]
    assert "| shift-2-floor | 0.001 | 1 |" in capsys.readouterr().out


def test_stock_trl_updates_the_model_and_a_step_that_overruns_is_cut_off(tiny_model, monkeypatch):
    class Noisy(kit.Task):
        credit, max_turns, max_new_tokens = "state", 1, 2

        def start(self, problem):
            return self

        def prompt(self):
            return "Hi"

        def step(self, reply):
            clock.append(10)  # each reply takes ten seconds
            return kit.Step(random.random(), done=True)

    clock, policy = [], kit.load_model(tiny_model, backend="transformers")
    monkeypatch.setattr("kit.bench.learning.stock.monotonic", lambda: sum(clock))
    policy.budget.tokens = 60  # so that a step takes several micro-batches
    config = Config(groups=1, group_size=4, warmup_steps=0)
    first, second, last = train_stock(policy, Noisy(), config, [0.5, 1, 1.5]).values()
    assert [(s.steps, s.seconds, s.replies) for s in (first, second, last)] == [
        (0, 0, 0),
        (1, 40, 4),
        (2, 80, 8),
    ]
    name = next(name for name in last.weights if "lora_B" in name)
    assert not second.weights[name].equal(last.weights[name])
    assert adapter.snapshot(policy.model)[name].equal(last.weights[name])


def curve(solved, machine="two cores"):
    """Make a curve from how many of 40 problems were solved after each number of minutes."""
    scores = {minutes: [1.0] * n + [0.0] * (40 - n) for minutes, n in solved.items()}
    return Curve(settings={}, points=[Point(s, machine, m, 60 * m) for m, s in scores.items()])


@pytest.mark.parametrize(
    ("own", "stock", "met", "says"),
    [
        (curve({1: 10, 2: 30, 4: 40}), 30, True, "10% of stock"),
        (curve({2: 10, 4: 20, 8: 40}), 30, False, "40% of stock"),
        (curve({4: 10, 20: 20}), 30, False, "not reached in 20 min"),
        (curve({1: 10, 2: 20}), 30, None, "wasn't scored at a fifth"),
        (curve({2: 10, 5: 40}), 30, None, "wasn't scored at a fifth"),
        (curve({1: 40}), 6, None, "isn't shown to have learned"),
        (curve({1: 40}, "a GPU"), 30, None, "machines differ"),
    ],
)
def test_the_kit_wins_only_on_time_and_against_a_rival_that_learned(own, stock, met, says):
    task = {"start": curve({0: 4}), "kit": own, "trl": curve({20: stock})}
    found = report.summary({"task": task})["task"]["against_stock"]
    assert found["met"] is met and says in found["says"]


def test_exploration_is_compared_with_off_after_equal_minutes():
    task = {"start": curve({0: 4}), "kit": curve({1: 10, 2: 40}), "off": curve({1: 30})}
    found = report.summary({"task": task})["task"]["exploration"]
    assert (found["met"], found["minutes"], found["gain"]["mean"]) == (False, 1, -0.5)
    for solved, met in ((30, True), (4, None)):  # a tie means little if neither learned
        task |= dict.fromkeys(("kit", "off"), curve({1: solved}))
        assert report.summary({"task": task})["task"]["exploration"]["met"] is met


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--minutes 5", "an option of `bench --learning`"),
        ("--learning --arm stock", "kit, off, trl"),
        ("--learning --task table", "--table FILE"),
        ("--learning --table nowhere.csv --task table", "nowhere.csv"),
        ("--learning --minutes 0", "no results"),
    ],
)
def test_a_mistake_is_refused_before_any_training(command, trained, arguments, message):
    assert message in command("bench", *arguments.split())[0] and not trained


def test_a_whole_episodes_reward_adds_what_the_policy_goes_on_to_gain():
    task = hard_levels.Hard([4])
    steps = [
        task.start(task.problem("train", 0, 0)).step(reply).info
        for reply in ("finalize", "promote hero")
    ]
    pay = hard_levels.whole_episode(task.baselines()["keywords"], task)
    stopped, went_on = pay([], [s["after"] for s in steps], [s["gain"] for s in steps], None)
    env, start = steps[1]["after"], task.start(task.problem("train", 0, 0))
    while not env.done:
        env.step(task.baselines()["keywords"].act(env, None))
    assert stopped == 0 and went_on == pytest.approx(env.report.quality - start.report.quality)


def test_the_arms_train_in_the_precision_that_is_given(command, tiny_model, trained):
    given = "--task lookup --arm kit --minutes 0.001 --eval-episodes 2 --groups 1 --precision bf16"
    assert command("bench", "--learning", "--model", tiny_model, *given.split())[0] == 0
    assert kit.Run(FOLDER / "lookup" / "kit").record.environment.precision == "bf16"


def test_a_folder_refuses_arms_once_the_machines_usual_precision_differs(
    command, tiny_model, trained, monkeypatch
):
    given = f"--model {tiny_model} --task lookup --minutes 0.001 --eval-episodes 2 --groups 1"
    assert command("bench", "--learning", *given.split(), "--arm", "kit")[0] == 0
    monkeypatch.setattr("kit.hardware.Hardware.precision", "bf16")
    assert (
        "'precision': 'fp32'" in command("bench", "--learning", *given.split(), "--arm", "off")[0]
    )
