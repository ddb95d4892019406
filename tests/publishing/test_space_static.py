"""The static Space, driven in Chromium from the built folder alone."""

import base64
import json
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import kit
from kit.evaluation.scale import number
from kit.publishing.formatting import escape_markdown
from kit.runs.files import write_json
from kit.templating import data_address
from tests.hub.browser import PHONE, browser, overflows  # noqa: F401
from tests.hub.scripted_run import HOSTILE, layout_run, text_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return kit.Run(layout_run(tmp_path_factory.mktemp("layout") / "run"))


@pytest.fixture(scope="module")
def published(run, tmp_path_factory):
    return kit.publish(run, folder=tmp_path_factory.mktemp("site"))


@pytest.fixture
def visit(browser):  # noqa: F811
    page, trouble = browser.new_page(viewport=PHONE), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda r: r.is_navigation_request() or trouble.append(r.url[:80]))

    def visit(folder):
        page.goto((folder / "index.html").as_uri())
        return page

    yield visit
    page.close()
    assert [item for item in trouble if not str(item).startswith("data:")] == []


def shown(page, stage):
    address = page.locator(f"[data-stage={stage}] img").get_attribute("src")
    return base64.b64decode(address.partition(",")[2]).decode()


def test_a_phone_shows_the_figures_curves_and_findings_and_loads_nothing_else(
    visit, run, published
):
    page = visit(published.folder)
    compared, text = kit.compare(run), page.locator("#comparison").inner_text()
    means = [result.to_json() for result in compared.policies.values()]
    for entry in [*means, *compared.differences.values()]:
        assert f"{number(entry['low'])} to {number(entry['high'])}" in text
    assert "hit the length limit" in page.locator("#doctor").inner_text()
    assert page.locator("#curves img").count() == 3 and page.locator("#write-up img").count() == 1
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    for link in page.locator("a[download]").all():
        assert (published.folder / link.get_attribute("href")).is_file()
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    assert not overflows(page)


def test_each_stage_keeps_its_own_validation_curve(visit, tmp_path):
    path = text_run(tmp_path / "run")
    info = json.loads((path / "run.json").read_text())
    write_json(path / "run.json", info | {"config": info["config"] | {"demonstrations": "expert"}})
    rows = [{"stage": "sft", "step": n, "loss": 1 / n, "validation": 0.1 * n} for n in (1, 2)]
    rows += [row | {"validation": 0.9} for row in kit.Run(path).metrics()]
    (path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    page = visit(kit.publish(path, folder=tmp_path / "site").folder)
    taught, rewarded = page.locator(".curves").all()
    own = (part.get_by_alt_text("Validation").get_attribute("src") for part in (taught, rewarded))
    assert len(set(own)) == 2 and taught.get_by_alt_text("loss").count() == 1


def test_the_replay_opens_on_the_median_problem_and_steps_through_every_stage(
    visit, run, published
):
    page = visit(published.folder)
    scores = run.evaluations()["policies"]["grpo"]["scores"]
    opened = page.locator("[aria-pressed=true]").get_attribute("data-problem")
    assert scores[int(opened)] == sorted(scores)[len(scores) // 2]
    worst = scores.index(min(scores))
    page.get_by_role("button", name="worst").click()
    for step in (0, 1, 2):
        page.locator("#turn").fill(str(step))
        for stage in ("base", "sft", "grpo"):
            episode = run.episodes(stage)[worst]
            assert shown(page, stage) == [episode, *episode["turns"][:step]][-1]["picture"]
            card = page.locator(f"[data-stage={stage}]")
            for turn in episode["turns"][step : step + 1]:
                assert card.locator(".critique").inner_text().split("Critic")[1] in turn["prompt"]
            for turn in episode["turns"][:step][-1:]:
                assert number(turn["info"]["quality"]) in card.locator(".score b").inner_text()
            is_over = step >= len(episode["turns"])
            result = f"quality gain {number(episode['score'])}" if is_over else ""
            assert card.locator(".score span").inner_text() == result
    assert "Refused: that was not an edit" in page.locator(".base .critique").inner_text()
    assert page.locator("[data-stage=grpo] img").bounding_box()["width"] > 0.8 * PHONE["width"]
    page.locator("#turn").fill("0")
    page.get_by_role("button", name="Play").click()
    page.locator("[data-stage=grpo] .now").wait_for()
    assert page.locator("#position").inner_text().startswith("Step")


def test_the_notebook_preview_works_inside_its_sandbox(browser, published):  # noqa: F811
    page = browser.new_page()
    page.set_content(published._repr_html_())
    frame = page.frame_locator("iframe")
    frame.get_by_role("link", name="Watch it work").click()
    frame.get_by_role("button", name="best").click()
    assert "best" in frame.locator("[aria-pressed=true]").inner_text()


def test_replies_names_and_the_write_up_stay_text(visit, tmp_path):
    reply = HOSTILE + "x" * 500
    path = text_run(tmp_path / "run", reply)
    info = json.loads((path / "run.json").read_text())
    info["rewards"][0]["name"] = HOSTILE
    write_json(path / "run.json", info)
    (path / "Blog.md").write_text(f"{HOSTILE}\n\n![far](elsewhere.png) [x](javascript:alert(1))")
    page = visit(kit.publish(path, rows=True).folder)
    assert page.locator("[data-stage=base] li code").inner_text() == reply
    for question in ("#question", ".hero .question"):
        assert "<b>bold</b>" in page.locator(question).inner_text()
    assert page.locator(".hero .reply").first.inner_text().startswith(HOSTILE)
    assert HOSTILE in page.locator("#write-up").text_content()
    assert page.locator("#write-up img, #write-up a, img[src=x]").count() == 0
    assert page.evaluate("window.hacked") is None and not overflows(page)


@pytest.mark.parametrize("missing", ["evaluation", "training", "more problems"])
def test_an_unfinished_run_gives_a_page_of_what_there_is(visit, run, tmp_path, missing):
    path = shutil.copytree(run.path, tmp_path / "run")
    if missing == "evaluation":
        shutil.rmtree(path / "episodes")
        (path / "eval.json").unlink()
    else:
        (path / "metrics.jsonl").unlink()
    if missing == "more problems":
        evaluated = run.evaluations()
        for result in evaluated["policies"].values():
            result["scores"] = result["scores"][:1]
        write_json(path / "eval.json", evaluated)
    text = visit(kit.publish(path, rows=True).folder).locator("body").inner_text()
    assert ("not been evaluated" in text) == ("How it learned" in text) == (missing == "evaluation")
    assert ("too few problems to tell" in text) == (missing == "more problems")


def test_the_first_screen_of_a_phone_has_the_sentence_and_both_posters(visit, run, published):
    page = visit(published.folder)
    assert "is 100% of what the best scripted rule" in page.locator(".lead").inner_text()
    boxes = [image.bounding_box() for image in page.locator(".hero img").all()]
    assert len(boxes) == 2 and all(box["y"] + box["height"] < PHONE["height"] for box in boxes)
    sources = [image.get_attribute("src") for image in page.locator(".hero img").all()]
    ends = [[e["picture"], e["turns"][-1]["picture"]] for e in run.episodes("grpo")]
    assert sources in [[data_address(svg) for svg in pair] for pair in ends]
    page.locator(".hero img").first.click()
    assert page.locator(".hero img").last.bounding_box()["width"] > 0.8 * PHONE["width"]


def test_a_tap_after_enlarging_a_poster_moves_the_focus_and_the_address(browser, published):  # noqa: F811
    with browser.new_page(viewport=PHONE, has_touch=True) as page:
        page.goto((published.folder / "index.html").as_uri())
        page.locator(".hero img").first.tap()
        page.get_by_role("link", name="Reproduce it").tap()
        assert page.url.endswith("#reproduce")
        assert page.evaluate("document.activeElement.id") == "reproduce"
        assert "weights aren't included" in page.locator("#use").inner_text()
        assert "isn't published" not in page.locator("#reproduce").inner_text()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_follows_the_visitors_theme(visit, published, scheme):
    page = visit(published.folder)
    page.emulate_media(color_scheme=scheme)
    for part in ("body", ".stage", ".card", "#play"):
        style = page.locator(part).first.evaluate(
            "part => ['color', 'backgroundColor'].map(key => getComputedStyle(part)[key])"
        )
        ink, paper = (int(re.findall(r"\d+", colour)[1]) for colour in style)
        assert abs(ink - paper) > 150
        assert part == "#play" or (paper < ink) == (scheme == "dark")


def test_right_to_left_text_starts_on_the_right_and_a_wide_table_scrolls(visit, tmp_path):
    path = text_run(tmp_path / "run", "لا أعرف!")
    table = "| unbreakable_heading " * 9 + "|\n" + "| --- " * 9 + "|"
    (path / "Blog.md").write_text(f"שלום!\n\n{table}\n")
    page = visit(kit.publish(path, rows=True).folder)
    page.locator("#write-up summary").click()
    gaps = """part => {
        const range = document.createRange();
        range.selectNodeContents(part);
        const text = range.getBoundingClientRect(), box = part.getBoundingClientRect();
        return [text.left - box.left, box.right - text.right];
    }"""
    for part in (".hero .reply", ".base li code", ".prose p"):
        left, right = page.locator(part).first.evaluate(gaps)
        assert left > 100 > right
    assert page.locator(".prose th").first.bounding_box()["height"] < 40 and not overflows(page)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text("ab _*`[]()<>|&#!\\~\n", min_size=1).filter(str.strip))
def test_any_name_reads_the_same_in_markdown(name):
    escaped = escape_markdown(name)
    tokens = MarkdownIt("commonmark").enable("strikethrough").parseInline(escaped)[0].children
    assert {token.type for token in tokens} == {"text"}
    assert "".join(token.content for token in tokens) == " ".join(name.split())
