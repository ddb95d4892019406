import itertools
import random
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest

import kit
from kit.config import Config
from kit.evaluation.aids import aids_of
from kit.evaluation.measure import measure, plan_of
from kit.evaluation.replays import IN_FULL
from kit.evaluation.results import Evaluation
from kit.runs import checkpoints
from kit.runs.record import Change, RunRecord, TeacherRecord
from kit.types import KitError, Scripted

SAVED = Path(__file__).parents[1] / "runs" / "saved"
LABELS = ("card", "cash", "fees")
TASK = kit.load_task([{"question": f"Ticket {n}", "answer": LABELS[n % 3]} for n in range(150)])
TASK.answer_labels = LABELS
ANSWERS = [problem.data["answer"] for problem in plan_of(TASK, Config()).problems(TASK)]


def replying(**replies):
    return kit.evaluate(Scripted(lambda env, rng: replies[env.problem.data["answer"]]), TASK)


def test_fixed_and_broken_problems_show_both_replies_as_text():
    before = replying(card="<b>no</b>\x1b[2J\ud83d", cash="cash", fees="fees")
    comparison = kit.compare(base=before, grpo=replying(card="card", cash="fees", fees="fees"))
    changes = comparison.changes(limit=1)
    assert [c.number for c in changes.fixed] == [n for n, a in enumerate(ANSWERS, 1) if a == "card"]
    assert {(c.answer, c.before, c.after) for c in changes.broke} == {("cash", "cash", "fees")}
    assert f"fixed {ANSWERS.count('card')} and broke {ANSWERS.count('cash')}" in repr(comparison)
    (line,) = [line for line in repr(changes).splitlines() if "<b>no</b>" in line]
    assert line.split() == ["<b>no</b>?[2J?", "|", "card"]
    assert "&lt;b&gt;no" in changes._repr_html_() and changes.fixed[0].question in repr(changes)
    with pytest.raises(KitError, match="base, grpo"):
        comparison.changes("sft")


def test_confused_labels_are_counted():
    result = replying(card="Cash.", cash="cash", fees="I can't say")
    assert {(c["expected"], c["given"]): c["count"] for c in result.confusions} == {
        ("card", "Cash."): ANSWERS.count("card"),
        ("fees", "(no label)"): ANSWERS.count("fees"),
    }
    shown = repr(kit.compare(grpo=result, commonest=replying(**dict.fromkeys(LABELS, "cash"))))
    assert "commonest always replies 'cash'" in shown
    assert ["card", "Cash.", str(ANSWERS.count("card"))] in map(str.split, shown.splitlines())


@pytest.mark.parametrize("seed", range(5))
def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass(seed):
    rng = random.Random(seed)
    samples = [[rng.random() < 0.3 for _ in range(6)] for _ in range(5)]
    result = Evaluation([0] * 5, n=6, passes=[sum(some) for some in samples])
    for k, chance in result.pass_at_k.items():
        shares = [fmean(map(any, itertools.combinations(some, k))) for some in samples]
        assert chance == pytest.approx(fmean(shares))
    assert list(result.pass_at_k) == [1, 2, 3, 4, 5, 6]


def test_pass_at_k_of_a_guesser_is_what_chance_gives():
    guesser, plan = Scripted(lambda env, rng: rng.choice(LABELS)), plan_of(TASK, Config())
    sampled = measure(guesser, TASK, plan, n=16)
    assert sampled.pass_at_k[1] == pytest.approx(1 / 3, abs=0.07)
    assert sampled.pass_at_k[4] == pytest.approx(1 - (2 / 3) ** 4, abs=0.07)
    single = measure(guesser, TASK, plan)
    assert not single.pass_at_k
    assert "pass@16" in repr(kit.compare(grpo=replace(single, best_of=sampled)))


def test_every_reply_is_kept_and_only_the_first_episodes_have_pictures():
    task = kit.load_task("layout")
    episodes = kit.evaluate(task.baselines()["nothing"], task).episodes
    assert [episode["turns"][0]["reply"] for episode in episodes] == ["finalize"] * 64
    assert [bool(e["picture"]) for e in episodes] == [i < IN_FULL for i in range(64)]


def test_the_other_baselines_shares_stand_beside_the_models():
    means = {"grpo": 0.45, "weak": 0.1, "search": 0.5, "rule": 0.4}
    comparison = kit.compare(**{name: Evaluation([mean] * 3) for name, mean in means.items()})
    assert comparison.shares == ("search", pytest.approx({"grpo": 0.9, "rule": 0.8, "weak": 0.2}))
    assert "rule 80%, weak 20%" in repr(comparison)


def test_a_model_that_scores_nothing_on_a_graded_task_is_not_taken_for_pass_or_fail():
    nothing = Evaluation([0, 0])
    comparison = kit.compare(base=nothing, grpo=nothing, search=Evaluation([0.2, 0.3]))
    assert (
        "stayed at 0.000. Its score is 0% of what the best scripted rule" in comparison.conclusion
    )


def test_scores_that_are_all_zero_take_their_range_from_the_other_policies():
    def high(other):
        comparison = kit.compare(base=Evaluation([0] * 8), search=Evaluation(other * 4))
        return comparison.policies["base"].interval["high"]

    assert high([0, 1]) == pytest.approx(1 - 0.025 ** (1 / 8))
    assert high([0.1, 0.2]) == pytest.approx(0.2 * high([0, 1]), rel=0.05)


def test_a_task_may_have_an_attribute_of_its_own_called_labels():
    task = kit.load_task("layout")
    task.labels = None
    assert kit.evaluate(task.baselines()["nothing"], task).mean == 0


def test_every_aid_is_named():
    plain = RunRecord(config=Config(exploration="off"))
    assert aids_of(plain, False) == ["It is textbook GRPO, with no exploration rule."]
    aided = RunRecord(
        config=Config(exploration="on", demonstrations="expert"),
        teachers=[TeacherRecord(source="runs/small")],
        aids=["It had a hint."],
    )
    told = " ".join(aids_of(aided, True))
    assert all(aid in told for aid in ("true replies", "runs/small", "a hint", "with the explor"))
    assert "textbook" not in told and len(aids_of(aided, True, grpo=False)) == 1
    switched = Change(step=9, changes=["exploration was 'on' and is now 'off'"])
    told = " ".join(aids_of(plain.model_copy(update={"changes": [switched]}), False))
    assert "changed after step 9" in told and "textbook" not in told


def test_a_result_that_kept_earlier_weights_says_so(tmp_path):
    shutil.copytree(SAVED / "format-2" / "data", tmp_path, dirs_exist_ok=True)
    assert "kept the weights" not in repr(kit.compare(tmp_path))
    files = checkpoints.read(tmp_path / "adapter") | {"state.json": b'{"step": 0, "last_step": 2}'}
    checkpoints.write(tmp_path / "adapter", files)
    assert "kept the weights from before GRPO" in repr(kit.compare(tmp_path))


def test_a_run_that_saved_few_replies_still_shows_its_changes():
    old = kit.compare(SAVED / "format-1" / "data")
    assert "How grpo was trained" in repr(old) and "textbook GRPO" in repr(old)
    base = replace(old.policies["base"], scores=[0, 0, 0])
    changes = kit.compare(base=base, grpo=replace(base, scores=[1, 0, 1])).changes()
    assert [c.after for c in changes.fixed] == [
        base.episodes[0]["turns"][0]["reply"],
        "(not saved)",
    ]


@pytest.mark.parametrize("name", ["lookup", "guess"])
def test_progress_rises_while_a_model_is_still_decoding(name, tiny_model):
    task, told = kit.load_task(name), []
    policy = kit.load_model(tiny_model, backend="transformers")
    measure(policy, task, plan_of(task, Config(eval_episodes=2)), report=told.append)
    assert told == sorted(told) and 0 < told[0] < 0.5 and told[-1] == 2
