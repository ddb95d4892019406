import re

import kit

TASK = kit.load_task("sql")


def problems(split, count):
    return [TASK.problem(split, 0, index) for index in range(count)]


def test_problems_repeat_exactly_and_no_query_is_in_two_splits():
    assert problems("test", 5) == [kit.load_task("sql").problem("test", 0, i) for i in range(5)]
    train, validation, test = (
        {problem.data["answer"] for problem in problems(split, 100)}
        for split in ("train", "validation", "test")
    )
    assert len(train | validation | test) == len(train) + len(validation) + len(test) > 290


def test_an_equivalent_query_earns_one_and_each_slip_nothing():
    slips = {
        r" ([<>]) ": r" \1= ",
        r"([<>])=": r"\1",
        r" AND ": " OR ",
        r"WHERE .*? AND": "WHERE",
        r" AND .*?(?= ORDER|;)": "",
        r"DESC": "ASC",
        r" ORDER BY .*": "",
        r" GROUP BY .*": "",
        r"AVG": "SUM",
    }
    for problem in problems("train", 40):
        query = problem.data["answer"]
        swapped = re.sub(r"WHERE (.*) AND (.*?)(?= ORDER|;)", r"where \2 and \1", query)
        assert TASK.mark(problem, f"```sql\n{swapped.replace(' ASC', '')}\n```") == 1
        for wrong in {re.sub(*slip, query) for slip in slips.items()} - {query}:
            assert TASK.mark(problem, wrong) == 0, wrong


def test_prompts_differ_only_in_their_last_message():
    first, second = (TASK.start(problem).prompt() for problem in problems("train", 2))
    assert first[:-1] == second[:-1] and first[-1] != second[-1]
    assert "INSERT" not in str(first)


def test_it_passes_the_checker_and_the_audit():
    assert "passed" in str(kit.check_task(TASK))
    assert not kit.audit(TASK).findings
