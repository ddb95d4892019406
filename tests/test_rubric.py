"""Success has one definition, and a missing score is never taken for a score."""

import pytest

import kit
from kit.config import Config
from kit.curriculum import Curriculum
from kit.evaluation.measure import measure, plan_of
from kit.rewards import exact, numeric
from kit.rubric import Rubric
from kit.types import KitError, Reply, Reward, Sample, Scripted

ROWS = [{"question": f"What is {n} + 7?", "answer": str(n + 7)} for n in range(60)]
OPEN = [{"prompt": f"Say something about {n}."} for n in range(60)]
RIGHT = Scripted(lambda env, rng: env.problem.data["answer"])
SMALL = {"schedule": "smoke", "warm_start_steps": 0, "max_new_tokens": 2, "eval_episodes": 4}


def stars(completion):
    return 5 if completion == "7" else 1


def one(completion):
    return 1


def successes(task, rewards, *replies, **columns):
    row = {**task.problem("train", 0, 0).data, **columns}
    marks = Rubric(task, rewards).mark([Sample([], Reply(reply), row) for reply in replies])
    return [mark.success for mark in marks]


def test_a_reward_alone_never_says_what_success_is():
    task = kit.load_task(OPEN, answer="")
    for rewards in ([stars], [one, stars], [stars, one]):
        assert successes(task, rewards, "7", "8") == [None, None]
    assert successes(task, [one, Reward(stars, 0.1, success=5)], "7", "8") == [True, False]
    assert successes(task, [stars], "7", solved=True) == [None]  # a table's column of that name


def test_an_answer_says_what_success_is_whatever_the_rewards_pay():
    task = kit.load_task(ROWS)
    assert successes(task, [one], "7.0", "8", answer="7") == [True, False]
    assert successes(task, [exact], "7.0", "7", answer="7") == [False, True]
    assert successes(task, [exact, numeric], "7.0", answer="7") == [True]
    assert successes(task, [Reward(one, success=1)], "8", answer="7") == [True]


def test_an_environment_that_mentions_only_its_successes_has_failures_too():
    def marked(*infos):
        samples = [Sample([], Reply(""), {"env_reward": 3, **info}) for info in infos]
        return [mark.success for mark in Rubric(kit.Task()).mark(samples)]

    assert marked({"solved": True}, {}) == [True, False] and marked({}, {}) == [None, None]


@pytest.mark.parametrize("bar", ["yes", float("nan"), stars])
def test_a_success_that_is_no_number_is_refused(bar):
    with pytest.raises(KitError, match="lowest score that counts"):
        Rubric(kit.Task(), [Reward(stars, success=bar)])


def test_with_success_unknown_nothing_is_called_right(tiny_model, tmp_path, capsys):
    policy, task = (
        kit.load_model(tiny_model, backend="transformers"),
        kit.load_task(OPEN, answer=""),
    )
    shape = {"steps": 6, "groups": 12, "group_size": 2, "patience": 9, "eval_best_of": 2}
    run = kit.Run(tmp_path, **SMALL | shape | {"schedule": "auto"})
    print(kit.audit(task, [one, stars], policy, run).measured)
    kit.evaluate(policy, task, run, "base", rewards=[one])
    kit.grpo(policy, task, run, rewards=[one])
    kit.evaluate(policy, task, run)
    print(kit.compare(run), kit.compare(run).changes(), kit.doctor(run.path))
    said, rows = capsys.readouterr().out.replace(str(tmp_path), ""), run.metrics()
    assert len(rows) == 6 and rows[-1]["groups/tied"] == 12
    assert not [key for key in rows[-1] if "success" in key or "solved" in key]
    assert not [word for word in ("right", "succe", "solved", "pass@", "fixed") if word in said]


def test_an_adaptive_curriculum_with_no_success_to_go_by_uses_every_level():
    curriculum = Curriculum(kit.load_task("lookup"), Config(levels=0, curriculum="adaptive"))
    curriculum.record(*curriculum.draw(1)[0], "used", None)
    levels = [problem.level for problem, _ in curriculum.draw(90)]
    assert min(map(levels.count, range(3))) > 20


def test_a_problem_that_no_reward_scores_is_left_out_and_not_counted_as_0():
    def unless(ending):
        def liking(completion):
            return None if completion.endswith(ending) else 0.7

        return [liking]

    task = kit.load_task(ROWS)
    whole = measure(RIGHT, task, plan := plan_of(task, Config()), unless("x"))
    ending = plan.problems(task)[1].data["answer"]
    partial = measure(RIGHT, task, plan, unless(ending))
    assert partial.unscored == [1] and partial.mean == pytest.approx(0.7)
    comparison = kit.compare(base=whole, grpo=partial)
    assert comparison.differences["grpo - base"]["mean"] == 0
    assert "on 11 problems" in comparison.conclusion and "1 more are left out" in repr(comparison)
    with pytest.raises(KitError, match="was None for all 12 test replies"):
        measure(RIGHT, task, plan, unless(""))


def test_a_score_too_large_to_square_is_named():
    with pytest.raises(KitError, match=r"`huge` returned 1e\+200, which is past"):
        successes(kit.load_task(ROWS), [Reward(lambda completion: 1e200, name="huge")], "7")
