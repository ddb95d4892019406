from kit.tasks.layout import critic
from kit.tasks.layout.flaws import flawed_page
from kit.tasks.layout.metrics import assess
from kit.tasks.layout.search import greedy_edit
from kit.tasks.layout.task import LayoutTask


def test_a_varied_page_keeps_its_flaw_and_one_edit_mends_it():
    task, names, sizes, briefs = LayoutTask(), set(), set(), set()
    for index in [*range(64, 96), *range(160, 192)]:
        env = task.start(problem := task.problem("train", 0, index))
        plain = flawed_page("poster", 0, problem.seed, False)
        assert critic.main_fault(env.report).flaw == critic.main_fault(assess(plain)).flaw
        ids = {element.id for element in env.page.elements}
        assert len(ids) == len(env.page.elements)
        names, sizes, briefs = names | ids, sizes | {len(ids)}, briefs | {bool(env.page.brief)}
        assert env.step(str(greedy_edit(env.page))).info["solved"] and env.phase == "finalize"
    assert {"image", "button", "hero"} <= names and {3, 6} <= sizes and briefs == {True, False}


def test_held_out_pages_are_not_varied():
    task = LayoutTask()
    for split in ("validation", "test"):
        problem = task.problem(split, 0, 70)
        assert task.start(problem).page == flawed_page("poster", 0, problem.seed, False)
