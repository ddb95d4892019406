"""The live Space: uploaded to the loopback Hub, and run from the built folder alone."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from gradio_client import Client
from huggingface_hub import SpaceCard
from playwright.sync_api import expect

import kit
from kit import rollout
from kit.evaluation.scale import number
from kit.types import KitError, Sampling, Scripted
from tests.hub.browser import PHONE, browser, overflows  # noqa: F401
from tests.hub.scripted_run import HOSTILE
from tests.publishing.test_model_export import reload_here, run  # noqa: F401
from tests.runs.editing import update

# ruff: noqa: F811
SPACE = "tester/live"
expect.set_options(timeout=120_000)


@pytest.fixture(autouse=True)
def quick(reload_here, monkeypatch):
    monkeypatch.setattr("kit.plots.panel_pictures", lambda log: {})


def test_a_live_space_asks_for_zerogpu_and_cannot_turn_static(hub, run):
    hub.gradio = True
    kit.publish(run, SPACE, live=True)
    repo, files = hub.repo(SPACE, "space"), hub.files(SPACE, "space")
    card = SpaceCard(files["README.md"].decode()).data
    assert (repo.sdk, repo.hardware, card.sdk) == ("gradio", "zero-a10g", "gradio")
    assert {card.app_file, "adapter/adapter_model.safetensors"} <= set(files)
    assert b"peft==" in files["requirements.txt"] and b"unsloth" not in files["requirements.txt"]
    assert hub.token.encode() not in b"".join(files.values())
    with pytest.raises(KitError, match=r"is a gradio Space.*another name"):
        kit.publish(run, SPACE)
    assert hub.files(SPACE, "space") == files
    folder = kit.publish(run).folder
    assert not [path for path in folder.rglob("*.*") if path.name.startswith(("app", "adapter"))]
    card = SpaceCard.load(folder / "README.md").data
    assert (card.sdk, card.app_file) == ("static", None)


def test_a_refusal_offers_the_static_space_and_that_one_cannot_turn_live(hub, run):
    hub.fail(403, "repos/create")
    for status in (403, 402):
        with pytest.raises(KitError, match=f"(?s){status}.*static Space is free"):
            kit.publish(run, SPACE, live=True)
    assert not hub.repos
    kit.publish(run, SPACE)
    before = hub.files(SPACE, "space")
    hub.gradio = True
    with pytest.raises(KitError, match=r"is a static Space.*another name"):
        kit.publish(run, SPACE, live=True)
    assert hub.files(SPACE, "space") == before


@pytest.fixture
def app(run, tmp_path):
    """Start app.py where neither the run nor the checkout is at hand."""
    folder = kit.publish(run, live=True, folder=tmp_path / "space").folder
    episode = run.episodes("grpo")[1]
    shutil.rmtree(run.path)
    env = {**os.environ, "PYTHONPATH": "", "HF_HUB_OFFLINE": "1", "GRADIO_ANALYTICS_ENABLED": "0"}
    command = [sys.executable, "-u", "app.py"]
    with subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            found = (re.search(r"http://127\S+", line) for line in process.stdout)
            yield next(filter(None, found))[0], episode
        finally:
            process.kill()


def test_the_app_plays_as_the_trained_policy_did_and_takes_a_visitors_page(
    browser, app, tmp_path, monkeypatch
):
    url, episode = app
    page = browser.new_page(viewport=PHONE)
    page.route(lambda address: not address.startswith(url), lambda route: route.abort())
    page.goto(url)
    page.get_by_role("link", name="Try it yourself").click()
    assert page.url.endswith("#ask") and page.evaluate("document.activeElement.id") == "ask"
    page.get_by_label("Held-out problem").fill("2")
    page.get_by_role("button", name="Run the model").click()
    expect(page.locator(".outcome")).to_be_visible()
    replies = page.locator(".film code").all_text_contents()
    assert replies == [turn["reply"] for turn in episode["turns"]]
    assert "never trained on" in page.locator(".hero .lead").inner_text() and not overflows(page)
    steps = page.locator(".film figcaption").all_text_contents()[1:]
    for text, turn in zip(steps, episode["turns"], strict=True):
        assert f"Quality {number(turn['info']['quality'])}" in text and "Critic: " in text
        assert ("Refused: " in text) != turn["info"]["valid"]

    page.get_by_role("button", name="Or bring your own problem").click()
    own = page.get_by_role("button", name="Run it on my problem")
    for text, cause in [(" ", "Paste a problem"), (HOSTILE, "not one JSON value")]:
        page.get_by_label("Your problem").fill(text)
        own.click()
        expect(page.locator(".failure")).to_contain_text(cause)
    assert page.locator(".outcome").count() == 0
    page.get_by_role("button", name="Fill in an example").click()
    expect(page.get_by_label("Your problem")).to_have_value(re.compile("Night Market"))
    own.click()
    expect(page.locator(".outcome")).to_contain_text("Your problem")
    expect(page.locator(".explanation")).to_contain_text(re.compile("not improve.*beyond", re.S))
    page.get_by_role("button", name="Run the model").click()
    expect(page.locator(".outcome")).to_contain_text("Held-out problem 2")
    assert "Held-out problem 3" in Client(url).predict(index=3, api_name="/watch")

    page.get_by_role("tab", name="Results").click()
    report = page.frame_locator("iframe.report")
    expect(report.locator("[data-stage=grpo] img")).to_be_visible()
    expect(report.locator(".hero")).to_be_hidden()
    link = report.locator("#reproduce a[download]").first.evaluate("link => link.href")
    assert json.loads(page.request.get(link).body())["cells"]
    for link in report.locator("#use a").all():
        (saved := tmp_path / "mine" / link.inner_text()).parent.mkdir(parents=True, exist_ok=True)
        saved.write_bytes(page.request.get(link.evaluate("link => link.href")).body())
    monkeypatch.chdir(tmp_path / "mine")
    exec(report.locator("#use pre").text_content(), names := {})
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]
    page.close()


def test_for_a_users_own_task_the_app_answers_a_typed_prompt(run):
    from spaces.zero.wrappers import exception_result

    from kit.publishing.space.app import Generator, interface

    source = {"source": "/home/me/questions.csv", "options": {"system": "Be brief."}}
    described = {"name": "questions.csv", "system": "Be brief.", "max_new_tokens": 12}
    update(run, task={**described, "source": source})
    folder = kit.publish(run, live=True, rows=True).folder
    assert "/home/me" not in (folder / "app.json").read_text()
    generator = Generator(folder)

    def on_zerogpu(task, problem):
        """Pass on an error as `spaces` does, from the process that has the GPU."""
        try:
            return generator.play(task, problem)
        except Exception as error:
            result = pickle.loads(pickle.dumps(exception_result(error)))
        raise result.gradio_error or RuntimeError(result.error_cls)

    demo = interface(folder, generator, on_zerogpu)
    answer = next(handler for handler in demo.fns.values() if handler.api_name == "answer")
    assert answer.inputs[0].value == "Be brief."
    task = kit.load_task("layout")
    system, user = task.start(task.problem("test", 0, 0)).prompt()
    expected = run.episodes("grpo")[0]["turns"][0]["reply"]
    assert answer.fn(system["content"], user["content"]) == expected
    for prompt, cause in [(" ", "Write a prompt"), ("é" * 5000, "Shorten it")]:
        with pytest.raises(Exception, match=cause):
            answer.fn("", prompt)


def test_a_typed_question_gets_the_worked_examples_of_training(tmp_path):
    from kit.publishing.space.app import interface

    task, prompts = kit.load_task("sql"), []
    settings = {"title": "", "first_screen": "", "task": task.source, "system": "", "example": ""}
    settings |= {"image_size": 0, "labels": []}

    def play(task, problem):
        prompts.append(task.start(problem).prompt())
        return rollout.play(Scripted(lambda env, rng: "SELECT 1"), task, [problem], Sampling())[0]

    demo = interface(tmp_path, SimpleNamespace(settings=settings), play)
    answer = next(handler for handler in demo.fns.values() if handler.api_name == "answer")
    problem = task.problem("test", 0, 0)
    assert answer.fn(task.system, problem.data["prompt"]) == "SELECT 1"
    assert prompts == [task.start(problem).prompt()]
