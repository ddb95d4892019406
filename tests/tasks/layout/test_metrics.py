from dataclasses import replace

import pytest

from kit.tasks.layout.critic import note
from kit.tasks.layout.metrics import assess
from kit.tasks.layout.page import FAINT, Box, Brief, Element, Page, Place

TEXT = {"group": "head", "side": "left"}
PAGE = Page(
    "poster",
    (
        Element("title", "heading", Box(40, 40, 400, 80), importance=3, order=1, **TEXT),
        Element("sub", "text", Box(40, 134, 300, 30), order=2, **TEXT),
        Element("hero", "image", Box(40, 190, 520, 570), side="center"),
        Element(
            "badge", "badge", Box(460, 600, 100, 100), 1, 1, None, None, "", (80, 125), 1, "right"
        ),
    ),
    Brief("bold", "inform", (Place("badge", "lower_right"),), 0.3),
    guides=(("left", 40), ("center", 300), ("right", 560)),
)


def changed(name, **fields):
    return PAGE.changed(replace(e, **fields) for e in PAGE.elements if e.id == name)


@pytest.mark.parametrize(
    ("page", "metric", "words"),
    [
        (changed("sub", box=Box(40, 80, 300, 30)), "overlap", "sub overlaps title."),
        (changed("sub", box=Box(90, 134, 300, 30)), "alignment", "sub is out of line."),
        (changed("badge", box=Box(460, 700, 100, 100)), "spacing", "badge breaks the margin."),
        (changed("title", emphasis=FAINT), "hierarchy", "title is too weak."),
        (changed("sub", side="center", box=Box(150, 134, 300, 30)), "grouping", "is scattered."),
        (changed("title", order=3), "reading_order", "title is read before sub."),
        (changed("badge", box=Box(420, 600, 140, 70)), "aspect_ratio", "badge is stretched."),
        (changed("badge", box=Box(510, 600, 50, 50)), "occupancy", "badge is too small."),
        (changed("badge", z=-1), "text_fit", "badge is hidden."),
        (changed("badge", box=Box(460, 220, 100, 100)), "brief", "wants it lower_right."),
        (changed("hero", box=Box(40, 520, 520, 240)), "negative_space", "gaping hole."),
    ],
)
def test_each_flaw_lowers_its_metric_and_the_critic_names_it(page, metric, words):
    report = assess(page)
    assert assess(PAGE).quality == 1
    assert min(report.metrics, key=report.metrics.get) == metric
    assert report.quality < 0.96 and note(report).endswith(words)


def test_weight_in_one_corner_is_unbalanced():
    assert assess(replace(PAGE, elements=PAGE.elements[:2], brief=None)).metrics["balance"] < 0.5


def test_the_critic_blames_a_cause_before_its_symptom():
    page = changed("badge", box=Box(340, 40, 220, 220))
    page = replace(page, brief=None)
    assert assess(page).metrics["overlap"] < 1
    assert note(assess(page)) == "badge is too big."
