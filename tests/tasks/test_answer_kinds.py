"""What a table's answers are decides what the warm start may teach."""

import random

import pytest

import kit

TEAMS = ("billing", "tech_support", "sales")


def table(answer, column="answer", prompt="question", **more):
    return [
        {prompt: f"Please look at my case number {n}", column: answer(n)}
        | {name: cell(n) for name, cell in more.items()}
        for n in range(60)
    ]


def team(n):
    return TEAMS[n % 3]


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        (table(team), "labels"),
        (table(lambda n: n % 2, "label"), "labels"),
        (table(lambda n: n % 5), "answers"),
        (table(lambda n: "ABCD"[n % 4]), "answers"),
        (table(lambda n: rf"\frac{{{n}}}{{\sqrt{{x}}}}"), "answers"),
        (table(lambda n: f"{n}/7"), "answers"),
        (table(lambda n: f"Room {n}"), "phrases"),
        (table(lambda n: f"{1900 + n}-03-14"), "phrases"),
        (table(lambda n: f"First add one to {n - 1}, and then stop.\n#### {n}"), "replies"),
        (table(str, solution=lambda n: f"Adding one to {n - 1} gives the total."), "replies"),
        (table(lambda n: {"n": n}), "replies"),
        (table(lambda n: f"これは{n}番目の問い合わせへの返事です"), "replies"),
    ],
)
def test_the_kind_of_answer_is_recognised(rows, kind):
    assert kit.load_task(rows).demonstrates == kind


@pytest.mark.parametrize(
    ("prompt", "column"),
    [("text", "Category"), ("question", "intent"), ("text", "queue"), ("complaint", "queue")],
)
def test_labels_are_found_by_name_or_by_their_values(prompt, column):
    task = kit.load_task(table(team, column, prompt, id=str))
    assert str(task.column_map) == f"Prompt: {prompt}. Answer: {column}."
    assert sorted(task.answer_labels) == sorted(TEAMS)


@pytest.mark.parametrize(
    "rows", [table(team, "difficulty"), table(team, "queue", "text", region=team)]
)
def test_a_column_that_may_only_describe_the_rows_is_no_answer(rows):
    with pytest.warns(UserWarning, match="No answers were found"):
        assert not kit.load_task(rows).answer_labels


def test_a_worked_solution_beside_the_answer_is_shown_only_if_it_agrees():
    def shown(solution):
        task = kit.load_task(table(lambda n: 7, solution=lambda n: solution))
        return task.demonstrate(task.start(task.problem("train", 0, 0)), random.Random(), True)

    boxed = r"Add the two numbers up: \boxed{7}"
    assert shown(boxed) == boxed
    assert shown("Add three and four together.") == "Add three and four together.\nThe answer is 7"
    assert shown(r"Add the two numbers up: \boxed{8}") is None


def test_the_preview_counts_labels_and_points_out_one_that_differs_in_case():
    labels = ["refund"] * 30 + ["repair"] * 20 + ["Refund"] * 2
    task = kit.load_task([{"text": f"Case {n}", "label": x} for n, x in enumerate(labels)])
    assert "refund (30), repair (20), Refund (2)" in str(task)
    assert "'refund' (30) and 'Refund' (2) differ only in case" in str(task)
