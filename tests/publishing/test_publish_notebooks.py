import ast
import json
import shutil
import sys

import nbformat
import pytest

from kit.cli import main
from kit.hub import bundle
from kit.publishing.notebooks import set_source, standalone
from kit.types import KitError

COLAB = "https://colab.research.google.com"


@pytest.fixture
def project(tmp_path):
    shutil.copytree(bundle.PACKAGE.parent / "notebooks", tmp_path / "notebooks")
    (tmp_path / "README.md").write_text("# Kit\n<!-- badges -->\n<!-- /badges -->\nMore.\n")
    set_source(tmp_path, "")
    return tmp_path


def cell(path, name):
    return next(cell for cell in nbformat.read(path, as_version=4).cells if cell.id == name)


def source_of(path):
    return ast.literal_eval(ast.parse(cell(path, "setup").source.splitlines()[0]).body[0].value)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}


def test_every_notebook_has_the_same_short_setup_cell():
    (source,) = {cell(path, "setup").source for path in bundle.notebooks()}
    assert len(source.splitlines()) <= 15 and max(map(len, source.splitlines())) <= 100


@pytest.mark.parametrize(
    ("source", "link"),
    [
        ("https://github.com/a/b", "/github/a/b/blob/main/notebooks/"),
        ("https://github.com/a/b.git", "/github/a/b/blob/main/notebooks/"),
        ("git+https://github.com/a/b.git@v2", "/github/a/b/blob/v2/notebooks/"),
        ("ssh://git@github.com/a/b.git", "/github/a/b/blob/main/notebooks/"),
        (
            "https://huggingface.co/spaces/a/b",
            "/#fileId=https%3A//huggingface.co/spaces/a/b/blob/main/notebooks/",
        ),
        ("https://git.example.org/a/b.git", None),
    ],
)
def test_a_source_sets_the_field_and_one_badge_and_can_be_cleared(project, source, link):
    before = contents(project)
    set_source(project, "https://github.com/earlier/home")
    for path in set_source(project, source):
        nbformat.validate(nbformat.read(path, as_version=4))
        assert source_of(path) == source
        for text in (path.read_text(), (project / "README.md").read_text()):
            assert "earlier/home" not in text
            assert text.count(f"({COLAB}{link}{path.name})") == bool(link)
    set_source(project, "")
    assert contents(project) == before


@pytest.mark.parametrize(
    ("short", "url"),
    [
        ("git@github.com:a/b.git", "ssh://git@github.com/a/b.git"),
        ("https://hf.co/spaces/a/b/", "https://huggingface.co/spaces/a/b"),
        ("spaces/a/b", "https://huggingface.co/spaces/a/b"),
    ],
)
def test_a_short_address_is_written_as_a_url(project, short, url):
    first = set_source(project, short)[0]
    assert source_of(first) == url and COLAB in first.read_text()


@pytest.mark.parametrize(
    "source",
    [
        "https://me:secret@github.com/a/b",
        "https://secret@github.com/a/b",
        "https://example.org/kit.whl?token=secret",
        'a/b"; import os',
        "just-a-word",
    ],
)
def test_a_login_or_a_non_address_is_refused_and_nothing_changes(project, source):
    before = contents(project)
    with pytest.raises(KitError) as raised:
        set_source(project, source)
    assert contents(project) == before and "secret" not in str(raised.value)


def test_a_foreign_notebook_is_named_and_nothing_changes(project):
    (project / "notebooks/99_mine.ipynb").write_text(json.dumps({"cells": []}))
    before = contents(project)
    with pytest.raises(KitError, match="99_mine"):
        set_source(project, "https://github.com/a/b")
    assert contents(project) == before


def test_standalone_notebooks_carry_the_wheel_and_keep_every_cell(tmp_path, monkeypatch):
    wheel = bundle.wheel(tmp_path / "expected")
    monkeypatch.chdir(tmp_path)
    for original, path in zip(bundle.notebooks(), standalone("out", wheel), strict=True):
        notebook = nbformat.read(path, as_version=4)
        nbformat.validate(notebook)
        ids = [cell.id for cell in nbformat.read(original, as_version=4).cells]
        ids.insert(ids.index("setup"), "packed-kit")
        assert [cell.id for cell in notebook.cells] == ids
        exec(cell(path, "packed-kit").source, {})
        assert (tmp_path / source_of(path)).read_bytes() == wheel.read_bytes()


def test_standalone_never_overwrites_the_originals(project):
    with pytest.raises(KitError, match="isn't a standalone notebook"):
        standalone(project / "notebooks")


def test_the_command_does_both_and_needs_one(project, monkeypatch):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["kit", "notebooks", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code

    monkeypatch.chdir(project)
    assert "--source URL" in command()
    assert command("--source", "a/b", "--standalone", "out") == 0
    assert source_of(project / "notebooks/01_quickstart.ipynb") == "a/b"
    assert source_of(project / "out/01_quickstart.ipynb").endswith(".whl")
