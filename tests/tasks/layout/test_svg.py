import itertools
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from kit.tasks.layout.search import greedy_edit
from kit.tasks.layout.svg import draw
from kit.tasks.layout.task import LayoutTask

TASK = LayoutTask()


def test_a_picture_is_small_holds_the_copy_and_shows_each_mend():
    for split, index in itertools.product(("train", "unseen"), range(12)):
        env = TASK.start(TASK.problem(split, 2, index))
        before = TASK.picture(env)
        lines = {node.text for node in ElementTree.fromstring(before).iter()}
        assert all(line in lines for e in env.page.elements for line in e.text.splitlines())
        assert len(before) < 9000
        env.step(str(greedy_edit(env.page)))
        assert TASK.picture(env) != before


def test_markup_in_copy_stays_text():
    page, markup = TASK.start(TASK.problem("train", 0, 0)).page, "</text><script>a&b</script>"
    root = ElementTree.fromstring(
        draw(page.changed(replace(e, text=markup) for e in page.elements))
    )
    assert not any(node.tag.endswith("script") for node in root.iter())
    assert markup in {node.text for node in root.iter()}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_type_stays_inside_its_box():
    from playwright.sync_api import sync_playwright

    pictures = "".join(TASK.picture(TASK.start(TASK.problem("train", 2, i))) for i in range(18))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page()
        tab.set_content(pictures)
        spills = tab.evaluate(
            """[...document.querySelectorAll('text')].map(text => {
                const box = text.getBBox(), room = text.ownerSVGElement.viewBox.baseVal;
                const across = box.x + box.width - room.width;
                const down = box.y + box.height - room.height;
                return Math.max(-box.x, across, -box.y, down) / box.height;
            })"""
        )
        browser.close()
    assert len(spills) > 100 and max(spills) < 0.2
