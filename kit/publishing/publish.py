"""Publish a run: as a Space, or as a model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kit.display import how_to_turn_on, waiting
from kit.hub.auth import check_name
from kit.publishing import targets
from kit.publishing.documents import update_blog, update_readme
from kit.publishing.export.card import card_metadata, gguf_card, model_card
from kit.publishing.export.quantized import FILE, Conversion, Scores
from kit.publishing.export.weights import export
from kit.publishing.facts import Facts, facts_of
from kit.publishing.formatting import render
from kit.publishing.recipe import recipe_of
from kit.publishing.space.browser import browser_part
from kit.publishing.space.live import LIVE_METADATA, live_files
from kit.publishing.space.static import space_files, space_metadata
from kit.publishing.space.write_up import pictures_of
from kit.publishing.targets import MANIFEST, README, Files, Manifest, Repo
from kit.runs import trust
from kit.runs.files import saving
from kit.runs.folder import Run, existing
from kit.secrets import hub_token
from kit.tasks.load import reload_task
from kit.types import KitError, Task


@dataclass(frozen=True)
class Published:
    """Where the files are. `url` is None if nothing was uploaded. A GGUF file has `scores`."""

    folder: Path
    url: str | None = None
    private: bool = True
    scores: Scores | None = None

    def __str__(self) -> str:
        scored = f" {self.scores}" if self.scores else ""
        if self.url is None:
            return f"Built in {self.folder}. Nothing was uploaded.{scored}"
        who = "private: only you can open it" if self.private else "public"
        return f"Published at {self.url} ({who}). A copy is in {self.folder}.{scored}"

    def _repr_html_(self) -> str:
        index = self.folder / "index.html"
        page = index.read_text("utf-8") if index.is_file() else ""
        return render("published.html", said=str(self), url=self.url, page=page)


def publish(
    run: Run | str | os.PathLike[str],
    repo: str | None = None,
    *,
    private: bool | None = None,
    live: bool = False,
    folder: str | os.PathLike[str] | None = None,
    reward_code: bool = False,
    rows: bool = False,
    browser: bool = False,
    task: Task | None = None,
) -> Published:
    """Build the run's Space in `folder` (RUN/space), and upload it if there is a repo and a token.

    The Space is a static page, or with `live` a Gradio app that runs the adapter. A new repo is
    private unless `private` is False; an existing one changes only if `private` is given. With
    `reward_code`, the recipe that repeats the run includes the rewards that you wrote. With
    `rows`, the Space shows some held-out rows of your own data, and the model's replies to them.

    With `browser`, the static page holds the model, and visitors ask it questions in their own
    browsers. It is scored on the run's task. Pass `task` if the run can't load it again.
    """
    if live and browser:
        raise KitError("A live Space runs the model itself. Choose live=True or browser=True.")
    run = existing(run)
    facts = whole = facts_of(run)
    if whole.shows_own_rows and not rows:
        facts = replace(whole, episodes={})
        how = how_to_turn_on("rows", "SHOW_MY_ROWS", "SHOW_MY_PICTURES")
        print(f"Your rows are left out. To show some held-out ones, {how}.")
    if not (facts.steps or facts.results):
        raise KitError(f"{run.path} has no GRPO step and no evaluation to show. Train it first.")
    sdk = "gradio" if live else "static"
    place = _Destination(run, folder or run.path / "space", repo, private, sdk)
    recipe = recipe_of(facts, reward_code)
    draft = render("Blog.md", facts=facts, recipe=recipe)
    blog = update_blog(run, draft, place.built, place.on_hub)
    pictures = pictures_of(run, blog.body, place.folder, place.repo)
    public_repo = place.repo.id if place.repo and not place.repo.private else None
    metadata = space_metadata(facts) | (LIVE_METADATA if live else {})
    with targets.scratch_folder() as scratch:
        asking = None
        if browser:
            asking = browser_part(run, whole, task or _task_of(run), scratch, bool(facts.episodes))
        app = live_files(run, facts, export(run, facts, scratch, False)[0]) if live else {}
        weights = [name for name in app if name.startswith(("adapter/", "base/"))]
        with waiting("Building the page", seconds=5):
            files: Files = space_files(
                run, facts, recipe, blog.body, pictures, public_repo, scratch, asking, weights
            )
        files = {**files, **app, **(asking.files if asking else {})}
        metadata = {**metadata, **(asking.metadata if asking else {})}
        place.build(files, render("space.md"), metadata, blog.fingerprint)
    could_ask = {len(e["turns"]) for e in whole.last_episodes} == {1}
    if could_ask and not (live or browser or facts.record.task.pictures):
        how = how_to_turn_on("browser", "IN_BROWSER")
        print(f"To let visitors ask the model in their browsers, {how}.")
    shown = {"space": True, "live": live, "gguf": FILE in files, "reward_code": reward_code}
    return place.upload(facts, asking.scores if asking else None, **shown)


def publish_model(
    run: Run | str | os.PathLike[str],
    repo: str | None = None,
    *,
    private: bool | None = None,
    merged: bool = False,
    folder: str | os.PathLike[str] | None = None,
    gguf: bool = False,
    quantization: str = "q8_0",
    task: Task | None = None,
) -> Published:
    """Export the adapter, the `merged` model or a `gguf` file, and upload it as `publish` does.

    The default `folder` is RUN/model, RUN/merged or RUN/gguf. A GGUF file has the `quantization`
    "q8_0" or "f16", and is scored on the run's task. Pass `task` if the run can't load it again.
    """
    if merged and gguf:
        raise KitError("A GGUF file is merged already. Choose merged=True or gguf=True.")
    run = existing(run)
    kind = "gguf" if gguf else "merged" if merged else "model"
    folder = Path(folder or run.path / kind)
    place, facts = _Destination(run, folder, repo, private, sdk=None), facts_of(run)
    name, scores = place.repo.id if place.repo else folder.as_posix(), None
    files: Files
    with targets.scratch_folder() as scratch:
        if gguf:
            conversion = Conversion(run, facts, task or _task_of(run), quantization)
            file, check = conversion.write(scratch)
            files = {FILE: file, "Modelfile": conversion.modelfile().encode()}
            scores = conversion.scores()
            card = gguf_card(facts, check, conversion, scores)
        else:
            files, check = export(run, facts, scratch, merged)
            card = model_card(facts, name, kind, check)
        place.build(files, card, card_metadata(facts, kind))
    return place.upload(facts, scores, space=False, live=False, gguf=gguf, reward_code=False)


def _task_of(run: Run) -> Task | None:
    """Load the run's task, to score a GGUF file on, or say why that can't be done."""
    why = "The run's task was made in code. Pass it as task=, or name it with --task."
    if source := run.record.task.source:
        try:
            trust.require(run.record, trust.loaded_by(source.source, source.options))
            return reload_task(source.model_dump())
        except KitError as error:
            why = str(error)
    print(f"The exported model won't be scored. {why}")
    return None


class _Destination:
    """The folder to build in, and the repo, if any, to upload it to. Both are checked first."""

    def __init__(
        self,
        run: Run,
        folder: str | os.PathLike[str],
        repo: str | None,
        private: bool | None,
        sdk: str | None,
    ) -> None:
        self.run, self.folder, self.repo = run, Path(folder), None
        with saving(self.folder):
            self.built = targets.folder_contents(self.folder)
        if name := (repo or "").strip():
            check_name(name)
            if hub_token():
                self.repo = Repo(name, sdk, private)
            else:
                print(f"To upload to {name}, set HF_TOKEN (in Colab, a secret) and run this again.")
        self.on_hub = self.repo.contents if self.repo else None

    def build(self, files: Files, readme: str, metadata: Mapping[str, Any], blog: str = "") -> None:
        document = update_readme(self.run, readme, metadata, self.built, self.on_hub)
        self.names = sorted([*files, README])
        manifest = Manifest(
            files=self.names,
            run=self.run.record.id,
            blog=blog,
            readme=document.fingerprint,
            metadata=dict(metadata),
        )
        texts = {README: document.text(metadata), MANIFEST: manifest.model_dump_json(indent=1)}
        encoded = {name: text.encode(errors="replace") for name, text in texts.items()}
        targets.write({**files, **encoded}, self.folder, self.built.manifest)

    def upload(self, facts: Facts, scores: Scores | None, **shown: bool) -> Published:
        """Say what others will see, and then upload the built folder."""
        how = how_to_turn_on("reward_code", "SHARE_REWARD_CODE")
        print(
            " ".join(render("visible.txt", facts=facts, repo=self.repo, how=how, **shown).split())
        )
        if self.repo is None:
            return Published(self.folder, scores=scores)
        files = {name: self.folder / name for name in (*self.names, MANIFEST)}
        size = sum(path.stat().st_size for path in files.values())
        with waiting(f"Uploading {size / 1e6:,.0f} MB", seconds=5 + size / 2e7):
            self.repo.upload(files)
        return Published(self.folder, self.repo.url, self.repo.private, scores)
