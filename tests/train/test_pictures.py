"""A run on pictures, from a folder to a published page."""

import json
import random
import subprocess
import sys

import pytest
from PIL import Image

import kit
from kit import api
from kit.hardware import Hardware
from kit.tasks.bins import SHAPES, draw_shape
from tests import families
from tests.commands import command  # noqa: F401

SMALL = {"warm_start_steps": 40, "warm_start_learning_rate": 5e-3, "steps": 2, "groups": 2}
SMALL |= {"group_size": 4, "eval_episodes": 16, "learning_rate": 1e-4}


@pytest.fixture(scope="module")
def seeing(tiny_model, tmp_path_factory):
    return families.build(tmp_path_factory.mktemp("model"), "SmolVLM", tiny_model)


@pytest.fixture(scope="module")
def trained(seeing, tmp_path_factory):
    """The label is the colour, which even a random tower shows."""
    home, rng, got = tmp_path_factory.mktemp("pictures"), random.Random(0), []
    for n in range(60):
        label = ("red", "blue")[n % 2]
        (home / "tiles" / label).mkdir(parents=True, exist_ok=True)
        shape = draw_shape(rng.choice(SHAPES), rng, 48)
        Image.blend(shape, Image.new("RGB", shape.size, label), 0.9).save(
            home / f"tiles/{label}/{n}.png"
        )

    def plain(image, prompt):
        got.append((image.size, prompt))
        return 0

    def of_trl(prompts, completions, **columns):
        got.append((prompts[0][-1]["content"][0]["image"].size, columns["images"][0][0].size))
        return [0] * len(completions)

    rewards = [kit.rewards.accuracy, kit.Reward(plain, 0), kit.Reward(of_trl, 0)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hardware, "default_vision_model", str(seeing))
        task, run = kit.load_task(home / "tiles"), kit.Run(home / "run", **SMALL)
        policy = api.train(task, run, rewards=rewards, backend="transformers")
    return run, policy, got


def test_it_learns_and_each_picture_is_encoded_once(trained):
    run, policy, got = trained
    assert kit.compare(run).policies["grpo"].interval["mean"] == 1
    assert policy.renderer.vision.encoded <= 60
    question = "Which of these does the picture show: blue, red?"
    assert {*got} == {((48, 48), question), ((48, 48), (48, 48))}


def test_it_can_be_asked_about_a_picture_or_a_table_of_them(trained, command, tmp_path):  # noqa: F811
    run, tiles = trained[0].path, trained[0].path.parent / "tiles"
    assert command("ask", run, "--image", tiles / "red/0.png") == (0, "red\n")
    (tmp_path / "new.csv").write_text(
        f"id,photo\n1,{tiles}/blue/1.png\n2,gone.png\n3,{tiles}/red/2.png"
    )
    assert command("ask", run, "--file", "new.csv", "--out", "out.csv")[0] == 0
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert [line.rpartition(",")[2] for line in lines[1:]] == ["blue", "", "red"]


def test_pictures_are_shown_but_published_only_with_consent(trained, tmp_path):
    run = trained[0]
    assert kit.compare(run).changes(limit=3)._repr_html_().count("<img") == 3
    for rows in (False, True):
        kit.publish(run, folder=tmp_path / str(rows), rows=rows)
        page = (tmp_path / str(rows) / "index.html").read_text()
        assert ("data:image/svg+xml" in page.partition("<body")[2]) == rows


def test_an_export_answers_with_the_code_on_its_card(trained, tmp_path):
    kit.publish_model(trained[0], folder=tmp_path / "model", merged=True)
    assert "probe.json" not in {path.name for path in (tmp_path / "model").iterdir()}
    code = (tmp_path / "model/README.md").read_text().split("```python\n")[1].split("```")[0]
    folder = tmp_path / "model"
    Image.open(trained[0].path.parent / "tiles/blue/1.png").save(folder / "picture.jpg")
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.stdout.strip() == "blue", done.stderr[-2000:]


@pytest.mark.parametrize(("name", "options"), [("bins", {}), ("layout", {"see": True})])
def test_an_environments_prompt_may_hold_a_picture(seeing, tmp_path, name, options):
    task = kit.load_task(name, **options)
    sizes = SMALL | {"warm_start_steps": 1, "eval_episodes": 2, "validate_every": 0}
    run, policy = (
        kit.Run(tmp_path, **sizes),
        kit.load_model(seeing, backend="transformers"),
    )
    if name == "bins":
        kit.check_task(task)
    kit.grpo(policy, task, run, rewards=[lambda completion: len(completion)])
    kit.evaluate(policy, task, run)
    assert run.metrics()[-1]["grad_norm"] > 0 and run.record.task.pictures
    assert run.episodes("grpo")[0]["picture"] and "[picture]" in json.dumps(run.episodes("grpo"))


def test_a_live_space_answers_about_a_visitors_picture(trained, tmp_path):
    from gradio_client import Client, handle_file

    from kit.publishing.space import app

    generator = app.Generator(folder := kit.publish(trained[0], live=True, folder=tmp_path).folder)
    demo = app.interface(folder, generator, generator.play)
    _, url, _ = demo.launch(prevent_thread_lock=True, quiet=True)
    try:
        tiles, client = trained[0].path.parent / "tiles", Client(url, verbose=False)
        for file in (tiles / "red/0.png", tiles / "blue/1.png"):
            asked = "", generator.settings["example"], handle_file(file)
            assert client.predict(*asked, api_name="/answer") == file.parent.name
    finally:
        demo.close()
