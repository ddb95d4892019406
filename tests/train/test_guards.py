import pytest

import kit
from kit.bench.workload import noise
from kit.model import adapter
from kit.runs import checkpoints
from kit.types import KitError, Step


class Echo(kit.Task):
    credit, max_turns, max_new_tokens = "state", 1, 1

    def start(self, problem):
        return self

    def prompt(self):
        return "Hi"

    def step(self, reply):
        return Step(done=True)


def run_in(folder, **settings):
    return kit.Run(
        folder, **{"groups": 2, "group_size": 2, "validate_every": 0, "warmup_steps": 0} | settings
    )


def poison(policy, steps):
    """Make the gradient NaN in the given backward passes."""
    passes, real = iter(range(1, 1000)), policy.scorer.gradient

    def gradient(*arguments):
        found, total = real(*arguments)
        found[0] *= float("nan") if next(passes) in steps else 1
        return found, total

    policy.scorer.gradient = gradient


def test_a_non_finite_gradient_is_skipped(policy, tmp_path, capsys):
    poison(policy, {2})
    run = run_in(tmp_path, steps=4, save_every=1, keep_checkpoints=4, learning_rate=1e-2)
    kit.grpo(policy, Echo(), run, rewards=[noise])
    weights = [(f / checkpoints.WEIGHTS).read_bytes() for f in checkpoints.completed(tmp_path)]
    assert weights[0] == weights[1] != weights[2]
    assert all(weight.isfinite().all() for weight in adapter.read(tmp_path / "adapter").values())
    assert [("skipped" in row, "grad_norm" in row) for row in run.metrics()][:2] == [
        (False, True),
        (True, False),
    ]
    assert "step 2 had a non-finite gradient" in capsys.readouterr().out


def test_lasting_non_finite_gradients_stop_the_run(policy, tmp_path):
    poison(policy, range(2, 100))
    with pytest.raises(KitError, match="wasn't finite for 3 steps in a row, up to step 4"):
        kit.grpo(policy, Echo(), run_in(tmp_path, steps=9), rewards=[noise])


def test_only_tied_groups_stop_the_run_at_its_best_checkpoint_unless_guards_are_off(
    policy, tmp_path
):
    def fading(completions, trainer_state, **_):
        return noise(completions) if 0 < trainer_state.global_step < 4 else [0.0] * len(completions)

    settings = {"steps": 80, "validate_every": 2, "validation_episodes": 1}
    with pytest.raises(KitError, match=r"(?s)Training stopped.*tied.*hold step 2, the best"):
        kit.grpo(policy, Echo(), run_in(tmp_path, **settings), rewards=[fading])
    best = checkpoints.folder_of(tmp_path, 2) / checkpoints.WEIGHTS
    assert (tmp_path / "adapter" / checkpoints.WEIGHTS).read_bytes() == best.read_bytes()
    run = run_in(tmp_path, **settings, guards=False)
    kit.grpo(policy, Echo(), run, rewards=[fading])
    assert [row["step"] for row in run.metrics()] == list(range(1, 81))


def test_tied_groups_are_redrawn_up_to_the_limit(policy, tmp_path):
    run = run_in(tmp_path, steps=1, redraws=2)
    kit.grpo(policy, Echo(), run, rewards=[lambda completion: 0.0])
    assert run.metrics()[0]["groups/tied"] == 6


def test_rewards_can_log_and_report_to_reaches_trl(policy, tmp_path, monkeypatch):
    from transformers import TrainerCallback
    from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

    reported = []

    class Board(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            reported.append(logs)

    def logging(completions, log_metric, **_):
        log_metric("mine", 7.0)
        return noise(completions)

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "tensorboard", Board)
    run = run_in(tmp_path, steps=1, report_to="tensorboard")
    kit.grpo(policy, Echo(), run, rewards=[logging])
    (row,) = run.metrics()
    assert (reported[0]["reward"], reported[0]["mine"], row["mine"]) == (row["reward"], 7.0, 7.0)
    with pytest.raises(KitError, match="report_to"):
        kit.grpo(policy, Echo(), run_in(tmp_path / "b", report_to="nowhere"), rewards=[noise])


def test_an_edited_environment_is_named(policy, tmp_path):
    def version(pay):
        cell = {"kit": kit, "__name__": "__main__"}
        exec(
            "class Game:\n"
            "    def prompt(self): return 'Hi'\n"
            f"    def step(self, reply): return kit.Step({pay}, done=True)\n"
            "class Mine(kit.Task):\n"
            "    def start(self, problem): return Game()\n",
            cell,
        )
        return cell["Mine"]()

    kit.grpo(policy, version("len(reply)"), run_in(tmp_path, steps=1))
    kit.grpo(policy, version("len(reply)"), run_in(tmp_path, steps=2))
    with pytest.raises(KitError, match="the task's data or code was edited"):
        kit.grpo(policy, version("-len(reply)"), run_in(tmp_path, steps=3))


def test_training_on_drops_the_score_of_the_earlier_weights(policy, tmp_path):
    kit.grpo(policy, Echo(), run := run_in(tmp_path, steps=1), rewards=[noise])
    kit.evaluate(policy, Echo(), run, "base")
    kit.evaluate(policy, Echo(), run)
    assert list(run.evaluations()["differences"]) == ["grpo - base"]
    kit.grpo(policy, Echo(), run_in(tmp_path, steps=2), rewards=[noise])
    assert (list(run.evaluations()["policies"]), run.evaluations()["differences"]) == (["base"], {})


def test_a_reward_for_a_part_that_isnt_there_is_refused(policy, tmp_path):
    with pytest.raises(KitError, match="isn't a part of"):
        kit.grpo(policy, Echo(), run_in(tmp_path), rewards=[kit.Reward(noise, task="sums")])


def test_weights_outside_the_adapter_that_would_train_are_refused_first(policy, tmp_path):
    policy.model.get_input_embeddings().requires_grad_(True)
    with pytest.raises(KitError, match=r"embed_tokens\.weight isn't frozen"):
        kit.grpo(policy, Echo(), run := run_in(tmp_path, steps=1), rewards=[noise])
    assert not run.metrics()


def test_no_step_has_a_learning_rate_of_0(policy, tmp_path):
    for schedule in ("constant", "linear"):
        run = run_in(tmp_path / schedule, steps=6, warmup_steps=3, lr_schedule=schedule)
        kit.grpo(policy, Echo(), run, rewards=[lambda completion: len(completion)])
        rates = [row["learning_rate"] / run.config.learning_rate for row in run.metrics()]
        ending = [1, 1] if schedule == "constant" else [2 / 3, 1 / 3]
        assert rates == pytest.approx([0.25, 0.5, 0.75, 1, *ending])
