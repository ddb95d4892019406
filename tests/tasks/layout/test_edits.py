import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.tasks.layout.edits import VERBS, Edit, apply, parse
from kit.tasks.layout.env import LayoutEnv
from kit.tasks.layout.generate import good_page
from kit.tasks.layout.page import REGIONS, Box, Brief, Element, Page
from kit.tasks.layout.search import random_edit
from kit.tasks.layout.templates import FAMILIES

PAGE = Page(
    "page",
    (
        Element("a", "text", Box(40, 40, 100, 50), group="g", limits=(60, 80)),
        Element("b", "text", Box(53, 104, 80, 20), group="g"),
        Element("c", "text", Box(40, 300, 60, 40), group="g"),
        Element("logo", "logo", Box(403, 604, 80, 20), ratio=1.0),
        Element("hero", "image", Box(300, 500, 300, 300), z=1),
    ),
    Brief("plain", "inform", (), 0.2, keep_out="center"),
)


def after(reply, name):
    return next(e for e in apply(PAGE, parse(reply)).elements if e.id == name)


@pytest.mark.parametrize(
    "reply",
    [
        "anchor cta lower_right",
        "  Anchor CTA lower_right.\n",
        '{"verb": "anchor", "target": "cta", "option": "lower_right"}',
        '{"region": "lower_right", "element": "cta", "action": "anchor"}',
    ],
)
def test_a_line_and_its_json_are_the_same_edit(reply):
    assert parse(reply) == Edit("anchor", "cta", "lower_right")


@pytest.mark.parametrize("reply", ["", "please align a", "align a left now", "{", "{}", "{" * 9999])
def test_anything_else_is_unreadable(reply):
    step = LayoutEnv(PAGE).step(reply)
    assert step.info["verb"] is None and not step.info["valid"] and step.reward < 0


def test_each_verb_does_what_it_says():
    assert after("move a down", "a").box == (40, 60, 100, 50)
    assert after("align b left", "b").box.x == 40
    assert after("resize a bigger", "a").box.w == pytest.approx(110)
    assert after("resize b wider", "b").box.area == pytest.approx(1600)
    assert after("snap logo", "logo").box == pytest.approx((400, 590, 40, 40))
    assert after("swap_z logo", "logo").z > 1 and after("swap_z hero", "hero").z < 0
    assert after("promote a", "a").emphasis == 2
    assert after("distribute g", "b").box.y == 185
    assert after("reflow g stack", "c").box == (40, 138, 60, 40)
    assert after("reflow g row", "b").box == (154, 55, 80, 20)
    assert after("apply_template ragged", "c").box.right == 560
    assert apply(PAGE, Edit("finalize")) == PAGE


@pytest.mark.parametrize("region", [region for region in REGIONS if region != "center"])
def test_anchor_lands_in_its_region(region):
    assert PAGE.region_of(after(f"anchor c {region}", "c").box) == region


def test_anchor_avoids_what_is_there():
    box = after("anchor c upper_left", "c").box
    assert not any(box.shared(other.box) for other in PAGE.elements[:2])


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("move a left", "a would cross the margin"),
        ("resize a smaller", "a would pass its size limit"),
        ("resize logo wider", "logo has a locked ratio"),
        ("anchor a center", "the brief keeps center clear"),
        ("align <script>", "no such element"),
        ("move a <script>", "move takes up|down|left|right"),
        ("<script>", "that was not an edit"),
    ],
)
def test_a_refused_edit_changes_nothing_and_the_next_prompt_says_why(reply, reason):
    page = PAGE.changed([replace(PAGE.elements[0], limits=(70, 75))])
    env = LayoutEnv(page)
    step = env.step(reply)
    assert env.page == page and step.reward < 0 and not step.info["valid"]
    assert f"Refused: {reason}." in env.prompt()[1]["content"]
    assert "script" not in str(env.prompt())
    env.step("move c down")
    assert "Refused" not in env.prompt()[1]["content"]


@pytest.mark.parametrize("family", FAMILIES)
def test_legal_edits_never_break_a_hard_rule(family):
    rng = random.Random(0)
    for _ in range(15):
        page = good_page(family, rng, unseen=False, keep_out=True)
        for _ in range(40):
            page = apply(page, random_edit(page, rng))
            for e in page.elements:
                assert e.box.beyond(page.frame(e)) < 1
                assert e.limits[0] - 0.1 < e.box.size < e.limits[1] + 0.1
                if e.kind != "image":
                    assert e.box.w / e.box.h == pytest.approx(e.ratio)
                    assert page.region_of(e.box) != page.brief.keep_out


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.sampled_from([*VERBS, *REGIONS, "a", "g", "row", "{", '"']) | st.text()))
def test_any_reply_gets_a_bounded_reward(words):
    assert -1.2 < LayoutEnv(PAGE).step(" ".join(words)).reward < 1.2
