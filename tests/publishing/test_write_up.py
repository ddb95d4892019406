"""The pictures in Blog.md: which are published, and that none is lost."""

import shutil

import pytest
from huggingface_hub import HfApi

import kit
from kit.templating import data_address
from kit.types import KitError
from tests.publishing.test_publish import SPACE, original, retrain, run  # noqa: F401

# ruff: noqa: F811
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>'


def test_pictures_are_in_the_page_and_beside_the_write_up(hub, run):
    (run / "my figures").mkdir()
    (run / "my figures/Café.JPG").write_bytes(b"photo")
    (run / "plot.svg").write_bytes(SVG)
    (run / "unused.png").write_bytes(b"private")
    pasted = data_address(b"pasted", "image/png")
    (run / "Blog.md").write_text(
        f"![a](<./my figures/Café.JPG>) ![b][ref] ![c]({pasted})\n\n[ref]: plot.svg?raw=1\n\n"
        "`![code](unused.png)` <!-- ![comment](unused.png) -->"
    )
    kit.publish(run, SPACE)
    files = hub.files(SPACE, "space")
    assert (files["my figures/Café.JPG"], files["plot.svg"]) == (b"photo", SVG)
    for address in (data_address(b"photo", "image/jpeg"), data_address(SVG), pasted):
        assert f'<img src="{address}"'.encode() in files["index.html"]
    assert "unused.png" not in files


def test_a_picture_outside_the_folder_or_its_limits_is_left_out_with_the_reason(run, capsys):
    outside = run.with_name("outside.png")
    outside.write_bytes(b"private")
    (run / "link.png").symlink_to(outside)
    (run / "huge.png").write_bytes(bytes(5_000_001))
    reasons = {
        "../outside.png": "only a file inside",
        str(outside): "only a file inside",
        "https://example.invalid/far.png": "only a file inside",
        "link.png": "there is no such file",
        "gone.png": "there is no such file",
        "x" * 300 + ".png": "there is no such file",
        "run.json": "its name must end in",
        "huge.png": "it is over 5 MB",
    }
    (run / "Blog.md").write_text(" ".join(f"![caption]({name})" for name in reasons))
    folder = kit.publish(run).folder
    said, page = capsys.readouterr().out, (folder / "index.html").read_text()
    for name, reason in reasons.items():
        assert f"{name} in Blog.md is left out: {reason}" in said
    assert page.count("[caption]") == len(reasons) and not list(folder.rglob("*.png"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(bytes(4_500_000), "over 20 MB"), (b"hf_" + b"a" * 34, "a token")],
    ids=["size", "key"],
)
def test_too_much_in_all_or_a_key_in_a_picture_stops_the_publish(run, content, cause):
    (run / "a.svg").write_bytes(content)
    (run / "Blog.md").write_text("![](a.svg)" * 5)
    with pytest.raises(KitError, match=cause):
        kit.publish(run)
    assert not (run / "space").exists()


@pytest.mark.parametrize("place", ["built folder", "hub", "earlier run"])
def test_a_picture_beside_another_copy_of_the_write_up_is_taken_in(hub, run, original, place):
    kit.publish(run, SPACE)
    (run / "Blog.md").write_text("![mine](mine.svg)")
    if place == "hub":
        HfApi().upload_file(
            path_or_fileobj=SVG, path_in_repo="mine.svg", repo_id=SPACE, repo_type="space"
        )
        shutil.rmtree(run / "space")
    else:
        (run / ("space/mine.svg" if place == "built folder" else "mine.svg")).write_bytes(SVG)
    if place == "earlier run":
        retrain(run, original, set_aside=True)
    kit.publish(run, SPACE)
    assert data_address(SVG).encode() in hub.files(SPACE, "space")["index.html"]
    (run / "Blog.md").write_text("No picture after all.")
    kit.publish(run, SPACE)
    assert "mine.svg" not in hub.files(SPACE, "space") and (run / "mine.svg").read_bytes() == SVG
