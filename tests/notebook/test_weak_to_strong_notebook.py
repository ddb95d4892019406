import kit
from kit.model import adapter
from kit.publishing.facts import facts_of
from tests import tiny
from tests.conftest import QUICK


def test_run_all_trains_a_teacher_and_two_students(run_notebook, tiny_model, tmp_path):
    large = tiny.build(tmp_path / "large", like=tiny_model, hidden_size=48)
    settings = QUICK | {"warm_start_steps": 2, "steps": 4, "eval_episodes": 2}
    notebook = run_notebook(
        "06_weak_to_strong", tmp_path, SMALL=tiny_model, LARGE=large, SETTINGS=settings
    )
    shown = {
        kind: data
        for output in notebook.cells[-1].outputs
        for kind, data in output.get("data", {}).items()
    }
    assert len(shown["image/png"]) > 10_000 and "taught - alone" in shown["text/html"]
    alone, taught = (kit.Run(tmp_path / "runs" / f"student-{name}") for name in ("alone", "taught"))
    assert not any("teacher/term" in row for row in alone.metrics())
    assert [row["teacher/term"] > 0 for row in taught.metrics()[2:]] == [True, True]
    warm, trained = (adapter.read(taught.path / name) for name in ("checkpoints/sft", "adapter"))
    assert all(not warm[name].equal(trained[name]) for name in warm)
    assert "teachers=[kit.Teacher(source='runs/teacher', mode='distill'" in facts_of(taught).recipe
