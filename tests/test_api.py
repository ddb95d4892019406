"""A figure belongs to what made it, and no stage loses the work of an earlier one."""

import shutil
import sys
import types

import pytest
from safetensors.torch import load_file, save_file

import kit
from kit.runs import checkpoints, drive, stages
from kit.types import KitError, Reward
from tests.commands import command  # noqa: F401

SMALL = {
    "warm_start_steps": 0,
    "steps": 1,
    "groups": 1,
    "group_size": 4,
    "warmup_steps": 0,
    "max_new_tokens": 2,
    "eval_episodes": 6,
    "validate_every": 0,
    "learning_rate": 0.05,
}


@pytest.fixture(scope="module")
def policy(tiny_model):
    return kit.load_model(tiny_model, backend="transformers")


@pytest.fixture
def knobs():
    """What a user may edit where no hash of the task's own code can see it."""
    return types.SimpleNamespace(reward=0, data=0, environment=0, stop=False)


@pytest.fixture
def task(knobs):
    def pay(completion, bonus, env_reward):
        if knobs.stop:
            raise KeyboardInterrupt
        return sum(map(ord, completion)) % 7 + bonus + env_reward + knobs.reward

    class Game(kit.Task):
        levels, max_turns, rewards = 2, 1, (Reward(pay),)

        def problem(self, split, level, index):
            late = split == "test" and index == 5  # no probe plays this one
            return kit.Problem(split, level, index, {"bonus": knobs.data * late})

        def start(self, problem):
            return types.SimpleNamespace(
                prompt=lambda: f"Say {problem.index}.",
                step=lambda reply: kit.Step(knobs.environment, True),
            )

    return Game()


def trained(policy, task, folder, **settings):
    run = kit.Run(folder, **SMALL | settings)
    kit.evaluate(policy, task, run, "base")
    kit.warm_start(policy, task, run)
    kit.grpo(policy, task, run)
    kit.evaluate(policy, task, run, "grpo")
    return run


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("edited", "gain"), [("reward", 60), ("environment", 60), ("data", 10)])
def test_an_edit_has_every_stage_evaluated_again(policy, task, knobs, tmp_path, edited, gain):
    run = kit.Run(tmp_path, on_change="continue", **SMALL | {"learning_rate": 0})
    before = kit.evaluate(policy, task, run, "base")
    setattr(knobs, edited, 10)
    kit.grpo(policy, task, run)
    kit.evaluate(policy, task, run, "grpo")
    base, grpo = kit.compare(run).policies.values()
    assert base.scores == grpo.scores and sum(base.scores) == sum(before.scores) + gain
    assert [episode["score"] for episode in run.episodes("base")] == base.scores


def test_results_from_before_and_after_an_edit_cant_be_compared(policy, task, knobs):
    before = kit.evaluate(policy, task)
    assert kit.compare(a=before, b=kit.evaluate(policy, task)).differences["b - a"]["mean"] == 0
    knobs.reward = 1
    with pytest.raises(KitError, match="same"):
        kit.compare(a=before, b=kit.evaluate(policy, task))


def test_a_hidden_edit_stops_training_and_later_weights_hide_results(policy, task, knobs, tmp_path):
    trained(policy, task, tmp_path)
    run = kit.Run(tmp_path, steps=2)
    knobs.reward = 1
    with pytest.raises(KitError, match="reward `pay` was edited"):
        kit.grpo(policy, task, run)
    assert run.episodes("grpo")
    knobs.reward = 0
    kit.grpo(policy, task, run)
    assert list(kit.compare(run).policies) == ["base"] and not run.evaluations()["differences"]
    assert run.episodes("base") and not run.episodes("grpo")


def test_more_levels_leave_a_finished_run_alone_until_it_has_more_steps(policy, task, tmp_path):
    trained(policy, task, tmp_path)
    finished = files_in(tmp_path)
    trained(policy, task, tmp_path, levels=2, on_change="continue")
    assert files_in(tmp_path) == finished
    run = trained(policy, task, tmp_path, levels=2, steps=2, on_change="continue")
    assert run.evaluations()["levels"] == [0, 1] and len(kit.compare(run).policies) == 2


@pytest.mark.parametrize("deleted", ["checkpoints", "checkpoints/step-000002"])
def test_an_adapter_outlives_its_checkpoints(policy, task, tmp_path, deleted):
    trained(policy, task, tmp_path, steps=2)
    shutil.rmtree(tmp_path / deleted)
    kept, weights = files_in(tmp_path), stages.identity(tmp_path, "grpo")
    trained(policy, task, tmp_path, steps=2)
    assert files_in(tmp_path) == kept
    if deleted == "checkpoints":
        with pytest.raises(KitError, match="warm start"):
            trained(policy, task, tmp_path, steps=3)
        assert stages.identity(tmp_path, "grpo") == weights
    else:
        run = trained(policy, task, tmp_path, steps=3, learning_rate=0, on_change="continue")
        assert [row["step"] for row in run.metrics()] == [1, 2, 3]
        assert checkpoints.state_of(tmp_path / "adapter")["step"] == 3
        assert stages.identity(tmp_path, "grpo") == weights


@pytest.mark.parametrize("saved", [True, False])
def test_the_stop_button_in_evaluation_shows_no_traceback(policy, task, knobs, tmp_path, saved):
    knobs.stop = True
    with pytest.raises(KeyboardInterrupt) as stopped:
        kit.evaluate(policy, task, kit.Run(tmp_path, **SMALL) if saved else None)
    assert stopped.value._render_traceback_()[0].startswith("Stopped.")


@pytest.mark.filterwarnings("ignore:.*Prompts of over")
def test_an_overlong_prompt_is_refused_before_any_step(policy, tmp_path):
    rows = [{"question": f"What is {n} + 7?", "answer": n + 7} for n in range(60)]
    task = kit.load_task([*rows, {"question": "qz " * 3000, "answer": 1}])
    run = kit.Run(tmp_path, **SMALL | {"warm_start_steps": 1, "eval_episodes": 64})
    with pytest.raises(KitError, match=r"doesn't fit the model.*qz qz.*max_prompt_chars"):
        kit.warm_start(policy, task, run)
    assert not run.metrics()


def test_drive_is_flushed_when_training_ends(policy, task, tmp_path, monkeypatch):
    (tmp_path / "MyDrive").mkdir()
    monkeypatch.setattr(drive, "MOUNT", tmp_path)
    run, calls = kit.Run("a", drive=True, **SMALL), []
    colab = types.SimpleNamespace(
        flush_and_unmount=lambda: calls.append(stages.result_is_current(run.path)),
        mount=calls.append,
    )
    monkeypatch.setitem(sys.modules, "google.colab.drive", colab)
    kit.warm_start(policy, task, run)
    kit.grpo(policy, task, run)
    assert calls == [True, str(tmp_path)]


def test_a_run_follows_its_data_and_model_and_keeps_how_it_loaded(command, tiny_model, tmp_path):  # noqa: F811
    rows = "".join(f"{n},{n + 7}\n" for n in range(20))
    (tmp_path / "sums.csv").write_text(f"number,total\n{rows}")
    shutil.copytree(tiny_model, "model")
    first = "--task sums.csv --prompt number --answer total --model model --backend transformers"
    sizes = "--steps 1 --warm-start-steps 0 --group-size 2 --max-new-tokens 2 --eval-episodes 2"
    assert command("train", *f"{first} {sizes} --lora-rank 2 --out run".split())[0] == 0

    shutil.move("sums.csv", "moved.csv")
    shutil.move("model", "elsewhere")
    assert "--task" in command("train", "--out", "run")[0]
    assert "--model" in command("eval", "run")[0]
    code, output = command("eval", "run", "--task", "moved.csv", "--model", "elsewhere")
    assert code == 0 and "again" not in output
    assert command("train", "--out", "run", "--steps", 2)[0] == 0
    record = kit.Run("run").record
    assert (record.environment.backend, record.model.lora_rank) == ("transformers", 2)
    assert record.changes == []

    weights = "elsewhere/model.safetensors"
    other = {name: tensor * 2 for name, tensor in load_file(weights).items()}
    save_file(other, "other.safetensors", metadata={"format": "pt"})
    shutil.move("other.safetensors", weights)
    assert "has other weights" in command("eval", "run")[0]
