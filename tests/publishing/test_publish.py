"""Building and uploading the static Space, with the real client against the loopback Hub."""

import errno
import io
import json
import os
import shutil
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path

import pytest
from huggingface_hub import HfApi, SpaceCard

import kit
from kit.cli import main
from kit.evaluation.intervals import interval
from kit.publishing.export.card import model_card
from kit.publishing.export.weights import Check
from kit.publishing.facts import facts_of
from kit.publishing.recipe import recipe_of
from kit.runs.files import write_json
from kit.types import KitError
from tests.hub.scripted_run import add_steps, text_run
from tests.runs.editing import update

SPACE = "tester/demo"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return text_run(tmp_path_factory.mktemp("data") / "run")


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    # Drawing takes most of a publish, and test_space_static.py covers it.
    monkeypatch.setattr("kit.plots.panel_pictures", lambda log: {})
    return shutil.copytree(original, tmp_path / "run")


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["kit", "publish", *map(str, arguments)])
    with pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code


def edit_on_hub(hub, path, change):
    text = change(hub.files(SPACE, "space").get(path, b"").decode())
    HfApi().upload_file(
        path_or_fileobj=text.encode(), path_in_repo=path, repo_id=SPACE, repo_type="space"
    )


def append(path, text):
    path.write_text(path.read_text() + text)


def test_a_new_space_is_static_and_private_and_equals_the_built_folder(hub, run):
    published = kit.publish(run, "demo")
    repo, files = hub.repo(SPACE, "space"), hub.files(SPACE, "space")
    assert (repo.sdk, repo.private, published.url) == ("static", True, f"{hub.url}/spaces/{SPACE}")
    assert SpaceCard(files["README.md"].decode()).data.sdk == "static"
    built = [path for path in (run / "space").rglob("*") if path.is_file()]
    assert {"index.html", "Blog.md", "01_quickstart.ipynb"} <= {path.name for path in built}
    for path in built:
        assert files[path.relative_to(run / "space").as_posix()] == path.read_bytes()


@pytest.mark.parametrize("repo", [None, "", "demo"])
def test_with_no_token_it_builds_and_previews_and_asks_the_hub_nothing(hub, run, repo, capsys):
    hub.sign_out()
    published = kit.publish(run, repo)
    assert published.url is None and not hub.requests
    assert "srcdoc=" in published._repr_html_() and "Nothing was uploaded" in str(published)
    assert ("HF_TOKEN" in capsys.readouterr().out) == bool(repo)


def test_publishing_twice_updates_and_an_unchanged_run_makes_no_commit(hub, run):
    kit.publish(run, SPACE)
    kit.publish(run, SPACE)
    assert len(hub.repo(SPACE, "space").commits) == 2
    add_steps(run, range(31, 41))
    kit.publish(run, SPACE)
    assert len(hub.repo(SPACE, "space").commits) == 3
    assert b"40 steps" in hub.files(SPACE, "space")["index.html"]


def test_the_user_is_told_what_becomes_visible_and_to_whom(hub, run, capsys):
    kit.publish(run, SPACE, private=False, rows=True)
    said = capsys.readouterr().out
    assert "EVERYONE will see" in said and "4 held-out problems from YOUR DATA" in said
    assert b"colab.research.google.com/#fileId=" in hub.files(SPACE, "space")["index.html"]
    kit.publish(run, SPACE)
    assert not hub.repo(SPACE, "space").private and "EVERYONE" in capsys.readouterr().out


def test_a_space_turns_private_before_new_files_arrive_and_public_only_after(hub, run, capsys):
    kit.publish(run, SPACE, private=False)
    for private in (True, False):
        add_steps(run, [50 - private])
        hub.fail(403, "/commit/")
        with pytest.raises(KitError, match="403"):
            kit.publish(run, SPACE, private=private)
        assert hub.repo(SPACE, "space").private
    assert "was private and now becomes PUBLIC" in capsys.readouterr().out
    kit.publish(run, SPACE, private=False)
    assert not hub.repo(SPACE, "space").private


def test_no_token_local_path_or_training_row_is_uploaded_or_saved(hub, run, original):
    episodes = json.loads((run / "episodes/grpo.json").read_text())
    episodes[0]["turns"][0]["reply"] = f"my key is {hub.token}"
    write_json(run / "episodes/grpo.json", episodes)
    kit.publish(run, SPACE, private=False, rows=True)
    files = hub.files(SPACE, "space")
    wheel = zipfile.ZipFile(io.BytesIO(next(v for k, v in files.items() if k.endswith(".whl"))))
    saved = [path.read_bytes() for path in (run / "Blog.md", *run.glob("space/**/*.*"))]
    everything = b"".join([*files.values(), *saved, *map(wheel.read, wheel.namelist())])
    task = kit.load_task(original.with_name("secret plans.csv"))
    trained_on = task.problem("train", 0, 0).data["answer"]
    for secret in (hub.token, str(original.parent), "hidden-mirror", f"Is row {trained_on} "):
        assert secret.encode() not in everything
    assert b"my key is [token removed]" in everything and b"Is row " in everything


def test_teachers_are_named_on_the_page_the_write_up_and_the_card_without_their_folders(
    run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hush/small").mkdir(parents=True)
    teachers = [
        kit.Teacher("hush/small", "shift", fade=60),
        kit.Teacher("work/hush/gone"),
        kit.Teacher("tester/wise-1.5B"),
    ]
    update(kit.Run(run), teachers=[asdict(teacher) for teacher in teachers])
    folder, facts = kit.publish(run).folder, facts_of(kit.Run(run))
    texts = [(folder / name).read_text() for name in ("index.html", "Blog.md")]
    for text in (*texts, model_card(facts, "name", False, Check(0, 1))):
        for name in ("small (shift)", "gone (distill)", "tester/wise-1.5B (distill)"):
            assert f"learned from the teacher {name}." in text
        assert "textbook" not in text
        assert "source small, mode shift, weight 1.0, fade 60" in text and "hush/" not in text
    assert "kit.Teacher(source='small', mode='shift', weight=1.0, fade=60)" in recipe_of(facts)


def test_a_token_pasted_into_the_write_up_stops_the_upload(hub, run):
    (run / "Blog.md").write_text(f"I logged in with {hub.token}")
    with pytest.raises(KitError, match="looks like a token") as raised:
        kit.publish(run, SPACE)
    assert not hub.repos and hub.token not in str(raised.value)


def test_the_write_up_has_the_runs_figures(run):
    kit.publish(run)
    blog = (run / "Blog.md").read_text()
    result = interval(kit.Run(run).evaluations()["policies"]["grpo"]["scores"])
    assert f"| After GRPO | {result['mean']:.3f} | {result['low']:.3f} to" in blog
    assert "30 steps in 1.5 minutes" in blog and "hit the length limit" in blog


@pytest.mark.parametrize("place", ["run", "built folder", "hub", "hub, then a new run"])
def test_edits_to_the_write_up_survive_while_its_figures_are_refreshed(hub, run, place):
    kit.publish(run, SPACE)
    if place.startswith("hub"):
        edit_on_hub(hub, "Blog.md", lambda text: text.replace("\n", "\r\n") + "My café thoughts.")
    else:
        append(run / ("Blog.md" if place == "run" else "space/Blog.md"), "My café thoughts.")
    if "new run" in place:
        kit.publish(run, SPACE)
        shutil.rmtree(run / "space")
        (run / "Blog.md").unlink()
    add_steps(run, range(31, 41))
    kit.publish(run, SPACE)
    files = hub.files(SPACE, "space")
    for text in ((run / "Blog.md").read_text(), files["Blog.md"].decode()):
        assert "My café thoughts." in text and "took 40 steps" in text
    assert "My café thoughts." in files["index.html"].decode()


def retrain(run, original, set_aside):
    """Put a new run in the folder, as on_change="restart" does or as a new machine would."""
    run.rename(run.with_name("run-old1")) if set_aside else shutil.rmtree(run)
    shutil.copytree(original, run)
    update(kit.Run(run), id="anew", replaces=["scripted"] if set_aside else [])
    add_steps(run, range(31, 41))


@pytest.mark.parametrize("place", ["hub", "folder", "restart"])
def test_edits_to_both_documents_survive_a_retrained_run(hub, run, original, tmp_path, place):
    where = {"hub": {"repo": SPACE}, "folder": {"folder": tmp_path / "site"}, "restart": {}}[place]
    folder = kit.publish(run, **where).folder
    append(run / "Blog.md", "My thoughts.")
    readme = (folder / "README.md").read_text().replace("emoji: 📈", "emoji: 🦊\nlicense: mit")
    (folder / "README.md").write_text(readme + "My notes.")
    if place != "restart":
        kit.publish(run, **where)
    retrain(run, original, set_aside=place == "restart")
    update(kit.Run(run), model={"name": "tester/larger"})
    kit.publish(run, **where)
    blog, card = (folder / "Blog.md").read_text(), SpaceCard.load(folder / "README.md")
    assert "My thoughts." in blog and "took 40 steps" in blog and "My notes." in card.text
    assert (card.data["emoji"], card.data.license) == ("🦊", "mit")
    assert card.data.title.startswith("larger on") and not list(run.glob("*-*.md"))


def test_a_new_runs_own_write_up_wins_and_the_published_one_is_saved(run, original, tmp_path):
    (run / "Blog.md").write_text("About the first run.")
    kit.publish(run, folder=tmp_path / "site")
    retrain(run, original, set_aside=False)
    (run / "Blog.md").write_text("About the second.")
    kit.publish(run, folder=tmp_path / "site")
    assert (tmp_path / "site/Blog.md").read_text() == "About the second."
    assert next(run.glob("Blog-*.md")).read_text() == "About the first run."


def test_a_sentence_that_the_author_takes_back_stays_out(hub, run):
    kit.publish(run)
    plain = (run / "Blog.md").read_text()
    for text in (plain + "A private remark.", plain):
        (run / "Blog.md").write_text(text)
        kit.publish(run, SPACE)
        assert hub.files(SPACE, "space")["Blog.md"].decode() == text


def test_a_readme_that_the_kit_did_not_write_is_saved_and_keeps_its_licence(hub, run):
    HfApi().create_repo(SPACE, repo_type="space", space_sdk="static")
    edit_on_hub(hub, "README.md", lambda _: "---\nsdk: static\nlicense: mit\n---\nBy hand.")
    kit.publish(run, SPACE)
    assert SpaceCard(hub.files(SPACE, "space")["README.md"].decode()).data.license == "mit"
    assert "By hand." in next(run.glob("README-*.md")).read_text()


@pytest.mark.parametrize(
    ("code", "name", "cause"),
    [
        (errno.ENOSPC, "run", "disk is full"),
        (errno.ENOSPC, "space", "disk is full"),
        (errno.EROFS, "space", "Can't write .*space: Read-only"),
    ],
)
def test_a_full_or_read_only_disk_is_explained_and_loses_nothing(
    run, monkeypatch, code, name, cause
):
    kit.publish(run)
    append(run / "Blog.md", "Mine.")
    add_steps(run, [31])
    before, write = (run / "space/index.html").read_bytes(), Path.write_bytes

    def failing(path, data):
        if path.parent.parent.name == name:
            write(path, data[:5])
            raise OSError(code, os.strerror(code))
        return write(path, data)

    with monkeypatch.context() as patch, pytest.raises(KitError, match=cause):
        patch.setattr(Path, "write_bytes", failing)
        kit.publish(run)
    assert (run / "space/index.html").read_bytes() == before
    assert (run / "Blog.md").read_text().endswith("Mine.")


def test_an_edited_block_of_figures_is_kept_and_said_to_be_stale(run, capsys):
    kit.publish(run)
    blog = run / "Blog.md"
    blog.write_text(blog.read_text().replace("GRPO took", "My run took"))
    add_steps(run, range(31, 41))
    kit.publish(run)
    assert "My run took 30 steps" in blog.read_text()
    assert "`training` part of Blog.md" in capsys.readouterr().out


def test_edits_in_two_places_are_both_kept(hub, run):
    kit.publish(run, SPACE)
    edit_on_hub(hub, "Blog.md", lambda text: text + "Written there.")
    append(run / "Blog.md", "Written here.")
    kit.publish(run, SPACE)
    assert b"Written here." in hub.files(SPACE, "space")["Blog.md"]
    assert "Written there." in next(run.glob("Blog-*.md")).read_text()


def test_files_that_the_user_added_stay_and_the_kits_stale_ones_go(hub, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kit.plots.panel_pictures", lambda log: {"Reward": b""})
        kit.publish(run, SPACE)
    assert "curves.png" in hub.files(SPACE, "space")
    edit_on_hub(hub, "notes.txt", lambda _: "theirs")
    (run / "space/diary.txt").write_text("mine")
    (run / "metrics.jsonl").unlink()
    kit.publish(run, SPACE)
    files = hub.files(SPACE, "space")
    assert files["notes.txt"] == b"theirs" and not {"curves.png", "diary.txt"} & set(files)
    assert (run / "space/diary.txt").exists() and not (run / "space/curves.png").exists()


def test_a_folder_or_a_repo_with_other_work_in_it_is_refused(hub, run):
    with pytest.raises(KitError, match="holds other files"):
        kit.publish(run, folder=run)
    HfApi().create_repo(SPACE, repo_type="space", space_sdk="static")
    edit_on_hub(hub, "thesis.html", lambda _: "years of work")
    with pytest.raises(KitError, match=r"thesis\.html"):
        kit.publish(run, SPACE)
    assert len(hub.repo(SPACE, "space").commits) == 2


def test_a_failed_upload_keeps_the_folder_and_can_be_tried_again(hub, run):
    hub.fail(500, "/commit/")
    with pytest.raises(KitError, match="Try again later"):
        kit.publish(run, SPACE)
    assert (run / "space/index.html").exists()
    kit.publish(run, SPACE, rows=True)
    assert b"Watch it work" in hub.files(SPACE, "space")["index.html"]


def test_the_command_builds_in_a_folder_or_uploads(hub, run, tmp_path, monkeypatch):
    assert command(monkeypatch, run, "--dir", tmp_path / "site") == 0
    assert (tmp_path / "site/index.html").exists() and not hub.requests
    assert command(monkeypatch, run, "--repo", "demo", "--public") == 0
    assert not hub.repo(SPACE, "space").private


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--repo", "demo"], "token is needed"),
        (["--live", "--merged"], "Choose one"),
        (["--adapter"], "no trained adapter"),
        (["--live"], "no trained adapter"),
    ],
)
def test_the_command_names_a_mistake(hub, run, monkeypatch, arguments, cause):
    hub.sign_out()
    assert cause in command(monkeypatch, run, *arguments)


def test_a_folder_that_is_no_run_and_a_bad_name_are_named(run, tmp_path):
    with pytest.raises(KitError, match="holds no run"):
        kit.publish(tmp_path / "nothing")
    with pytest.raises(KitError, match="isn't a Hub repo name"):
        kit.publish(run, "my space!")
