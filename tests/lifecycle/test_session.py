"""However a run is stopped, edited, restarted and resumed, it ends as one that never was."""

import json
import os
import random
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import kit
from kit.model import adapter
from kit.runs import stages
from kit.types import KitError

SETTINGS = {
    "schedule": "smoke",
    "seed": 0,
    "demonstrations": "expert",
    "warm_start_steps": 3,
    "warm_start_learning_rate": 1e-2,
    "steps": 4,
    "groups": 2,
    "group_size": 4,
    "max_new_tokens": 3,
    "learning_rate": 1e-2,
    "eval_episodes": 3,
    "validate_every": 2,
    "validation_episodes": 3,
    "keep_best": True,
    "save_every": 3,
    "guards": False,
}
RECIPES = [(2.0, {}), (3.0, {}), (2.0, {"learning_rate": 3e-2}), (2.0, {"seed": 1})]
ROWS = [{"text": f"Note {n}", "label": ["now", "later"][n % 2]} for n in range(80)]


def letters(completion):
    return sum(map(ord, completion)) % 11


def cells(policy, folder, weight=2.0, settings=(), on_change="restart"):
    """The cells of the quickstart notebook that use the run."""
    task, run = (
        kit.load_task(ROWS),
        kit.Run(folder, on_change=on_change, **SETTINGS | dict(settings)),
    )
    given = {"rewards": [*task.rewards, kit.Reward(letters, weight)]}
    return [
        lambda: kit.evaluate(policy, task, run, "base", **given),
        lambda: (
            kit.warm_start(policy, task, run, **given),
            kit.evaluate(policy, task, run, "sft"),
        ),
        lambda: (kit.grpo(policy, task, run, **given), kit.evaluate(policy, task, run, "grpo")),
    ]


def run_all(some):
    return [cell() for cell in some]


def outcome(folder):
    run, timed = kit.Run(folder), ("step_time", "tokens_per_second")
    rows = [{key: value for key, value in row.items() if key not in timed} for row in run.metrics()]
    scores = {name: result["scores"] for name, result in run.evaluations()["policies"].items()}
    return rows, run.samples(), scores, [stages.identity(folder, s) for s in ("sft", "grpo")]


@pytest.fixture(scope="module")
def policy(tiny_model):
    return kit.load_model(tiny_model, backend="transformers", lora_rank=2)


@pytest.fixture(scope="module")
def unbroken(policy, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("unbroken") for _ in RECIPES]
    for folder, recipe in zip(folders, RECIPES, strict=True):
        run_all(cells(policy, folder, *recipe))
    return [outcome(folder) for folder in folders]


@contextmanager
def stopped_after(policy, ticks):
    """Press the stop button at some write, move or pass through the model."""
    left = iter(range(ticks, -(10**6), -1))

    def counted(real):
        def call(*args, **kwargs):
            if next(left) == 0:
                signal.raise_signal(signal.SIGINT)
            return real(*args, **kwargs)

        return call

    places = [
        (os, "fsync"),
        (Path, "rename"),
        (policy.engine, "generate"),
        (policy.engine, "scores"),
    ]
    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        for owner, name in places:
            patch.setattr(owner, name, counted(getattr(owner, name)))
        yield


@pytest.mark.parametrize("seed", range(int(os.environ.get("KIT_SEEDS", 8))))
def test_stops_edits_and_restarts_in_any_order_end_as_the_unbroken_run(
    policy, unbroken, tmp_path, seed
):
    rng, folder, recipe = random.Random(seed), tmp_path / "run", 0
    run_all(cells(policy, folder, *RECIPES[recipe]))
    for _ in range(6):
        recipe = rng.randrange(len(RECIPES)) if rng.random() < 0.5 else recipe
        with stopped_after(policy, rng.randrange(rng.choice([15, 100]))):
            run_all(cells(policy, folder, *RECIPES[recipe])[rng.choice([0, 2]) :])
    run_all(cells(policy, folder, *RECIPES[recipe])[2:])
    assert outcome(folder) == unbroken[recipe]
    if recipe:
        assert outcome(tmp_path / "run-old1") == unbroken[0]


def test_a_changed_weight_is_noticed_in_the_first_cell_and_spoils_no_score(policy, tmp_path):
    folder = tmp_path / "run"
    old = run_all(cells(policy, folder))[0]
    scores = (folder / "eval.json").read_bytes()
    first, second, _ = cells(policy, folder, weight=3.0, on_change="ask")
    assert first().mean == pytest.approx(1.5 * old.mean)
    with pytest.raises(KitError, match=r"had weight 2.0 and now has 3.0"):
        second()
    cells(policy, folder, weight=3.0)[0]()
    assert (tmp_path / "run-old1/eval.json").read_bytes() == scores
    assert not kit.Run(folder).metrics() and "grpo" not in kit.compare(folder).policies


def test_a_run_without_a_warm_start_has_no_sft_score(policy, tmp_path):
    run_all(cells(policy, tmp_path, settings={"warm_start_steps": 0}))
    assert list(kit.compare(tmp_path).policies) == ["base", "grpo", "commonest"]


def test_a_stop_in_the_last_validation_keeps_the_best_weights_all_the_same(policy, tmp_path):
    stops = [KeyboardInterrupt]

    def falling(completion, prompt):
        steps = len(run.metrics())
        if prompt in held_back and steps == 3 and stops:
            raise stops.pop()
        return -steps if prompt in held_back else letters(completion)

    task, run = kit.load_task(ROWS), kit.Run(tmp_path, **SETTINGS)
    held_back = {task.problem("validation", 0, i).data["prompt"] for i in range(3)}
    with pytest.raises(KeyboardInterrupt):
        kit.grpo(policy, task, run, rewards=[falling])
    kit.grpo(policy, task, run, rewards=[falling])
    state = json.loads((tmp_path / "adapter/state.json").read_text())
    assert (state["step"], state["last_step"], run.metrics()[-1]["best_step"]) == (0, 4, 0)


def taught(folder):
    return [row for row in kit.Run(folder).metrics() if row["stage"] == "sft"]


def test_more_steps_go_on_from_a_finished_warm_start_and_the_old_one_is_kept(policy, tmp_path):
    folder = tmp_path / "run"
    run_all(cells(policy, folder)[:2])
    before, weights = taught(folder), stages.identity(folder, "sft")
    run_all(cells(policy, folder, settings={"warm_start_steps": 5}, on_change="ask"))
    after = taught(folder)
    assert after[:3] == before and [row["learning_rate"] for row in after[3:]] == [1e-2, 5e-3]
    assert after[3]["loss"] < before[0]["loss"]
    assert (
        stages.identity(tmp_path / "run-old1", "sft") == weights != stages.identity(folder, "sft")
    )

    with pytest.raises(KitError, match="warm_start_steps was 5 and is now 6"):  # GRPO rests on it
        run_all(cells(policy, folder, settings={"warm_start_steps": 6}, on_change="ask"))
    run_all(cells(policy, folder, settings={"warm_start_steps": 6}, on_change="continue")[2:])
    assert [row["step"] for row in kit.Run(folder).metrics()] == [1, 2, 3, 4, 5, 6, 1, 2, 3, 4]


SMALL = {"groups": 1, "group_size": 2, "eval_episodes": 0}


@pytest.mark.parametrize(("rows", "more"), [(80, {}), (40, {"minutes": 0})], ids=["rows", "time"])
def test_more_rows_or_minutes_teach_more(policy, tmp_path, rows, more):
    def train(rows, **settings):
        task, run = kit.load_task(ROWS[:rows]), kit.Run(tmp_path / "run", **SMALL | settings)
        kit.warm_start(policy, task, run)
        kit.grpo(policy, task, run)
        return len(taught(run.path))

    first = train(40, minutes=0.001 if more else 0)
    second = train(rows, on_change="continue", **more)
    assert first < second == train(rows) and not (tmp_path / "run-old2").exists()


def test_more_minutes_give_a_planned_run_more_steps(policy, tmp_path):
    def steps(minutes):
        run = kit.Run(tmp_path, minutes=minutes, warm_start_steps=0, max_new_tokens=2, **SMALL)
        kit.plan(policy, task, run, rewards=[letters])
        return run

    task = kit.load_task("lookup")
    kit.grpo(policy, task, steps(0.001), rewards=[letters])
    assert len(steps(0.001).metrics()) == steps(0.001).config.steps == 1 < steps(5).config.steps


def test_a_plan_allows_for_slow_rewards_and_for_the_best_of_n(policy, tmp_path):
    def slow(completion):
        time.sleep(0.02)
        return letters(completion)

    def seconds(folder, **settings):
        sizes = {"steps": 10, "groups": 2, "group_size": 4, "eval_episodes": 14, "minutes": 9}
        run = kit.Run(tmp_path / folder, warm_start_steps=0, **sizes | settings)
        kit.plan(policy, kit.load_task("lookup"), run, rewards=[slow])
        return run.record.plan.seconds

    assert seconds("one")["GRPO"] >= 0.02 * 10 * 8
    assert seconds("many", eval_best_of=50)["evaluation"] >= 0.02 * 2 * 14 * 50


def test_another_reply_format_is_a_change(policy, tmp_path):
    kit.warm_start(policy, kit.load_task(ROWS), kit.Run(tmp_path, **SETTINGS))
    with pytest.raises(KitError, match="task reply was '' and is now '<a>"):
        kit.warm_start(policy, kit.load_task(ROWS, reply="<a>{answer}</a>"), kit.Run(tmp_path))


def test_a_run_that_ends_with_its_warm_start_is_exported_and_has_no_grpo_score(policy, tmp_path):
    task, run = kit.load_task(ROWS), kit.Run(tmp_path / "run", **SETTINGS)
    kit.warm_start(policy, task, run)
    kit.publish_model(run, folder=tmp_path / "model")
    exported, taught = map(adapter.read, (tmp_path / "model", stages.warm_start_folder(run.path)))
    assert all(weight.equal(taught[name]) for name, weight in exported.items())
    with pytest.raises(KitError, match="no whole grpo weights"):
        kit.evaluate(policy, task, run, "grpo")
