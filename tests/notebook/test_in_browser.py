"""The dashboard and the playground, driven in JupyterLab.

SCREENSHOTS names a folder for pictures of each stage.
"""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.notebook.lab import lab

HOSTILE = "<img src=x onerror=window.hacked=1><script>window.hacked=1</script><b>$x$</b>"
PAGE = {
    "id": "Open day",
    "canvas": {"w": 600, "h": 800},
    "elements": [
        {"type": "title", "text": "Open day", "x": 40, "y": 60, "w": 520, "h": 110},
        {"type": "image", "x": 70, "y": 130, "w": 480, "h": 380},
        {"type": "text", "text": HOSTILE, "x": 55, "y": 620, "w": 400, "h": 60},
    ],
}
DASHBOARD = f"""
import pathlib, time, kit
from kit.diagnosis.guards import check
from kit.notebook.dashboard import Dashboard
from kit.progress import Bar
from tests.diagnosis.simulated import broken, healthy

task = kit.load_task("layout")
picture = task.picture(task.start(task.problem("train", 0, 0)))
rows = broken(healthy(60), 25, 60, {{"completions/clipped_ratio": 0.6}})
board = Dashboard(kit.Run("run", steps=60))
for row in Bar(rows, desc="GRPO", mininterval=0, miniters=1):
    samples = [
        dict(step=row["step"], kind=kind, prompt={HOSTILE!r}, reply=reply, reward=reward,
             scores=dict(gain=reward, finish=0.0, judge=None), picture=picture)
        for kind, reply, reward in [("best", "align title", 0.2), ("worst", {HOSTILE!r}, -0.05)]
    ]
    board.update(row, samples, check(rows[:row["step"]]))
    while row["step"] == 40 and not pathlib.Path("go").exists():
        time.sleep(0.1)
board.close()
"""
PLAYGROUND = f"""
from kit.types import Scripted
policies = {{name: task.baselines()[name] for name in ("random", "greedy")}}
kit.playground(task, policies | {{"hostile": Scripted(lambda env, rng: {HOSTILE!r})}})
"""


def look(output, name):
    if folder := os.environ.get("SCREENSHOTS"):
        output.screenshot(path=f"{folder}/{name}.png")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_dashboard_and_the_playground_work_in_jupyterlab(tmp_path):
    with lab(tmp_path, [DASHBOARD, PLAYGROUND]) as page:
        outputs = page.locator(".jp-Cell-outputArea")
        watch_the_dashboard(outputs.nth(0), tmp_path)
        use_the_playground(outputs.nth(1), tmp_path)
        reopen_without_a_kernel(page)
        assert page.evaluate("window.hacked") is None


def watch_the_dashboard(board, folder):
    expect(board.locator(".kit-status")).to_contain_text("Step 40")
    expect(board.locator(".kit-progress")).to_contain_text(re.compile("39 of 60.* left"))
    expect(board.locator("progress")).to_be_visible()
    expect(board.locator(".kit-finding")).to_contain_text("truncated")
    expect(board.locator(".kit-card").nth(1).locator("pre").first).to_have_text(HOSTILE)
    reward = board.get_by_alt_text("Reward", exact=True)
    early = reward.get_attribute("src")
    look(board, "dashboard-live")

    (folder / "go").touch()
    expect(board.locator(".kit-progress")).to_contain_text("60 of 60")
    expect(reward).not_to_have_attribute("src", early)
    expect(board.locator(".jupyter-widgets")).to_have_count(0)
    expect(board.locator(".jp-OutputArea-child")).to_have_count(4)


def use_the_playground(board, folder):
    def press(name):
        board.get_by_role("button", name=name, exact=True).click()

    yours, _, greedy, hostile = (board.locator(".kit-card").nth(index) for index in range(4))
    start = yours.locator(".kit-quality b").inner_text()
    press("Step")
    expect(greedy.locator(".kit-turn")).to_have_count(1)
    expect(hostile.locator(".kit-turn pre")).to_have_text(HOSTILE)
    better = greedy.locator(".kit-quality b").inner_text()
    assert float(better) > float(start)

    edit = greedy.locator(".kit-turn pre").inner_text()
    board.get_by_label("Your edit").select_option(label=edit.split()[0])
    board.locator("select").nth(2).select_option(label=edit)
    press("Apply")
    expect(yours.locator(".kit-quality b")).to_have_text(better)
    look(board, "playground")
    press("Undo")
    expect(yours.locator(".kit-quality b")).to_have_text(start)

    board.get_by_placeholder("paste a page").fill('{"canvas": ')
    press("Load")
    expect(board.locator(".kit-message")).to_contain_text("not one JSON value")
    (folder / "pages.json").write_text(json.dumps([PAGE, PAGE]))
    for _ in range(2):  # the same file, a second time too
        with board.page.expect_file_chooser() as chooser:
            board.get_by_role("button", name="Your pages").click()
        chooser.value.set_files(folder / "pages.json")
        expect(board.locator(".kit-message")).to_contain_text("Your page 1 of 2: Open day")
        expect(greedy.locator(".kit-turn")).to_have_count(0)
        press("Step")
        expect(greedy.locator(".kit-turn")).to_have_count(1)
    press("Play to the end")
    expect(hostile).to_contain_text("The episode is over")
    before, after = (float(lane.locator(".kit-quality b").inner_text()) for lane in (yours, greedy))
    assert after > before
    look(board, "playground-own-page")


def reopen_without_a_kernel(page):
    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.set_viewport_size({"width": 600, "height": 1400})
    page.reload()
    dashboard, playground = (page.locator(".jp-Cell-outputArea").nth(n) for n in range(2))
    expect(playground.locator(".kit-card").nth(3)).to_contain_text("The episode is over")
    expect(playground.get_by_text("Error displaying widget")).to_have_css("font-size", "0px")
    panels = [image.bounding_box() for image in dashboard.locator(".kit-curves img").all()]
    assert len({panel["x"] for panel in panels}) == 1 and panels[0]["width"] > 150
    look(playground, "playground-reopened")
