"""The planner fills in what the user left open, and GRPO stops when it should."""

import random
import types
from pathlib import Path

import pytest

import kit
from kit import api
from kit.config import Config
from kit.model import adapter
from kit.runs import checkpoints, stages
from kit.runs.stopping import reason_to_stop
from kit.train.demonstrations import demonstrations
from kit.types import KitError

TEAMS = ("billing", "tech_support", "sales")
SIZED = {"steps": 1, "groups": 1, "group_size": 2, "max_new_tokens": 3, "eval_episodes": 0}


@pytest.fixture(scope="module")
def policy(tiny_model):
    return kit.load_model(tiny_model, backend="transformers", lora_rank=2)


def table(answer, column="answer", rows=300, **options):
    data = [{"text": f"Case {n}", column: answer(n)} for n in range(rows)]
    return kit.load_task(data, **options)


def tickets(**options):
    return table(lambda n: TEAMS[n % 3], "category", **options)


def planned(policy, task, folder, rewards=None, **settings):
    run = kit.Run(folder, **settings)
    kit.plan(policy, task, run, rewards=rewards)
    return run


def stages_of(run):
    return [row["stage"] for row in run.metrics()]


def test_labels_are_taught_and_the_plan_is_saved_with_its_reasons(policy, tmp_path, capsys):
    run = planned(policy, tickets(), tmp_path)
    config, printed = run.config, capsys.readouterr().out
    assert (config.demonstrations, config.max_new_tokens, config.eval_episodes) == (
        "expert",
        16,
        60,
    )
    assert config.warm_start_steps * config.warm_start_batch >= 2 * 225
    assert config.keep_best and config.patience and config.steps < 20
    assert "because the rows hold labels" in printed and "Time: about" in printed
    saved = run.info
    assert planned(policy, tickets(), tmp_path).config == config and run.info == saved
    assert capsys.readouterr().out == printed


def test_free_text_is_planned_by_its_part_marks(policy, tmp_path, capsys):
    run = planned(
        policy, kit.load_task(Path(__file__).parents[1] / "runs/saved/notes.csv"), tmp_path
    )
    printed = capsys.readouterr().out
    assert "its similarity to the true replies was" in printed and "tries right" not in printed
    assert run.config.demonstrations == "expert" and not run.config.imitation


def test_an_environment_of_short_rare_successes_gets_the_smoke_sizes(policy, tmp_path):
    config, smoke = planned(policy, kit.load_task("layout"), tmp_path).config, Config()
    names = ("demonstrations", "warm_start_steps", "warm_start_batch", "groups", "group_size")
    assert all(getattr(config, name) == getattr(smoke, name) for name in (*names, "learning_rate"))


def test_given_settings_win_even_when_the_plan_is_made_again(policy, tmp_path):
    stale = kit.Run(tmp_path)
    planned(policy, tickets(max_new_tokens=5), tmp_path, group_size=32, warm_start_steps=3)
    kit.plan(policy, tickets(max_new_tokens=5), stale)
    assert stale.config.warm_start_steps == 3
    config = planned(policy, tickets(max_new_tokens=5), tmp_path, steps=7).config
    assert (config.group_size, config.warm_start_steps, config.steps) == (32, 3, 7)
    assert (config.max_new_tokens, config.patience) == (0, 0)


def test_a_schedule_is_not_planned(policy, tmp_path):
    run = planned(policy, tickets(), tmp_path, schedule="smoke")
    assert run.config == Config(schedule="smoke") and run.record.plan is None


def test_final_answers_get_no_warm_start_and_no_signal_is_announced(policy, tmp_path, capsys):
    task, run = table(lambda n: 10**6 + n), kit.Run(tmp_path, **SIZED)
    kit.warm_start(policy, task, run)
    printed = capsys.readouterr().out
    assert "should keep its reasoning" in printed and "Warning: None of the" in printed
    kit.warm_start(policy, task, run)
    kit.grpo(policy, task, run)
    kit.warm_start(policy, task, run)
    assert stages_of(run) == ["grpo"] and "already done" not in capsys.readouterr().out


def test_a_warm_start_can_still_be_asked_for_after_none_ran(policy, tmp_path):
    task = table(str)
    kit.warm_start(policy, task, kit.Run(tmp_path, **SIZED))
    kit.warm_start(policy, task, run := kit.Run(tmp_path, warm_start_steps=2))
    assert stages_of(run) == ["sft", "sft"] and run.config.demonstrations == "expert"


def equation(completion, answer):
    return "+" in completion and completion.endswith(f"={answer}")


def brief(completion):
    return -len(completion)


@pytest.mark.parametrize(
    ("task", "reward", "column"),
    [(table(str, "target"), equation, "target"), (tickets(), brief, "category")],
)
def test_answers_that_the_rewards_dont_want_arent_taught(policy, tmp_path, task, reward, column):
    run = kit.Run(tmp_path, warm_start_steps=2, **SIZED)
    kit.warm_start(policy, task, run, rewards=[reward])
    assert not run.metrics() and f"pay for the text in `{column}`" in run.record.plan.text


@pytest.mark.filterwarnings("ignore:.*No answer")
@pytest.mark.parametrize("seed", range(3))
def test_rows_without_an_answer_are_passed_over(policy, seed):
    task = table(lambda n: "" if n % 10 else f"That makes {n} in all")
    shown = demonstrations(policy, task, Config(seed=seed, demonstrations="expert"), 12)
    pairs = [(episode.turns[0].reply.text, episode.problem.data["answer"]) for (episode,) in shown]
    assert len(pairs) == 12 and all(reply == answer for reply, answer in pairs)


def test_a_restart_plans_for_the_new_task_and_keeps_what_was_given(policy, tmp_path):
    kit.warm_start(policy, tickets(), kit.Run(tmp_path / "run", warm_start_steps=1, **SIZED))
    with pytest.raises(KitError, match="started differently"):
        planned(policy, kit.load_task("guess"), tmp_path / "run")
    config = planned(policy, kit.load_task("guess"), tmp_path / "run", on_change="restart").config
    assert (config.demonstrations, config.warm_start_steps, config.group_size) == ("format", 1, 2)


def test_a_warm_start_on_labels_uses_lora_plus_and_resumes_exactly(policy, tmp_path, monkeypatch):
    from kit.model import adapter
    from kit.train.stage_trainers import WarmStartTrainer

    def weights(folder, steps=6):
        run = kit.Run(tmp_path / folder, warm_start_steps=steps, **SIZED)
        kit.warm_start(policy, tickets(rows=24), run)
        return stages.identity(run.path, "sft")

    def step(*arguments, real=WarmStartTrainer.training_step):
        if len(kit.Run(tmp_path / "stopped").metrics()) == 4:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WarmStartTrainer, "training_step", step)
        weights("stopped")
    assert weights("stopped") == weights("whole")

    weights("one", steps=1)  # Adam's first step is as large as the rate, and B starts at 0
    moved = [w.abs().max() for name, w in adapter.snapshot(policy.model).items() if "_B" in name]
    assert float(max(moved)) == pytest.approx(5 * 7e-4, rel=0.01)


class Scripted(kit.Task):
    """Validation scores follow a script, by GRPO step."""

    max_turns, max_new_tokens = 1, 2
    rewards = (kit.Reward(lambda completion: sum(map(ord, completion)) % 7),)

    def __init__(self, scores):
        self.scores, self.validated = scores, 0

    def start(self, problem):
        return types.SimpleNamespace(prompt=lambda: "Hi", step=lambda reply: kit.Step(done=True))

    def score(self, episode):
        self.validated += episode.problem.split == "validation"
        return self.scores[min((self.validated - 1) // 10, len(self.scores) - 1)]


@pytest.mark.parametrize(("scores", "best"), [((0, 1, 3, 2), 2), ((5, 1), 0)])
def test_grpo_stops_early_and_keeps_the_best_even_if_that_is_its_start(
    policy, tmp_path, capsys, scores, best
):
    sizes = {"groups": 1, "group_size": 4, "validate_every": 1, "validation_episodes": 10}
    task, run = Scripted(scores), kit.Run(tmp_path, learning_rate=0.01, warmup_steps=0, **sizes)
    kit.grpo(policy, task, run)
    assert len(run.metrics()) == best + 3 and stages.reached(tmp_path, "grpo")
    kept = checkpoints.folder_of(tmp_path, best) if best else stages.warm_start_folder(tmp_path)
    for weights in (adapter.read(tmp_path / "adapter"), adapter.snapshot(policy.model)):
        assert all(weights[name].equal(w) for name, w in adapter.read(kept).items())
    kit.grpo(policy, task, kit.Run(tmp_path))
    assert len(run.metrics()) == best + 3 and "Give `steps` to go on" in capsys.readouterr().out
    kit.grpo(policy, task, kit.Run(tmp_path, steps=7))
    assert len(run.metrics()) == 7


def test_a_budget_ends_training_and_a_larger_one_resumes_it(tiny_model, tmp_path):
    def train(minutes):
        run = kit.Run(tmp_path, minutes=minutes, warm_start_steps=3, **SIZED | {"steps": 3})
        api.train(tickets(), run, model=str(tiny_model), backend="transformers")
        return stages_of(run)

    assert train(1e-6) == train(1e-6) == ["sft", "grpo"]
    assert train(100.0) == ["sft"] * 3 + ["grpo"] * 3


def test_grpo_stops_when_its_groups_are_solved_and_never_without_patience():
    rng = random.Random(0)
    for _ in range(50):
        solved = [rng.choice((3, 6, 6, 6, 6)) for _ in range(12)]
        rows = [
            {"stage": "grpo", "groups/solved": n, "groups/used": 6 - n, "groups/dead": 0}
            for n in solved
        ]
        assert bool(reason_to_stop(Config(patience=3), None, rows)) == (solved[4:].count(3) < 2)
        assert not reason_to_stop(Config(), None, rows)
        assert not reason_to_stop(Config(patience=3), None, rows[:7])


def test_the_reply_limit_leaves_room_for_long_true_replies(tiny_model, tmp_path):
    policy, essay = kit.load_model(tiny_model, backend="transformers"), "this is a word " * 100
    task = kit.load_task([{"question": f"Write essay {n}.", "answer": essay} for n in range(10)])
    run = kit.Run(tmp_path, steps=1, groups=1, group_size=2, warm_start_steps=1)
    kit.plan(policy, task, run)
    needed = len(policy.renderer.encode(essay.strip()))
    assert policy.loaded.max_length // 4 < needed < run.config.max_new_tokens
