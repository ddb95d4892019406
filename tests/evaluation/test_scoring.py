"""The held-out score is the user's reward, unless that only shapes the task's own."""

import pytest

import kit
from kit.config import Config
from kit.evaluation.measure import measure, plan_of
from kit.types import KitError, Reward, Scripted
from tests.commands import command  # noqa: F401

ROWS = [{"question": f"Name item {n}.", "answer": f"a{n} b"} for n in range(40)]
REORDERED = Scripted(lambda env, rng: " ".join(env.problem.data["answer"].split()[::-1]))
SMALL = {"schedule": "smoke", "warm_start_steps": 0, "steps": 1, "groups": 1, "group_size": 2}
SMALL |= {"max_new_tokens": 2, "eval_episodes": 3, "validate_every": 1, "validation_episodes": 2}


def same_words(completion, answer):
    return sorted(completion.split()) == sorted(answer.split())


def seven(completion):
    return 7 + len(completion) / 1000


@pytest.fixture(scope="module")
def policy(tiny_model):
    return kit.load_model(tiny_model, backend="transformers")


def test_an_equivalent_answer_scores_by_the_users_reward_with_accuracy_beside_it():
    task = kit.load_task(ROWS)
    by_argument = kit.evaluate(REORDERED, task, rewards=[same_words])
    by_task = kit.evaluate(REORDERED, kit.load_task(task, rewards=[same_words]))
    assert by_argument == by_task
    assert (by_task.mean, by_task.score_name) == (1, "reward (same_words)")
    assert by_task.task_score == {"accuracy": 0}
    assert "task's own accuracy" in repr(kit.compare(mine=by_task))
    with pytest.raises(KitError, match=r"a by accuracy, b by reward \(same_words\)"):
        kit.compare(a=kit.evaluate(REORDERED, task), b=by_task)


@pytest.mark.parametrize(("source", "name"), [("layout", "quality gain"), (ROWS, "accuracy")])
def test_a_light_reward_beside_the_tasks_own_leaves_its_score(source, name):
    task = kit.load_task(source)
    player = task.baselines().get("random", REORDERED)
    plan, shaped = plan_of(task, Config(eval_episodes=2)), [*task.rewards, Reward(seven, 0.05)]
    result = measure(player, task, plan, shaped)
    plain = measure(player, task, plan)
    assert (result.scores, result.score_name) == (plain.scores, name)
    assert result.rewards == {**plain.rewards, "seven": result.rewards["seven"]}
    assert result == measure(player, kit.load_task(source, rewards=shaped), plan)


def test_a_side_reward_makes_no_wrong_reply_a_success():
    rewards = [Reward(lambda completion: 1, 0.25, "tidy"), same_words, Reward(seven, 0)]
    wrong = Scripted(lambda env, rng: "no")
    result = kit.evaluate(wrong, kit.load_task(ROWS), rewards=rewards)
    assert result.score_name == "reward (0.25 × tidy + same_words)"
    assert (set(result.scores), set(result.successes)) == ({0.25}, {False})
    assert result.rewards == {"tidy": 1, "same_words": 0, "seven": pytest.approx(7.002)}


def test_each_part_of_a_mixture_keeps_its_own_kind_of_score():
    mine = kit.load_task(ROWS, rewards=[same_words])
    task = kit.load_task({"mine": mine, "plain": kit.load_task(ROWS)})
    player = Scripted(lambda part, rng: REORDERED.act(part.env, rng))
    scores = measure(player, task, plan_of(task, Config(eval_episodes=4))).scores
    assert scores == [1, 0, 1, 0]


def test_rewards_named_late_score_every_stage_and_validation(policy, tmp_path, capsys):
    task, run = kit.load_task(ROWS), kit.Run(tmp_path, **SMALL)
    assert kit.evaluate(policy, task, run, "base").score_name == "accuracy"
    kit.grpo(policy, task, run, rewards=[seven])
    assert int(run.metrics()[-1]["validation"]) == 7
    kit.evaluate(policy, task, kit.Run(tmp_path))
    assert "The score was accuracy and is now reward (seven)" in capsys.readouterr().out
    assert {int(result.mean) for result in kit.compare(run).policies.values()} == {7}

    run, policy.rewards_by_run = (
        kit.Run(tmp_path),
        {},
    )  # as in a new process, which doesn't have the function
    assert int(kit.evaluate(policy, task, run, "base").mean) == 7
    assert kit.evaluate(policy, task, kit.Run(tmp_path, eval_episodes=2)).score_name == "accuracy"
    assert "aren't at hand (seven)" in capsys.readouterr().out
    assert {result.score_name for result in kit.compare(run).policies.values()} == {"accuracy"}


def test_a_broken_reward_is_forgotten(policy, tmp_path):
    task, run = kit.load_task(ROWS), kit.Run(tmp_path, **SMALL)
    with pytest.raises(KitError, match="ZeroDivisionError"):
        kit.grpo(policy, task, run, rewards=[lambda completion: 1 / 0])
    assert kit.evaluate(policy, task, run, "base").score_name == "accuracy"


def test_the_eval_command_loads_the_rewards_that_training_was_given(command, tiny_model, tmp_path):  # noqa: F811
    (tmp_path / "mine.py").write_text("def seven(completion):\n    return 7\n")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    flags += ["--task=lookup", "--backend=transformers", f"--model={tiny_model}", "--out=run"]
    assert command("train", *flags, "--eval-episodes=0", "--reward=mine.py:seven")[0] == 0
    code, output = command("eval", "run", "--eval-episodes", 14, "--eval-best-of", 2)
    assert code == 0 and "reward (seven)" in output
    comparison = kit.compare("run")
    assert comparison.pass_at_k == {"base": {1: 0, 2: 0}, "grpo": {1: 0, 2: 0}}  # 7 is no success
    episodes = kit.Run("run").episodes("grpo")
    assert [episode["score"] for episode in episodes] == [7] * 14
    assert all(e["question"].endswith("in?") and e["answer"].isdigit() for e in episodes)


def test_editing_a_light_reward_drops_its_old_column_and_evaluates_nothing_again(policy, tmp_path):
    task, run = kit.load_task(ROWS), kit.Run(tmp_path, **SMALL)
    first, edited = Reward(lambda completion: 1, 0.1, "tidy"), Reward(seven, 0.1, "tidy")
    assert kit.evaluate(policy, task, run, rewards=[*task.rewards, first]).rewards["tidy"] == 1
    kit.grpo(policy, task, run, rewards=[*task.rewards, edited])
    assert int(kit.evaluate(policy, task, run).rewards["tidy"]) == 7
    assert kit.compare(run).policies["base"].rewards == {"accuracy": 0}


def test_a_part_with_fewer_levels_has_no_problem_played_twice():
    task = kit.load_task({"table": kit.load_task(ROWS), "lookup": kit.load_task("lookup")})
    problems = plan_of(task, Config(levels=0, eval_episodes=500)).problems(task)
    asked = [str(problem.data["prompt"]) for problem in problems]
    assert len(set(asked)) == len(asked) == 4 * task.parts["table"].size("test")
