"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import sys

import pytest
import typer
from markdown_it import MarkdownIt

import kit
from kit import cli, config
from kit.hardware import Hardware
from tests import families
from tests.conftest import QUICK, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    parts = MarkdownIt().parse(page.read_text("utf-8"))
    code = [part for part in parts if part.type in ("fence", "code_block")]
    return [part.content for part in code if part.info.strip() in languages]


def pages_with(*languages, but=""):
    pages = [page for page in PAGES if blocks(page, *languages) and page.name != but]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def short_run(path, real=kit.Run, **settings):
    short = {name: 2 for name in ("steps", "warm_start_steps") if settings.get(name)}
    return real(path, **settings | short)


@pages_with("python", but="several-gpus.md")  # test_several_gpus.py runs that one
def test_the_python_examples_run(page, trained_run, tiny_model, tmp_path, monkeypatch, capsys):
    shutil.copytree(trained_run, tmp_path / "runs" / "layout")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no-token"))
    if page.name != "jobs.md":  # a dry run loads no model, and refuses a local one
        monkeypatch.setattr(Hardware, "default_model", str(tiny_model))
    monkeypatch.setattr("kit.model.backend.default_backend", lambda: "transformers")
    for schedule in ("auto", "smoke"):
        monkeypatch.setitem(config.SCHEDULES, schedule, QUICK | {"warm_start_steps": 2, "steps": 2})
    monkeypatch.setattr(kit, "Run", short_run)
    model = tiny_model
    if page.name == "pictures.md":
        model = families.build(tmp_path / "model", "SmolVLM", tiny_model)
    names = {"__name__": "__main__"}  # A page's blocks run in order, as in a notebook.
    for block in blocks(page, "python"):
        exec(re.sub(r"HuggingFaceTB/[\w-]+", str(model), block), names)
    if page.name == "environments.md":
        assert re.findall(r"`(\w+)` passed", capsys.readouterr().out) == ["errand", "guess"]
    if page.name == "tutorial.md":
        assert {"base", "sft", "grpo"} <= set(names["run"].evaluations()["policies"])
        merged_reply = names["result"]["generated_text"][-1]["content"]
        assert merged_reply.strip() == names["trained"](names["question"], 10).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_example_escapes_by_lacking_its_label(page):
    others = blocks(page, "", "py", "python3", "pycon")
    assert not [block for block in others if re.search(r"\bkit\.\w+\(", block)]


def test_the_readme_lists_every_page_and_notebook():
    linked = {ROOT / path for path in re.findall(r"\| \[.*?\]\((.*?)\)", PAGES[0].read_text())}
    assert linked == {*PAGES[1:], *(ROOT / "notebooks").glob("*.ipynb")}


@pages_with("sh", "bash")
def test_the_commands_parse(page, monkeypatch):
    """Each is read by the real command line, which stops just before it would do the work."""
    parsed = []
    monkeypatch.setattr(typer.core.TyperCommand, "invoke", lambda self, ctx: parsed.append(ctx))
    text = "".join(blocks(page, "sh", "bash")).replace("\\\n", " ")
    commands = re.findall(r"-m kit (.*)", text)
    for command in commands:
        words = shlex.split(re.sub(r"[][]", "", command), comments=True)
        monkeypatch.setattr(sys, "argv", ["kit", *words])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert not ended.value.code, command
    assert len(parsed) == len(commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
