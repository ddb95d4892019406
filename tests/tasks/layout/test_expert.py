import random
from collections import Counter
from statistics import mean

from kit.tasks.layout.edits import FINALIZE
from kit.tasks.layout.expert import expert_edit, guess
from kit.tasks.layout.search import greedy_edit
from kit.tasks.layout.task import LayoutTask

TASK = LayoutTask()
HARDEST = [TASK.problem("train", TASK.levels - 1, index) for index in range(18)]


def turns(problem, choose):
    env = TASK.start(problem)
    while not env.done:
        prompt, edit = env.prompt()[1]["content"], choose(env.page)
        yield prompt, edit, env.step(str(edit)).info


def test_the_expert_nearly_matches_greedy_search_and_never_loses():
    rng = random.Random(0)
    expert, greedy = (
        [[info["gain"] for *_, info in turns(problem, choose)] for problem in HARDEST]
        for choose in (lambda page: expert_edit(page, rng), greedy_edit)
    )
    assert mean(map(sum, expert)) > 0.95 * mean(map(sum, greedy))
    assert min(map(min, expert)) >= 0


def test_the_experts_edits_can_be_read_off_the_prompt():
    cues = {
        "promote": "faint {0} ",
        "swap_z": "behind {0} ",
        "resize": "size {0} ",
        "snap": "distorted {0} ",
        "anchor": " {0} wants {1} ",
        "reflow": " {0} groups ",
        "finalize": "Phase: finalize.",
    }
    rng, read = random.Random(1), Counter()
    for problem in HARDEST:
        for prompt, edit, _ in turns(problem, lambda page: expert_edit(page, rng)):
            cued = edit.verb in cues and cues[edit.verb].format(*edit[1:]) in prompt
            read[edit.verb if cued else "unread"] += 1
    assert read.keys() >= cues.keys() and read["unread"] < 0.05 * read.total()


def test_guesses_try_each_wanted_place_once_and_then_ask_the_expert():
    env, rng = TASK.start(HARDEST[0]), random.Random(2)
    wanted, guessed = {place.id: place.region for place in env.page.brief.places}, {}
    for _ in wanted:
        edit = guess(env.page, guessed, rng)
        guessed[edit.target] = edit.option
    assert guessed == wanted
    assert guess(env.page, guessed, random.Random(3)) == expert_edit(env.page, random.Random(3))
    assert expert_edit(env.page, rng) != FINALIZE


def test_the_last_levels_lead_ins_include_edits_that_did_nothing():
    rng, idle = random.Random(4), 0
    for problem in HARDEST * 3:
        env = TASK.start(problem)
        infos = [env.step(reply).info for reply in TASK.lead_in(problem, rng)]
        idle += any(info["verb"] == "anchor" and abs(info["gain"]) < 1e-3 for info in infos)
    assert idle >= 5
