"""The kit installed away from its checkout: from a wheel, a git URL, a Space and a notebook."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from email import message_from_bytes
from pathlib import Path

import nbformat
import pytest
from packaging.requirements import Requirement

import kit
from kit.hub import bundle
from kit.publishing.notebooks import standalone
from tests.hub.scripted_run import text_run
from tests.scripts.rehearse_colab import prepared, run_all

ROOT = bundle.PACKAGE.parent
CELLS = nbformat.read(ROOT / "notebooks/01_quickstart.ipynb", as_version=4).cells
SETUP = next(cell.source for cell in CELLS if cell.id == "setup")
SHORT = {"steps": 2, "warm_start_steps": 2, "groups": 1, "group_size": 2, "eval_episodes": 2}
SHORT |= {"validate_every": 0, "schedule": "smoke"}
TRAIN = """
import sys
from kit.cli import main
for arguments in (
    "train --backend transformers --steps 2 --warm-start-steps 2 --groups 1 --group-size 2 "
    "--eval-episodes 2 --out run --model".split() + [sys.argv[1]],
    "publish run --dir site".split(),
):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as stopped:
        assert not stopped.code, stopped.code
"""


class Elsewhere:
    """An empty folder, and a Python that has this one's libraries but not the kit."""

    def __init__(self, home):
        self.folder, self.prefix = home / "deep/work", home / "env"
        self.folder.mkdir(parents=True)
        venv.create(self.prefix, symlinks=True)
        self.python = self.prefix / "bin/python"
        self.site = next(self.prefix.glob("lib/*/site-packages"))
        for library in Path(sysconfig.get_path("purelib")).iterdir():
            if library.name not in ("kit", "__pycache__") and "grpo_kit" not in library.name:
                (self.site / library.name).symlink_to(library)

    @property
    def env(self):
        # pip reads this "0" as: build with the setuptools that is here.
        offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_COMPILE": "0"}
        programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for `hf`
        return {**os.environ, **offline, "PYTHONPATH": "", "PATH": programs}

    def set_up(self, source, then="", *arguments, **env):
        field, code = "KIT_SOURCE = ", SETUP.splitlines()
        code = [f"{field}{str(source)!r}" if line.startswith(field) else line for line in code]
        cell = self.prefix / "cell.ipy"
        cell.write_text("\n".join([*code, then]))
        command = [self.python, "-m", "IPython", "--colors=nocolor", cell, *arguments]
        env |= {"IPYTHONDIR": str(self.prefix / "ipython")}
        options = {"cwd": self.folder, "env": self.env | env, "capture_output": True, "text": True}
        return subprocess.run(command, **options)


@pytest.fixture
def elsewhere(tmp_path):
    return Elsewhere(tmp_path)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a git repository of its own."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "kit", folder / "kit", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "notebooks").mkdir()
    for path in bundle.notebooks():
        shutil.copy(path, folder / "notebooks")
    for name in ("pyproject.toml", "requirements.txt"):
        shutil.copy(ROOT / name, folder)
    (folder / "README.md").touch()
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Kit"]):
        subprocess.run([*git, *step], check=True)
    return folder


def packed(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def code_of(wheel):
    return {name: data for name, data in packed(wheel).items() if name.startswith("kit/")}


def needs_of(wheel):
    metadata = next(data for name, data in packed(wheel).items() if name.endswith("METADATA"))
    return set(map(Requirement, message_from_bytes(metadata).get_all("Requires-Dist")))


def test_the_wheel_is_the_same_each_time_and_holds_the_notebooks(tmp_path):
    first, second = bundle.wheel(tmp_path / "a"), bundle.wheel(tmp_path / "b")
    assert first.read_bytes() == second.read_bytes()
    assert "kit/notebook/shipped/01_quickstart.ipynb" in packed(first)


def test_installed_from_a_git_url_the_kit_trains_evaluates_and_builds_a_space(
    elsewhere, repository, tiny_model, hub
):
    done = elsewhere.set_up(repository.as_uri(), TRAIN, tiny_model)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"ready, in {elsewhere.site / 'kit'}" in done.stdout
    assert_finished(elsewhere.folder / "run", elsewhere.folder / "site")
    assert_no_token(hub, elsewhere.folder)
    # What setuptools installed is what the checkout packs by itself.
    pack = "from kit.hub.bundle import wheel; wheel('packed')"
    subprocess.run([sys.executable, "-c", pack], cwd=repository, check=True)
    own = next(repository.glob("packed/*.whl"))
    repacked = elsewhere.folder / "site" / own.name
    assert code_of(repacked) == code_of(own) and needs_of(repacked) == needs_of(own)


def test_a_standalone_notebook_installs_its_wheel_in_an_empty_folder_and_runs_to_the_end(
    elsewhere, tiny_model, hub, tmp_path
):
    notebook = prepared(
        standalone(tmp_path / "upload")[0],
        {
            "MODEL": str(tiny_model),
            "BACKEND": "transformers",
            "SETTINGS": SHORT,
            "HUB_REPO": "demo",
        },
    )
    run_all(notebook, elsewhere.python, elsewhere.folder, elsewhere.env)
    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert f"ready, in {elsewhere.site / 'kit'}" in outputs and "/spaces/tester/demo" in outputs
    run = elsewhere.folder / "runs/layout"
    assert_finished(run, run / "space")
    assert_no_token(hub, elsewhere.folder)
    uploaded = b"".join(hub.files("tester/demo", "space").values())
    assert b"Watch it work" in uploaded and hub.token.encode() not in uploaded + outputs.encode()


def assert_finished(run, site):
    assert {"base", "sft", "grpo"} <= set(json.loads((run / "eval.json").read_text())["policies"])
    assert "It ran for 2 steps" in (site / "index.html").read_text()
    shipped = {path.name for path in bundle.notebooks()}
    assert {path.name for path in site.glob("notebooks/*.ipynb")} == {*shipped, "reproduce.ipynb"}


def assert_no_token(hub, folder):
    assert os.environ["HF_TOKEN"] == hub.token
    for path in folder.rglob("*"):
        assert not (path.is_file() and hub.token.encode() in path.read_bytes()), path


def test_a_published_space_is_a_source_that_needs_no_token(elsewhere, hub, tmp_path):
    kit.publish(text_run(tmp_path / "run"), "demo", private=False)
    hub.sign_out()
    done = elsewhere.set_up("tester/demo", "assert 'huggingface_hub' not in sys.modules")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"ready, in {elsewhere.site / 'kit'}" in done.stdout


@pytest.mark.parametrize(
    ("source", "message"),
    [("", "AssertionError: The kit isn't here"), ("no such folder", "does not exist")],
)
def test_with_no_source_the_cell_says_what_is_wrong(elsewhere, source, message):
    done = elsewhere.set_up(source)
    assert done.returncode and message in done.stdout + done.stderr
    assert not (elsewhere.site / "kit").exists()


@pytest.mark.parametrize("name", ["my kit", "kit"])
def test_a_folder_is_a_source_whatever_its_name(elsewhere, repository, name):
    shutil.copytree(repository, elsewhere.folder / name)
    done = elsewhere.set_up(name, "assert callable(pip_install) and kit.Run")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"ready, in {elsewhere.site / 'kit'}" in done.stdout


def test_a_kit_beside_the_notebook_is_used_without_installing(elsewhere, repository):
    elsewhere.folder = repository / "notebooks"
    done = elsewhere.set_up("")
    assert done.stdout == f"The kit is ready, in {repository / 'kit'}.\n"


def test_in_colab_a_pin_that_would_replace_numpy_stops_the_install(elsewhere, repository, tmp_path):
    shutil.copytree(repository, elsewhere.folder, dirs_exist_ok=True)
    (elsewhere.folder / "requirements.txt").write_text("numpy==0.1")
    with zipfile.ZipFile(tmp_path / "numpy-0.1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            "numpy-0.1.dist-info/METADATA", "Metadata-Version: 2.1\nName: numpy\nVersion: 0.1"
        )
        wheel.writestr("numpy-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
    env = {"COLAB_RELEASE_TAG": "test", "PIP_FIND_LINKS": str(tmp_path), "PIP_DRY_RUN": "1"}
    assert "(constraint) numpy==" in elsewhere.set_up("", **env).stdout
