"""A table's run leaves the kit: as a GGUF repo, and as a Space that answers in Chromium."""

import csv
import io
import json
import os
import re
import shutil
import sys
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict

import httpx
import pytest
from gguf import GGUFReader
from huggingface_hub import ModelCard
from playwright.sync_api import expect

import kit
from kit import api, cli
from kit.publishing.export import reload
from kit.publishing.export.form import form_of, recorded_form, values_in
from kit.publishing.space import wllama
from kit.rollout import first_prompt, text_of
from kit.runs.record import TaskRecord
from kit.types import KitError
from tests.conftest import QUICK
from tests.hub.browser import PHONE, overflows
from tests.publishing.visitor import ask, load, visit
from tests.runs.editing import update

SYSTEM = 'Name the "team". </script><b>'
ROWS = [
    {"Subject": f"case {n}", "Body": word, "Team": team}
    for n in range(12)
    for word, team in (("move left", "<i>title"), ("grow logo", "image"))
]
OPTIONS = {"prompt": "About {Subject}: {Body}", "answer": "Team", "system": SYSTEM}
OPTIONS |= {"held_out": 6, "max_new_tokens": 8}


@contextmanager
def checking_here():
    """Run the export's real check in this process, which saves importing torch again."""

    def here(*arguments):
        with redirect_stdout(io.StringIO()) as printed:
            reload.main(*arguments)
        return json.loads(printed.getvalue().splitlines()[-1])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kit.publishing.export.weights._reload", here)
        yield


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    table = tmp_path_factory.mktemp("tickets") / "tickets.csv"
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    settings = QUICK | {"steps": 1, "warm_start_steps": 60, "demonstrations": "expert"}
    run = kit.Run(table.with_name("run"), schedule="smoke", **settings | {"learning_rate": 1e-5})
    with checking_here():
        api.train(
            kit.load_task(table, **OPTIONS), run, model=str(tiny_model), backend="transformers"
        )
        yield run


@pytest.fixture
def run(trained, tmp_path):
    return kit.Run(shutil.copytree(trained.path, tmp_path / "run"))


@pytest.fixture(scope="module")
def space(trained, tmp_path_factory):
    return kit.publish(
        trained, browser=True, rows=True, folder=tmp_path_factory.mktemp("space")
    ).folder


@pytest.mark.parametrize("by_llama_cpp", [True, False])
def test_the_repo_has_the_file_a_modelfile_and_both_scores(
    hub, run, tiny_model, by_llama_cpp, monkeypatch
):
    if not by_llama_cpp:
        monkeypatch.setattr("kit.publishing.export.llama_cpp.SERVER", "not-installed")
    elif not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp")
    published = kit.publish_model(run, "tickets", gguf=True)
    scores, files = published.scores, hub.files("tester/tickets")
    saved = run.evaluations()["policies"]["grpo"]["scores"]
    assert list(scores.exported.scores) == list(scores.original.scores) == saved and any(saved)
    assert scores.by_llama_cpp == by_llama_cpp
    card = ModelCard(files["README.md"].decode())
    for text in (card.text, str(published)):
        assert f"{scores.exported.mean:.3f} for the GGUF file (Q8_0)" in text
    assert "    About {Subject}: {Body}" in card.text and card.data.library_name == "gguf"
    assert f'SYSTEM """{SYSTEM}"""' in files["Modelfile"].decode()
    tensors = GGUFReader(published.folder / "model.gguf").tensors
    assert {tensor.tensor_type.name for tensor in tensors} == {"Q8_0", "F32"}
    assert str(tiny_model).encode() not in b"".join(files.values())


def test_the_score_is_the_quantised_models_own(run, monkeypatch):
    monkeypatch.setattr("gguf.quantize", lambda weights, kind: 0 * weights.astype("float16"))
    monkeypatch.setattr("kit.publishing.export.llama_cpp.SERVER", "not-installed")
    monkeypatch.setattr("gguf.dequantize", lambda weights, kind: weights)
    (run.path / "eval.json").unlink()  # so the original is scored afresh
    scores = kit.publish_model(run, gguf=True, quantization="f16").scores
    assert scores.exported.mean == 0 < scores.original.mean


def test_a_run_without_its_task_is_exported_unscored(run, monkeypatch, capsys):
    update(run, task={**run.info["task"], "source": None})
    monkeypatch.setattr(sys, "argv", ["kit", "publish", str(run.path), "--gguf"])
    with pytest.raises(SystemExit) as ended:
        cli.main()
    assert not ended.value.code and "task=" in capsys.readouterr().out
    assert "wasn't scored" in (run.path / "gguf/README.md").read_text()
    published = kit.publish(run, browser=True, rows=True)
    assert ">Subject</label>" in (published.folder / "index.html").read_text()
    assert published.scores is None
    update(run, task={**run.info["task"], "columns": {}})
    with pytest.raises(KitError, match="task="):
        kit.publish(run, browser=True, rows=True)


def test_a_family_that_cannot_be_converted_gets_a_message(run, monkeypatch):
    monkeypatch.setattr("kit.publishing.export.convert._ARCHITECTURES", {"qwen2": None})
    with pytest.raises(KitError, match=r"can't be exported as GGUF.*its architecture is llama"):
        kit.publish_model(run, gguf=True)
    page = (kit.publish(run, browser=True, rows=True).folder / "index.html").read_text()
    assert "its architecture is llama" in page


def test_a_model_too_large_for_a_browser_leaves_the_rest_of_the_page(run, monkeypatch, capsys):
    monkeypatch.setattr("kit.publishing.space.browser.MOST_BYTES", 1000)
    folder = kit.publish(run, browser=True, rows=True).folder
    page = (folder / "index.html").read_text()
    assert "too large to run in a browser" in page and 'id="replay"' in page
    assert "too large" in capsys.readouterr().out and not list(folder.rglob("*.gguf"))


def test_a_run_that_learned_nothing_still_gets_its_page(run, monkeypatch):
    monkeypatch.setattr("kit.publishing.export.weights._ROUNDING", float("inf"))
    folder = kit.publish(run, browser=True, rows=True).folder
    assert "no new model to try" in (folder / "index.html").read_text()
    assert not list(folder.rglob("*.gguf"))


def test_weights_are_published_only_when_asked_for_and_only_for_questions(
    run, trained_run, tmp_path, capsys
):
    assert not list(kit.publish(run).folder.rglob("*.gguf"))
    assert "browser=True" in capsys.readouterr().out
    page = (
        kit.publish(trained_run, browser=True, folder=tmp_path / "layout").folder
    ) / "index.html"
    assert 'id="ask"' not in page.read_text() and "replays" in capsys.readouterr().out


def ask_example(page):
    page.get_by_role("button", name="Fill in an example").click()
    return ask(page)


def replies_of(run):
    return [episode["turns"][0]["reply"] for episode in run.episodes("grpo")[:5]]


def test_a_visitor_gets_the_kits_answers(browser, space, trained):
    with visit(browser, space, viewport=PHONE) as page:
        fetched, replies = [], replies_of(trained)
        page.on("request", lambda request: fetched.append(request.url))
        assert load(page) == "The model is ready."
        assert page.locator("#ask label").all_inner_texts() == ["Subject", "Body"]
        assert "with the original weights" in page.locator("#ask").inner_text()
        assert ask(page, "long", "é" * 3000) == ""
        assert "too long" in page.locator("#ask-status").inner_text()
        assert [ask_example(page) for _ in replies] == replies
        assert len(set(replies)) > 1 and not overflows(page)
        assert fetched and all("https://127.0.0.1:" in url for url in fetched)


def test_a_tables_page_hands_over_the_model_and_explains_itself(browser, space):
    with visit(browser, space, viewport=PHONE) as page:
        assert page.locator(".labels li").all_inner_texts() == ["<i>title", "image"]
        assert page.locator("[data-stage=base] .flag").inner_text() == "Not one of the labels."
        assert page.locator("[data-stage=grpo] .flag").is_hidden()
        assert page.locator("#curves img").first.get_attribute("alt").startswith("Supervised loss")
        use, again = (page.locator(f"#{name}").inner_text() for name in ("use", "reproduce"))
        assert "llama-cli --model model.gguf" in use and "About {Subject}: {Body}" in use
        assert (space / page.locator("#use a").get_attribute("href")).is_file()
        assert "tickets.csv isn't published" in again and "“Subject”, “Body”, “Team”" in again
        first = page.locator(".hero").inner_text()
        for term in ("warm start", "GRPO", "exploration rule"):
            assert term in page.locator(".hero dfn").all_inner_texts()
            assert first.partition(term)[2].startswith((" is training on", " keeps it"))


def test_the_question_box_follows_a_visitors_clicks(browser, space, trained):
    with visit(browser, space) as page:
        load(page)
        assert ask_example(page)
        page.get_by_role("button", name="Fill in an example").click()
        assert page.locator("#ask-answer").text_content() == ""
        page.locator("#ask-send").dblclick()
        expect(page.locator("#ask-answer")).to_have_text(replies_of(trained)[1])
        expect(page.locator("#ask-send")).to_have_text("Ask")
        assert page.locator("#ask-status").inner_text() == ""

        page.locator("#ask textarea").last.fill("move left " * 600)
        page.evaluate("for (const _ of [1, 2]) document.querySelector('#ask-send').click()")
        expect(page.locator("#ask-status")).to_have_text("Stopped.")
        assert page.locator("#ask-answer").text_content() == ""


def test_a_reply_that_is_no_label_is_flagged(browser, space, tmp_path):
    page_file = shutil.copytree(space, tmp_path / "space") / "index.html"
    page_file.write_text(re.sub(r'"labels": \[.*?\]', '"labels": ["x"]', page_file.read_text()))
    with visit(browser, page_file.parent) as page:
        load(page)
        ask_example(page)
        assert "not one of the labels" in page.locator("#ask-status").inner_text()


def test_a_browser_with_older_webassembly_gets_the_other_build(browser, space, trained):
    with visit(browser, space, script="delete WebAssembly.Suspending") as page:
        with page.expect_request("**/compat.wasm"):
            load(page)
        assert ask_example(page) == replies_of(trained)[0]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="threads crawl on one core")
def test_the_cards_headers_let_the_model_use_threads(browser, space, trained):
    script = "Object.defineProperty(navigator, 'hardwareConcurrency', {value: 4})"
    with visit(browser, space, isolated=True, script=script) as page:
        load(page)
        assert page.evaluate("crossOriginIsolated")
        assert ask_example(page) == replies_of(trained)[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "The download failed"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "The download failed"),
        (lambda file: file.write_bytes(file.read_bytes()[::-1]), "The model couldn't start"),
    ],
    ids=["missing", "cut short", "not loadable"],
)
def test_a_failure_is_explained_and_can_be_retried(browser, space, tmp_path, damage, message):
    copy = shutil.copytree(space, tmp_path / "space")
    damage(copy / "model.gguf")
    with visit(browser, copy) as page:
        assert message in load(page)
        page.locator("[data-problem='1']").click()
        assert page.locator("[data-problem='1']").get_attribute("aria-pressed") == "true"
        if "start" in message:
            shutil.copy(space / "model.gguf", copy)
            assert load(page) == "The model is ready."


def test_a_page_opened_from_disk_says_how_to_run_the_model(browser, space):
    with browser.new_page() as page:
        page.goto((space / "index.html").as_uri())
        assert "http.server" in page.locator("#ask-status").inner_text()
        assert page.locator("#ask-load").is_hidden()


@pytest.mark.parametrize(("status", "cause"), [(200, "isn't the file"), (503, "Can't download")])
def test_wllama_is_used_only_as_pinned(status, cause, tmp_path, monkeypatch):
    response = httpx.Response(status, content=b"other", request=httpx.Request("GET", "/"))
    monkeypatch.setattr(wllama, "CACHE", tmp_path)
    monkeypatch.setattr(httpx, "get", lambda *_, **__: response)
    (tmp_path / f"wllama-{wllama.VERSION}.tgz").write_bytes(b"damaged")
    with pytest.raises(KitError, match=cause):
        wllama.wllama_files()


def talk(n, system):
    return [{"role": "system", "content": system}, {"role": "user", "content": f"Why {n}?"}]


@pytest.mark.parametrize(
    ("row", "options", "labels"),
    [
        (lambda n: {"question": f"Why {n}?"}, {"system": "Be brief."}, ["Question"]),
        (lambda n: {"context": f"At {n}.", "question": "Why?"}, {}, ["Question"]),
        (lambda n: {"prompt": f"Why\n{n}?"}, {"prompt": "{{x}} {prompt} {prompt}"}, ["prompt"]),
        (lambda n: {"messages": talk(n, "Be brief.")}, {}, ["Question"]),
        (lambda n: {"messages": talk(n, f"Be {n}.")}, {}, ["System message", "Question"]),
        (lambda n: {"a": n, "system": f"Be {n}."}, {"prompt": "Is {a}?"}, ["System message", "a"]),
        (lambda n: {"a": n, "system": "Be brief."}, {"prompt": "Is {a}?"}, ["a"]),
    ],
)
def test_what_a_visitor_types_makes_the_prompt_of_training(row, options, labels):
    task = kit.load_task([row(n) | {"answer": str(n)} for n in range(20)], **options)
    form, prompt = form_of(task), first_prompt(task, task.problem("test", 0, 1))
    values = values_in(text_of(prompt), text_of(form.messages))
    assert form.labels == labels and form.filled(values) == prompt
    # Without the table, the run's record is enough unless the rows were whole conversations.
    record = TaskRecord(system=task.system, columns=asdict(task.column_map))
    episode = {"question": prompt[-1]["content"], "turns": [{"prompt": text_of(prompt)}]}
    form = recorded_form(record, [episode])
    assert form is None if "messages" in row(0) else form.prompt_of(episode) == prompt
