import random
import re
from collections import Counter
from itertools import combinations, pairwise
from statistics import mean

from kit.tasks.layout.edits import FINALIZE, Edit
from kit.tasks.layout.expert import expert_edit, guess
from kit.tasks.layout.page import Box
from kit.tasks.layout.search import greedy_edit
from kit.tasks.layout.task import LayoutTask

TASK = LayoutTask()
MARKED, UNMARKED = ([TASK.problem("train", level, i) for i in range(18)] for level in (3, 4))


def turns(problem, choose):
    env = TASK.start(problem)
    while not env.done:
        prompt, edit = env.prompt()[1]["content"], choose(env.page)
        yield prompt, edit, env.step(str(edit)).info


def test_the_expert_nearly_matches_greedy_search_and_never_loses():
    rng = random.Random(0)
    expert, greedy = (
        [[info["gain"] for *_, info in turns(problem, choose)] for problem in MARKED]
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
    for problem in MARKED:
        for prompt, edit, _ in turns(problem, lambda page: expert_edit(page, rng)):
            cued = edit.verb in cues and cues[edit.verb].format(*edit[1:]) in prompt
            read[edit.verb if cued else "unread"] += 1
    assert read.keys() >= cues.keys() and read["unread"] < 0.05 * read.total()


LINE = re.compile(
    r"^ (\w+) ([a-z]+)(\d+) y(-?\d+) w(\d+) h(\d+) ink(\d) wants (?:(\w+) )?w(\d+) h(\d+)$", re.M
)
PICTURES = {"hero", "photo"}
OVERLAYS = {"cta", "badge", "price", "logo", "barcode", "lead", "story", "extra"}


def worked_out(prompt):
    """Return the edits that follow from the numbers in a prompt of the last level."""
    top, height, *columns = map(int, re.findall(r"\d+", prompt.split("Back to front")[0]))
    area = Box(min(columns), top, max(columns) - min(columns), height)
    edits, boxes, sides, regions, astray = [], {}, {}, {}, set()
    for name, side, *numbers, region, wanted_w, wanted_h in LINE.findall(prompt):
        x, y, w, h, ink = map(int, numbers)
        box = boxes[name] = Box(0, 0, w, h).at(side, x, y + h / 2)
        sides[name], regions[name] = side, region
        across, down = w / int(wanted_w), h / int(wanted_h)
        if ink == 0:
            edits.append(Edit("promote", name))
        if abs(across - 1) > 0.15 and (across - 1) * (down - 1) <= 0:
            edits.append(Edit("snap", name))
        elif abs(across - 1) > 0.15:
            edits.append(Edit("resize", name, "bigger" if across < 1 else "smaller"))
        if name in PICTURES:
            hidden = (n for n in boxes.keys() - PICTURES if boxes[n].shared(box))
            edits += [Edit("swap_z", n) for n in sorted(hidden)]
        centre = Box(box.edge("center"), box.middle, 0, 0)
        outside = name not in PICTURES and box.beyond(area) > 1
        if x not in columns or outside or (region and centre.beyond(area.region(region)) > 1):
            astray.add(name)
    for a, b in combinations(boxes, 2):
        layered = {a, b} & PICTURES and {a, b} & OVERLAYS
        if boxes[a].gap(boxes[b]) < 0 and not layered:
            astray |= {a, b}
    gathering = []
    for group, members in re.findall(r"(\w+) groups (.*)", prompt):
        for a, b in pairwise(members := members.split()):
            if b in astray or sides[a] != sides[b] or not 0.5 < boxes[a].gap(boxes[b]) < 2.5:
                astray.add(members[0])
                gathering.append(Edit("reflow", group, "stack"))
    return edits + [Edit("anchor", n, regions[n]) for n in sorted(astray) if regions[n]] + gathering


def test_the_last_levels_flaws_and_demonstrations_follow_from_the_numbers_in_its_prompt():
    rng, followed, gains = random.Random(5), Counter(), Counter()
    for problem in UNMARKED:
        env = TASK.start(problem)
        while not env.done:
            edit, edits = TASK.demonstrate(env, rng, True), worked_out(env.prompt()[1]["content"])
            followed[edit in map(str, edits or [FINALIZE])] += 1
            gains["expert"] += env.step(edit).info["gain"]
        env = TASK.start(problem)
        while not env.done:
            untried = (e for e in worked_out(env.prompt()[1]["content"]) if e not in env.edits)
            gains["reader"] += env.step(str(next(untried, FINALIZE))).info["gain"]
        gains["greedy"] += sum(info["gain"] for *_, info in turns(problem, greedy_edit))
    assert followed[True] > 0.95 * followed.total()
    assert min(gains["expert"], gains["reader"]) > 0.9 * gains["greedy"]


def test_guesses_try_each_wanted_place_once_and_then_ask_the_expert():
    env, rng = TASK.start(MARKED[0]), random.Random(2)
    wanted, guessed = {place.id: place.region for place in env.page.brief.places}, {}
    for _ in wanted:
        edit = guess(env.page, guessed, rng)
        guessed[edit.target] = edit.option
    assert guessed == wanted
    assert guess(env.page, guessed, random.Random(3)) == expert_edit(env.page, random.Random(3))
    assert expert_edit(env.page, rng) != FINALIZE


def test_a_marked_levels_lead_ins_include_edits_that_did_nothing():
    rng, idle = random.Random(4), 0
    for problem in MARKED * 3:
        env = TASK.start(problem)
        infos = [env.step(reply).info for reply in TASK.lead_in(problem, rng)]
        idle += any(info["verb"] == "anchor" and abs(info["gain"]) < 1e-3 for info in infos)
    assert idle >= 5
