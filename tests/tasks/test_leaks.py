import pytest

import kit
from kit.runs import record
from kit.tasks import leaks
from kit.tasks.as_saved import as_saved

ROWS = [{"question": f"What is {n} + 7?", "answer": n + 7} for n in range(100)]


def answers(task, *splits):
    return {task.problem(s, 0, i).data["answer"] for s in splits for i in range(task.size(s))}


@pytest.mark.parametrize(
    ("rows", "options"),
    [(ROWS, {"held_out": 50}), (ROWS[:50], {"held_out": 30}), (ROWS, {"system": "Hi"})],
)
def test_trained_questions_stay_out_when_the_splits_move(tmp_path, capsys, rows, options):
    first, later = kit.load_task(ROWS[:80], held_out=5), kit.load_task(rows, **options)
    leaks.note_training(first, tmp_path)
    held_out, trained = answers(later, "test"), answers(first, "train")
    assert held_out & trained

    clean = leaks.unseen(later, tmp_path)
    assert answers(clean, "test") == held_out - trained
    assert not answers(clean, "validation") & trained
    assert clean.fingerprint != later.fingerprint and answers(later, "test") == held_out
    assert f"trained on {len(held_out & trained)} of the {len(held_out)}" in capsys.readouterr().out


def test_an_unchanged_task_is_evaluated_as_it_is(tmp_path, capsys):
    for task in (kit.load_task(ROWS), kit.load_task("guess")):
        leaks.note_training(task, tmp_path)
        assert leaks.unseen(task, tmp_path) is task
    assert not capsys.readouterr().out


def test_every_earlier_split_counts_also_in_a_mixture(tmp_path):
    def mixed(held_out):
        sums = kit.load_task(ROWS, held_out=held_out)
        return kit.load_task({"sums": sums, "rooms": kit.load_task("lookup")})

    for held_out in (30, 2, 30):
        leaks.note_training(mixed(held_out), tmp_path)
    sums = leaks.unseen(mixed(30), tmp_path).parts["sums"]
    assert answers(sums, "test") == answers(mixed(2).parts["sums"], "test", "validation")


def test_a_test_split_that_was_all_trained_on_is_refused(tmp_path):
    leaks.note_training(first := kit.load_task(ROWS), tmp_path)
    later = kit.load_task({"train": ROWS, "test": first.splits["train"][:5]})
    with pytest.raises(kit.KitError, match="none is left"):
        leaks.unseen(later, tmp_path)


def test_a_run_that_continues_with_more_held_out_is_not_tested_on_its_training(
    tmp_path, tiny_model
):
    policy = kit.load_model(tiny_model, backend="transformers")
    settings = {"groups": 2, "group_size": 2, "max_new_tokens": 2, "eval_episodes": 50}
    tasks = [kit.load_task(ROWS, held_out=count) for count in (5, 50)]
    for steps, task in enumerate(tasks, 1):
        run = kit.Run(tmp_path, on_change="continue", steps=steps, **settings)
        kit.grpo(policy, task, run)
    never_trained = answers(tasks[0], "test", "validation")
    assert len(kit.evaluate(policy, tasks[1], run, "grpo").scores) == len(never_trained) == 10


NOTES = [{"id": n, "text": f"Note {n}", "label": ["now", "later"][n % 2]} for n in range(200)]


def ids(task, split):
    return [task.problem(split, 0, i).data["id"] for i in range(task.size(split))]


@pytest.mark.parametrize("prompt", ["Sort this note: {text}", "{id}. {text}", "id"])
def test_a_rows_split_does_not_depend_on_the_prompt(prompt):
    plain = kit.load_task(NOTES, prompt="text", answer="label")
    worded = kit.load_task(NOTES[::-1], prompt=prompt, answer="label", system="Be brief.")
    assert all(ids(plain, split) == ids(worded, split) for split in ("train", "validation", "test"))


def test_a_trained_row_stays_out_when_its_prompt_is_reworded_too(tmp_path):
    first = kit.load_task(NOTES, prompt="text", held_out=10)
    leaks.note_training(first, tmp_path)
    later = leaks.unseen(kit.load_task(NOTES, prompt="Sort: {text}", held_out=90), tmp_path)
    assert {*ids(first, "test")} <= {*ids(later, "test")}
    assert not {*ids(later, "test")} & {*ids(first, "train")}


def test_a_run_of_an_earlier_release_keeps_its_split():
    task = kit.load_task(NOTES, prompt="Sort: {text}", held_out=5)
    saved = record.parse({"format": 3}, "here").task
    older = as_saved(task, saved)
    assert (ids(older, "test"), older.fingerprint) == ([24, 71, 64, 26, 3], "e7a1413fdd318222")
    assert ids(task, "test") != ids(older, "test")
    assert as_saved(task, record.TaskRecord()) is task
