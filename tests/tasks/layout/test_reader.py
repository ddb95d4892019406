import json
import random
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.tasks.layout.env import LayoutEnv
from kit.tasks.layout.generate import good_page
from kit.tasks.layout.metrics import assess
from kit.tasks.layout.reader import MOST_BYTES, boxes_of, parse_pages
from kit.tasks.layout.search import random_edit
from kit.tasks.layout.svg import draw
from kit.tasks.layout.task import LayoutTask
from kit.types import KitError
from tests.commands import command  # noqa: F401

ROOT = Path(__file__).parents[3]
REAL = ROOT.parent / "shared/samples/layouts/publaynet_samples.json"
BOXES = [
    {"type": "title", "x": 20, "y": 20, "w": 260, "h": 40, "text": "Fish & <b>chips</b>"},
    {"type": "figure", "x": 20, "y": 70, "w": 260, "h": 200},
    {"type": "text", "x": 20, "y": 280, "w": 125, "h": 100},
    {"type": "text", "x": 155, "y": 280, "w": 125, "h": 100},
]
PAGE = {"id": "menu", "canvas": {"w": 300, "h": 400}, "elements": BOXES}
CROOKED = PAGE | {"elements": [*BOXES[:2], BOXES[2] | {"x": 28}, BOXES[3]]}


def page_of(value):
    return parse_pages(json.dumps(value))[0]


def with_box(**fields):
    return PAGE | {"elements": [BOXES[0] | fields]}


@pytest.fixture
def layout(command):  # noqa: F811
    """Return what `python -m kit layout` prints, or its error."""

    def run(*words):
        error, printed = command("layout", *words)
        return error or printed

    return run


def ranked_above_jitter(pages, reach):
    def score(page):
        metrics = assess(page).metrics
        return metrics["overlap"] + metrics["alignment"]

    def jittered(page):
        def shift():
            return rng.uniform(-reach, reach) * page.width, rng.uniform(-reach, reach) * page.height

        boxes = [
            {"type": e.kind, "z": e.z, **e.box.shifted(*shift())._asdict()} for e in page.elements
        ]
        return page_of({"w": page.width, "h": page.height, "elements": boxes})

    rng = random.Random(0)
    wins = [score(page) > score(jittered(page)) for page in pages for _ in range(20)]
    return sum(wins) / len(wins)


@pytest.mark.skipif(not REAL.exists(), reason="needs the PubLayNet samples")
@pytest.mark.parametrize("reach", [0.01, 0.02, 0.05])
def test_real_pages_rank_above_jittered_copies(reach):
    share = ranked_above_jitter(parse_pages(REAL), reach)
    print(f"Jitter of up to {reach:.0%}: the original ranks higher in {share:.1%}")
    assert share >= 0.9


def test_pages_given_as_bare_boxes_rank_above_jittered_copies():
    pages = [good_page("flyer", random.Random(seed), unseen=False) for seed in range(8)]
    boxes = [[{"type": e.kind, "z": e.z, **e.box._asdict()} for e in p.elements] for p in pages]
    read = parse_pages(json.dumps([{"w": 600, "h": 800, "elements": each} for each in boxes]))
    assert ranked_above_jitter([*read, page_of(PAGE)], 0.02) >= 0.9


def test_fit_to_the_brief_is_scored_only_when_there_is_one():
    assert len(assess(page_of(PAGE)).metrics) == 11
    env = LayoutEnv(page_of(PAGE | {"brief": {"regions": {"Text1": "lower right"}}}))
    assert env.note == "text1 is misplaced; the brief wants it lower_right."
    assert env.step("anchor text1 lower_right").info["brief_gain"] > 0


@pytest.mark.parametrize(
    "data",
    [
        json.dumps([PAGE]),
        f"Here it is:\n```json\n{json.dumps(PAGE, indent=1)}\n```\n".encode(),
        json.dumps({"source": "mine", "layouts": [PAGE]}),
        json.dumps(PAGE).encode("utf-8-sig"),
        json.dumps(PAGE).encode("utf-16"),
        json.dumps(PAGE).replace('"w"', '"Width"').replace('"h"', '"Height"'),
        json.dumps(PAGE).replace("260", '"260"').replace('"figure"', '"Figure"'),
        json.dumps({"id": "menu", "width": 300, "height": 400, "boxes": BOXES, "brief": None}),
    ],
)
def test_a_page_saved_another_way_reads_the_same(data):
    assert parse_pages(data) == [page_of(PAGE)]


def test_units_do_not_matter_and_come_back():
    tiny = [box | {key: box[key] / 400 for key in "xywh"} for box in CROOKED["elements"]]
    page = page_of({"canvas": {"w": 0.75, "h": 1}, "elements": tiny})
    assert assess(page).quality == pytest.approx(assess(page_of(CROOKED)).quality)
    assert boxes_of(page)[2] == {"id": "text1", "x": 0.07, "y": 0.7, "w": 0.3125, "h": 0.25, "z": 0}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([], "has 0 pages"),
        ([PAGE, 3], "page 2 is not a JSON object"),
        (BOXES, "no list of `elements`"),
        ({"elements": BOXES}, "canvas has no `w`"),
        (with_box(w=0), "element 1 has `w` = 0"),
        (with_box(x="1,5"), "`x` = '1,5'"),
        (with_box(x=float("nan")), "`x` = nan"),
        (with_box(x=1e6), "far off the canvas"),
        (with_box(x=0.1, y=0.1, w=0.5, h=0.2), "fractions"),
        (PAGE | {"elements": BOXES * 26}, "104 elements"),
        (PAGE | {"elements": [box | {"id": "A"} for box in BOXES]}, "4 elements with the id `a`"),
        (PAGE | {"margin": 200}, "leaves no page"),
        (PAGE | {"brief": {"regions": {"title": "north"}}}, "no region `north`"),
        (PAGE | {"brief": {"regions": {"cta": "top"}}}, "names `cta`"),
    ],
)
def test_a_mistake_is_named(value, cause):
    with pytest.raises(KitError, match=cause):
        page_of(value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(json.dumps(PAGE)[:-9], "not one JSON"), ("[" * 10**5, "not one JSON"), (None, "over 20 MB")],
    ids=["cut", "deep", "huge"],
)
def test_a_cut_or_huge_file_is_refused(data, cause):
    with pytest.raises(KitError, match=cause):
        parse_pages(data or " " * (MOST_BYTES + 1))


def test_half_a_character_is_dropped_from_a_page():
    page = page_of(with_box(text="Hi\ud83d", id="a\ud83d") | {"id": "b\udc00"})
    assert (page.name, page.elements[0].id, page.elements[0].text) == ("b", "a", "Hi")


BOX = st.fixed_dictionaries(
    {key: st.floats(-50, 450) for key in "xy"} | {key: st.floats(2, 450) for key in "wh"},
    optional={
        "type": st.sampled_from(["title", "figure", "logo", "cta", "table", "badge", "barcode"]),
        "text": st.text(),
        "group": st.sampled_from("ab"),
        "order": st.integers(0, 3),
    },
)


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(st.lists(BOX, min_size=1, max_size=6), st.integers(0, 3))
def test_any_boxes_can_be_scored_edited_and_drawn(boxes, level):
    page, task = page_of(PAGE | {"elements": boxes}), LayoutTask()
    env, rng = task.start(task.problem_of(page, level)), random.Random(0)
    assert env.page == page
    while not env.done:
        assert 0 <= env.step(str(random_edit(env.page, rng))).info["quality"] <= 1
        assert env.prompt() and len(ElementTree.fromstring(draw(env.page))) > len(boxes)


def test_a_generated_page_survives_being_a_problem():
    task = LayoutTask()
    page = task.start(task.problem("train", 2, 1)).page
    assert task.start(task.problem_of(page)).page == page


def test_the_command_scores_one_page_or_each_of_a_list(tmp_path, layout):
    (tmp_path / "one.json").write_text(json.dumps(PAGE))
    (tmp_path / "two.json").write_text(json.dumps([PAGE, CROOKED]))
    one, two = (json.loads(layout(name, "--json")) for name in ("one.json", "two.json"))
    assert two[0] == one and one["quality"] > two[1]["quality"]
    assert two[1]["metrics"]["alignment"] < 1 and "brief" not in one["metrics"]


def test_the_command_improves_and_draws_a_page(tmp_path, layout):
    file, out = tmp_path / "page.json", tmp_path / "out"
    file.write_text(json.dumps(CROOKED | {"id": "../menu"}))
    result = json.loads(layout(file, "--improve", "greedy", "--out", out, "--json"))
    assert result["improved"]["edits"] == ["align text1", "finalize"]
    assert result["improved"]["elements"][2]["x"] == 20
    assert result["improved"]["quality"] > result["quality"]
    assert len({picture.read_text() for picture in out.glob("*.svg")}) == 2
    assert "Critic: text1 is out of line." in layout(file)


def test_the_command_has_a_runs_model_edit_a_page(tmp_path, trained_run, layout):
    (tmp_path / "page.json").write_text(json.dumps(CROOKED))
    improved = json.loads(layout("page.json", "--improve", trained_run, "--json"))["improved"]
    assert 1 <= len(improved["edits"]) + improved["refused"] <= 10


def test_the_command_names_a_missing_file_or_run_and_a_folder_it_cannot_write(tmp_path, layout):
    file = tmp_path / "page.json"
    assert "Can't read" in layout(file)
    file.write_text(json.dumps(PAGE))
    assert "not a run folder" in layout(file, "--improve", tmp_path)
    assert "Can't write" in layout(file, "--out", file / "pictures")
    (tmp_path / "001-menu.svg").symlink_to("/dev/full")
    assert "No space left" in layout(file, "--out", tmp_path)
