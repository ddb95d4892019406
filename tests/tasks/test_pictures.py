"""Pictures in the shapes that people have them."""

import base64
import io
import json
import pickle
import random
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kit
from kit import pictures
from kit.pictures import Picture, pictures_in
from kit.rollout import first_prompt
from kit.types import KitError

LABELS = ("cat", "dog", "owl")


def noise(seed, size=(12, 8)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


@pytest.fixture
def folder(tmp_path):
    for n in range(30):
        (place := tmp_path / "pets" / LABELS[n % 3]).mkdir(parents=True, exist_ok=True)
        noise(n).save(place / f"{n}.png")
    return tmp_path / "pets"


def seen(task):
    """Return each split's pictures and answers."""
    return {
        split: {(*(p.pixels for p in pictures_in(r["prompt"])), r["answer"]) for r in rows}
        for split, rows in task.splits.items()
    }


def rows_of(folder):
    return [(path.relative_to(folder), path.parent.name) for path in sorted(folder.glob("*/*"))]


def test_a_folder_for_each_label_needs_no_option(folder):
    for stray in (".DS_Store", "cat/.DS_Store", "cat/._0.png", "dog/Thumbs.db", "owl/notes.txt"):
        (folder / stray).write_text("x")
    (folder / "cat/0.png").rename(folder / "cat/0.PNG")
    task = kit.load_task(folder)
    (message,) = first_prompt(task, task.problem("train", 0, 0))
    assert (
        message["content"]
        == f"{message['images'][0]}Which of these does the picture show: cat, dog, owl?"
    )
    assert len(task.rows) == 30 and task.demonstrates == "labels"
    assert "Left out 1 file(s)" in repr(task) and task._repr_html_().count("<img") == 5
    asked = kit.load_task(folder, prompt="Which pet is this?")
    assert asked.rows[0]["prompt"][0]["content"].endswith("]Which pet is this?")
    assert seen(asked) == seen(task)


def test_folders_may_be_split_already(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "all/train")
    (tmp_path / "all/test/cat").mkdir(parents=True)
    shutil.copy(folder / "cat/0.png", tmp_path / "all/test/cat/same.png")
    task = kit.load_task(tmp_path / "all")
    assert task.size("test") == 1 and task.size("train") + task.size("validation") == 29


def file_of(path):
    return {"bytes": path.read_bytes(), "path": None}


def parts(source):
    return [{"role": "user", "content": [source, {"type": "text", "text": "Which?"}]}]


@pytest.mark.parametrize(
    "shape",
    ["csv", "windows", "jsonl", "pil", "frame", "dataset", "parquet", "trl", "openai", "verl"],
)
def test_every_shape_of_table_gives_the_same_splits(folder, shape, monkeypatch):
    rows, file = rows_of(folder), folder.parent / "rows.csv"
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=LABELS))
    source = [{"image": Image.open(folder / path), "label": label} for path, label in rows]
    if shape in ("csv", "windows"):
        slash, line = ("\\", "pets\\{};{}\r\n") if shape == "windows" else ("/", "pets/{},{}\n")
        lines = [line.format(slash.join(path.parts), label) for path, label in rows]
        (source := file).write_text(
            ("File;Label\r\n" if slash != "/" else "image,label\n") + "".join(lines)
        )
    elif shape == "jsonl":
        lines = [
            {"images": [f"pets/{p}"], "question": "<image> Which?", "answer": a} for p, a in rows
        ]
        (source := file.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, lines)))
    elif shape == "frame":
        source = pd.DataFrame([{"photo": folder / path, "label": label} for path, label in rows])
    elif shape in ("dataset", "parquet"):
        own = [{"image": file_of(folder / path), "label": label} for path, label in rows]
        source = datasets.Dataset.from_list(own, features).shuffle(seed=0)
        if shape == "parquet":
            source.to_parquet(source := file.with_suffix(".parquet"))
    elif shape == "trl":
        own = [
            {"prompt": parts({"type": "image"}), "images": [row["image"]], "answer": row["label"]}
            for row in source
        ]
        source = datasets.Dataset.from_list(own)
    elif shape == "openai":
        urls = [base64.b64encode((folder / path).read_bytes()).decode() for path, _ in rows]
        urls = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{u}"}} for u in urls
        ]
        source = [{"messages": parts(u), "answer": a} for u, (_, a) in zip(urls, rows, strict=True)]
    elif shape == "verl":
        asked = [{"role": "user", "content": "Which <image>?"}]
        source = [{"prompt": asked, "images": [file_of(folder / p)], "answer": a} for p, a in rows]
    task = kit.load_task(source)
    assert seen(task) == seen(kit.load_task(folder))
    assert "<image>" not in json.dumps([row["prompt"] for row in task.rows])


@pytest.mark.parametrize("seed", range(5))
def test_a_picture_is_in_one_split_whatever_is_asked_about_it_and_however_it_is_saved(
    tmp_path, seed
):
    rng, rows = random.Random(seed), []
    for n in range(90):
        shown = rng.sample(range(100), rng.choice([1, 1, 1, 2]))
        files = [tmp_path / f"{n}-{k}.{rng.choice(['png', 'bmp', 'tiff'])}" for k in shown]
        for number, file in zip(shown, files, strict=True):
            noise(number).save(file)
        rows.append({"images": files, "question": f"Question {n}?", "answer": "yes"})
    splits = [{p for *own, _ in rows for p in own} for rows in seen(kit.load_task(rows)).values()]
    assert all(splits) and sum(map(len, splits)) == len(set().union(*splits))


def test_photographs_are_upright_and_in_colour(tmp_path):
    def read(image, name, **options):
        image.save(tmp_path / name, **options)
        return Picture.of(tmp_path / name).open(512)

    upright, exif = Image.new("RGB", (40, 80), "red"), Image.Exif()
    upright.paste("blue", (0, 40, 40, 80))
    exif[0x0112] = 6
    turned = read(upright.rotate(90, expand=True), "turned.jpg", exif=exif)
    assert turned.size == (40, 80) and turned.getpixel((20, 10))[0] > 240
    assert read(Image.new("L", (4, 4), 100), "grey.png").getpixel((0, 0)) == (100,) * 3
    deep = Image.fromarray(np.full((4, 4), 100 * 257, np.uint16))
    assert read(deep, "deep.png").getpixel((0, 0)) == (100,) * 3
    assert read(Image.new("RGBA", (4, 4)), "clear.png").getpixel((0, 0)) == (255,) * 3
    assert read(Image.new("P", (4, 4)), "clear.gif", transparency=0).getpixel((0, 0)) == (255,) * 3
    assert read(Image.new("CMYK", (4, 4)), "print.jpg").getpixel((0, 0)) == (255,) * 3
    assert read(Image.new("RGB", (5472, 3648)), "large.jpg").size == (512, 341)


def test_a_missing_damaged_or_huge_picture_is_named(folder, monkeypatch):
    rows = [{"image": str(folder / path), "label": label} for path, label in rows_of(folder)]
    (folder / "cat/0.png").unlink()
    noise(0, (200, 200)).save(cut := folder / "dog/1.png", "JPEG")
    cut.write_bytes(cut.read_bytes()[:3000])
    (folder / "owl/2.png").write_text("<html>Not found</html>")
    noise(0, (50, 50)).save(folder / "cat/3.png")
    monkeypatch.setattr(pictures, "MAX_PIXELS", 50 * 50 - 1)
    with pytest.raises(
        KitError,
        match=r"no picture .*0\.png.*\n.*3\.png is over.*\n.*1\.png.*\n.*2\.png is damaged",
    ):
        kit.load_task(rows)


def test_a_column_that_only_mentions_pictures_isnt_read():
    rows = [{"question": f"Tag {n}?", "answer": "a", "image": "ubuntu:22.04"} for n in range(9)]
    with pytest.warns(kit.tasks.data.dataset.DataWarning, match="can't use"):
        assert isinstance(kit.load_task(rows).rows[0]["prompt"], str)
    rows = [row | {"image": "gone.png"} for row in rows]
    with pytest.raises(KitError, match='image=""'):
        kit.load_task(rows)


def test_a_table_holds_no_pixels_and_a_pickle_takes_the_files_along(folder):
    task = kit.load_task(
        [{"image": Image.open(folder / p), "label": a} for p, a in rows_of(folder)]
    )
    assert all(row["image"].source.is_file() for row in task.rows)
    sent = pickle.dumps(task)
    shutil.rmtree(folder)
    assert pickle.loads(sent).rows[0]["image"].open().size == (12, 8)


def test_a_small_copy_has_no_metadata(tmp_path):
    exif = Image.Exif()
    exif[0x010E] = "my home"
    noise(0).save(tmp_path / "a.jpg", exif=exif, comment="my home")
    address = pictures.as_svg([Picture.of(tmp_path / "a.jpg")]).split("base64,")[1].split('"')[0]
    data = base64.b64decode(address)
    assert b"my home" not in data and Image.open(io.BytesIO(data)).size == (12, 8)


def test_a_picture_that_is_the_answer_isnt_shown(folder):
    rows = [{"question": f"Where is {p}?", "answer": str(folder / p)} for p, _ in rows_of(folder)]
    assert not pictures_in(kit.load_task(rows).rows[0]["prompt"])
