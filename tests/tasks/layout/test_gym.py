"""The properties that make the gym worth training on."""

import copy
import itertools
import json
import random
import re
from collections import Counter
from statistics import mean

import pytest
from transformers import AutoTokenizer

from kit.rollout import play, samples_of
from kit.seeds import seed_of
from kit.tasks.layout.edits import VERBS, candidates
from kit.tasks.layout.env import REWARDS, LayoutEnv
from kit.tasks.layout.generate import good_page
from kit.tasks.layout.keywords import keyword_edit
from kit.tasks.layout.metrics import assess
from kit.tasks.layout.page import REGIONS
from kit.tasks.layout.search import greedy_edit, random_edit
from kit.tasks.layout.task import LayoutTask
from kit.tasks.layout.templates import FAMILIES
from kit.types import KitError, Sampling

TASK = LayoutTask()
CHANGING = [verb for verb in VERBS if verb != "finalize"]


def starts(count, level=0, task=TASK, split="train"):
    return [task.start(task.problem(split, level, index)) for index in range(count)]


def outcome(envs, act, quits=False):
    """Return a policy's mean gain and return. One that `quits` is let off at its first loss."""
    rng, gains, returns = random.Random(0), [], []
    for start in envs:
        env, paid = copy.copy(start), 0.0
        while not env.done:
            after = copy.copy(env)
            reward = after.step(str(act(env, rng))).reward
            if quits and reward <= 0:
                break
            env, paid = after, paid + reward
        gains.append(env.report.quality - start.report.quality)
        returns.append(paid)
    return mean(gains), mean(returns)


def greedy(env, rng):
    return greedy_edit(env.page)


def keywords(env, rng):
    return TASK.baselines()["keywords"].act(env, rng)


def states(reward):
    """Yield states from all levels and depths."""
    task, rng = LayoutTask(reward), random.Random(1)
    for level, index in itertools.product(range(task.levels), range(4)):
        problem = task.problem("train", level, index)
        env = task.start(problem)
        for reply in task.lead_in(problem, rng):
            env.step(reply)
        yield env


def every_step(env):
    """Yield each edit's step, change in quality and change in fit to the brief."""
    for verb in CHANGING:
        for edit in candidates(env.page, verb):
            after = copy.copy(env)
            step = after.step(str(edit))
            brief = after.report.metrics["brief"] - env.report.metrics["brief"]
            yield step, after.report.quality - env.report.quality, brief


@pytest.mark.parametrize(("family", "level"), [("poster", 0), *((f, 2) for f in FAMILIES)])
def test_no_policy_of_one_verb_gets_half_of_greedys_gain_or_return(family, level):
    envs = starts(16, level, LayoutTask(family=family))
    best_gain, best_return = outcome(envs, greedy)
    policies = {verb: lambda env, rng, v=verb: random_edit(env.page, rng, [v]) for verb in VERBS}
    for edit in (edit for verb in CHANGING for edit in candidates(envs[0].page, verb)):
        policies[str(edit)] = lambda env, rng, edit=edit: edit
    for name, act in policies.items():
        gain, paid = outcome(envs, act, quits=name not in VERBS)
        assert gain < best_gain / 2 and paid < best_return / 2, name


@pytest.mark.parametrize("level", range(TASK.levels))
def test_even_the_best_template_does_not_mend_a_page(level):
    def mended_share(env):
        branches = [(copy.copy(env), edit) for edit in candidates(env.page, "apply_template")]
        best = max(branch.step(str(edit)).info["gain"] for branch, edit in branches)
        return max(0, best) / (1 - env.report.quality)

    assert mean(map(mended_share, starts(30, level))) < 0.2


@pytest.mark.parametrize("reward", REWARDS)
def test_an_edit_that_helps_neither_quality_nor_brief_earns_nothing(reward):
    steps = [step for env in states(reward) for step in every_step(env)]
    useless = [step.reward for step, gain, brief in steps if gain <= 0 and brief <= 0]
    assert max(useless) <= 0
    assert min(useless) < -0.2, "losses are not clipped"


@pytest.mark.parametrize("reward", REWARDS)
def test_an_edit_better_on_quality_and_brief_never_earns_less(reward):
    compared = 0
    for env in states(reward):
        rows = [
            (gain, brief, step.reward - step.info["phase_bonus"] - step.info.get("repeat_cost", 0))
            for step, gain, brief in every_step(env)
            if step.info["valid"]
        ]
        for a, b in itertools.permutations(rows, 2):
            if a[0] >= b[0] and a[1] >= b[1]:
                compared += 1
                assert a[2] >= b[2] - 1e-12
    assert compared > 10_000


@pytest.mark.parametrize("reward", REWARDS)
def test_no_cycle_of_edits_has_a_positive_return(reward):
    rng, cycles, with_bonus = random.Random(2), 0, 0
    for start in starts(60, 1, LayoutTask(reward)):
        blamed = start.note.split()[0]
        pool = [f"swap_z {blamed}", f"resize {blamed} bigger", f"resize {blamed} smaller"]
        pool += [f"move {blamed} left", f"move {blamed} right", f"align {blamed}"]
        for _ in range(8):
            env, steps, trail = copy.copy(start), [], [start]
            while not env.done:
                steps.append(env.step(rng.choice(pool)))
                trail.append(copy.copy(env))
            for (i, a), (j, b) in itertools.combinations(enumerate(trail), 2):
                if a.report == b.report and any(step.info["gain"] for step in steps[i:j]):
                    cycles += 1
                    with_bonus += any(step.info["phase_bonus"] > 0 for step in steps[i:j])
                    assert sum(step.reward for step in steps[i:j]) <= 1e-9
    assert cycles > 100 and with_bonus > 10


def test_the_phase_bonus_is_at_most_a_tenth_of_a_new_best_and_needs_the_phases_verb():
    env = next(env for env in starts(30) if env.note.endswith("is hidden."))
    mend = f"swap_z {env.note.split()[0]}"
    first, _, again = (env.step(mend).info for _ in range(3))
    assert first["phase_bonus"] == pytest.approx(first["gain"] / 10)
    assert again["gain"] == pytest.approx(first["gain"])
    assert again["phase_bonus"] == 0 and again["repeat_cost"] < 0

    env = next(env for env in starts(30) if env.note == "title is out of line.")
    region = next(place.region for place in env.page.brief.places if place.id == "title")
    unsuited = env.step(f"anchor title {region}").info
    assert unsuited["gain"] > 0.1 and unsuited["phase_bonus"] == 0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("unseen", [False, True])
def test_a_good_page_is_finished_and_a_pile_scores_under_half_of_it(family, unseen):
    for seed in range(25):
        page = good_page(family, random.Random(seed), unseen, keep_out=True)
        pile = page.changed(e.placed(e.box.at("center", 300, 400)) for e in page.elements)
        assert assess(page).quality > 0.97 and LayoutEnv(page).phase == "finalize"
        assert assess(pile).quality < assess(page).quality / 2
        assert len(assess(pile).metrics) == 12
        assert all(0 <= value <= 1 for value in assess(pile).metrics.values())


def test_splits_share_no_page_and_unseen_shares_no_template_style_or_goal():
    pages = {
        split: [env.page for level in (0, 2) for env in starts(45, level, split=split)]
        for split in ("train", "validation", "test", "unseen")
    }
    boxes = [tuple(e.box for e in page.elements) for split in pages.values() for page in split]
    assert len(set(boxes)) == len(boxes)
    for trait in (lambda p: p.name, lambda p: p.brief.style, lambda p: p.brief.goal):
        assert not set(map(trait, pages["train"])) & set(map(trait, pages["unseen"]))


def test_first_level_flaws_cost_visible_quality_and_need_different_verbs():
    envs = starts(240)
    assert all(0.69 <= env.report.quality <= 0.9 for env in envs)
    verbs = Counter(greedy_edit(env.page).verb for env in envs)
    assert len(verbs) >= 5 and max(verbs.values()) < 0.45 * len(envs)
    assert max(Counter(env.note.split()[0] for env in envs).values()) < 0.35 * len(envs)


@pytest.mark.parametrize(("level", "least", "most"), [(0, 0.9, 1.1), (3, 0.7, 1), (4, 0.2, 0.4)])
def test_words_alone_mend_a_page_until_the_last_level(level, least, most):
    envs = starts(15 if level else 100, level, split="validation")
    assert least < outcome(envs, keywords)[0] / outcome(envs, greedy)[0] < most


def test_the_keywords_rule_reads_no_number():
    for env in states("anchored"):
        prompt = env.prompt()[1]["content"]
        edit = keyword_edit(prompt, env.edits)
        assert keyword_edit(re.sub(r"\d", "7", prompt), env.edits) == edit


def test_the_first_four_levels_are_as_release_0_1_0_made_them():
    """Saved runs depend on their pages, prompts, lead-ins, demonstrations and rewards."""
    seen = []
    for level, index in itertools.product(range(4), range(6)):
        problem, rng = TASK.problem("train", level, index), random.Random(index)
        env = TASK.start(problem)
        for reply in (*TASK.lead_in(problem, rng), "resize hero", None):
            if not env.done:
                reply = reply or TASK.demonstrate(env, rng, True)
                seen.append([env.prompt(), reply, round(env.step(reply).reward, 6)])
    assert f"{seed_of(seen):x}" == "3f15d0dd60d66f0d"


def test_the_introduction_says_what_help_a_runs_hardest_level_gives():
    for levels in range(1, TASK.levels + 1):
        prompt = starts(1, levels - 1)[0].prompt()[1]["content"]
        told = TASK.introduction(levels).split("At the ")[-1].split("Of the scripted")[0]
        assert ("critic names" in told) == ("Critic:" in prompt)
        assert ("marks" in told) == ("untouched" in prompt)
    assert all(name in TASK.introduction(1) for name in TASK.baselines())


def test_later_levels_are_worse_and_greedy_still_mends_them():
    qualities = []
    for level in range(TASK.levels):
        envs = starts(9, level)
        qualities.append(mean(env.report.quality for env in envs))
        assert qualities[-1] + outcome(envs, greedy)[0] > 0.95
    assert qualities[:4] == sorted(qualities[:4], reverse=True) and qualities[4] < qualities[2]
    assert {env.page.family for env in envs} == set(FAMILIES)


def test_the_note_comes_last_names_no_edit_and_is_absent_from_the_last_two_levels():
    for env in states("anchored"):
        system, user = env.prompt()
        assert system == starts(1)[0].prompt()[0]
        assert (f"Phase: {env.phase}." in user["content"]) == (env.level < 4)
        assert user["content"].endswith(f"Critic: {env.note}") == (env.level < 3)
        assert not set(re.findall(r"\w+", env.note)) & set(VERBS)


def test_prompts_stay_short_even_late_in_an_episode():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")

    def tokens(env):
        return len(
            tokenizer.apply_chat_template(env.prompt(), add_generation_prompt=True).input_ids
        )

    assert max(map(tokens, starts(50))) < 150
    rng = random.Random(0)
    for env in starts(30, 3) + starts(30, 4):
        for reply in ("anchor hero nowhere", "resize hero", "move hero", "?", "distribute text"):
            refused = copy.copy(env)
            refused.step(reply)
            assert refused.refusal and tokens(refused) < 350
        while not env.done:
            assert tokens(env) < 350
            env.step(str(random_edit(env.page, rng, CHANGING)))


def test_a_detailed_prompt_marks_what_no_edit_of_that_branch_has_touched():
    env = starts(1, 3)[0]
    branch = copy.copy(env)
    for reply in ("align logo", "resize cta sideways", "reflow text stack", "promote nobody", "?"):
        branch.step(reply)
    text = branch.prompt()[1]["content"]
    untouched = r"(?m)^ untouched (?:\w+ )*?(\w+) (?:wants|in|groups) "
    assert re.findall(untouched, text) == ["title", "subtitle", "hero", "badge"]
    assert "nobody" not in text
    everything = [*(element.id for element in env.page.elements), "text"]
    assert re.findall(untouched, env.prompt()[1]["content"]) == everything


def test_a_marked_prompt_gives_no_verdict_on_an_elements_place_or_alignment():
    def wording(page):
        lines = LayoutEnv(page, 3).prompt()[1]["content"].splitlines()[:-1]
        return re.sub(rf"\b(\d+|{'|'.join(REGIONS)})\b", "", "\n".join(lines))

    for family in FAMILIES:
        page = good_page(family, random.Random(0), False)
        for element in page.elements:
            moved = page.changed([element.placed(element.box.shifted(55, 300))])
            assert assess(moved).quality < assess(page).quality
            assert wording(moved).replace("behind ", "") == wording(page).replace("behind ", "")


def test_the_last_level_has_the_same_words_whatever_is_wrong():
    def wording(page):
        text = LayoutEnv(page, 4).prompt()[1]["content"]
        return sorted(re.sub(r"(left|center|right)?-?\d+", "", text).splitlines())

    for env in starts(12, 4):
        before = wording(env.page)
        while not env.done:
            env.step(TASK.demonstrate(env, random.Random(0), True))
        assert env.report.quality > 0.8 and wording(env.page) == before


def test_finalize_pays_only_on_a_finished_page_and_ends_the_episode():
    env = starts(1)[0]
    early = copy.copy(env).step("finalize")
    assert early.done and early.reward < 0 and not early.info["solved"]
    assert env.step(str(greedy_edit(env.page))).info["solved"]
    timely = env.step("finalize")
    assert timely.done and timely.reward > 0 and timely.info["solved"]
    with pytest.raises(KitError, match="over"):
        env.step("finalize")


@pytest.mark.parametrize(("family", "edits"), [("poster", 7), ("cover", 9), ("flyer", 10)])
def test_an_episode_ends_when_its_familys_edits_run_out(family, edits):
    env = starts(1, task=LayoutTask(family=family))[0]
    assert [env.step("?").done for _ in range(edits)] == [False] * (edits - 1) + [True]


def test_lead_ins_reach_every_phase_and_never_end_the_episode():
    rng, phases, first_level = random.Random(3), set(), Counter()
    for level, count in ((0, 200), (1, 120), (3, 9), (4, 9)):
        for index in range(count):
            problem = TASK.problem("train", level, index)
            env, replies = TASK.start(problem), TASK.lead_in(problem, rng)
            assert not any(env.step(reply).done for reply in replies)
            phases.add(env.phase)
            if level == 0:
                first_level["finished" if env.phase == "finalize" else bool(replies)] += 1
    assert phases == {"structure", "placement", "refinement", "polish", "finalize"}
    assert first_level[False] > 120 and first_level["finished"] > 15 and first_level[True] > 10


def test_format_demonstrations_are_legal_even_over_verbs_and_rarely_right():
    rng = random.Random(4)
    infos = [env.step(TASK.demonstrate(env, rng, expert=False)).info for env in starts(400)]
    verbs = Counter(info["verb"] for info in infos)
    assert all(info["valid"] for info in infos)
    assert len(verbs) == 10 and max(verbs.values()) < 0.16 * len(infos)
    assert mean(info["solved"] for info in infos) < 0.08
    assert all(env.step(TASK.demonstrate(env, rng, True)).info["solved"] for env in starts(20))


@pytest.mark.parametrize("reward", REWARDS)
def test_the_tasks_rewards_add_up_to_the_steps_and_greedy_leads_the_baselines(reward):
    task, scores = LayoutTask(reward), {}
    problems = [task.problem("validation", 0, index) for index in range(12)]
    for name, policy in task.baselines().items():
        episodes = play(policy, task, problems, Sampling())
        scores[name] = mean(map(task.score, episodes))
        for episode in episodes:
            rise = (
                episode.turns[-1].step.info["quality"] - task.start(episode.problem).report.quality
            )
            assert task.score(episode) == pytest.approx(rise)
            for sample in samples_of(task, episode):
                json.dumps(sample.columns)
                total = sum(r.function(sample.columns[r.name]) for r in task.rewards)
                assert total == pytest.approx(sample.columns["env_reward"])
    assert scores["greedy"] > 0.1 > scores["nothing"] == 0 > scores["always_promote"]
    assert scores["random"] < 0


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: LayoutTask(reward="flat"), "anchored or delta_phase"),
        (lambda: LayoutTask(family="menu"), "poster, cover or flyer"),
        (lambda: TASK.problem("dev", 0, 0), "test or unseen"),
        (lambda: TASK.problem("train", 5, 0), "0 to 4"),
    ],
)
def test_a_wrong_setting_names_the_choices(mistake, fix):
    with pytest.raises(KitError, match=fix):
        mistake()
