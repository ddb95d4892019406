from collections import Counter
from pathlib import Path

import kit
from kit.notebook.example import example_table


def test_the_example_is_a_labelled_table_that_keeps_a_users_edits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = kit.load_task(example_table())
    assert Counter(row["answer"] for row in task.rows) == dict.fromkeys(task.answer_labels, 50)
    assert len(task.answer_labels) == 5 and not task.notes
    with Path(example_table()).open("a") as table:
        table.write("My bell has stopped ringing.,repair\n")
    assert len(kit.load_task(example_table()).rows) == 251
