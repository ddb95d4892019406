"""Publish a run: as a Space, or as a model."""

from __future__ import annotations

import html
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import SpaceHardware, get_token

from kit.hub import auth, errors
from kit.publishing import blog, files
from kit.publishing.export.card import model_card
from kit.publishing.export.weights import export
from kit.publishing.facts import Facts, facts_of
from kit.publishing.files import Earlier, Files
from kit.publishing.space.live import live_files
from kit.publishing.space.static import space_files
from kit.runs.folder import Run, existing
from kit.types import KitError

_NO_LIVE = (
    "The Hub won't host a live Space for this account (402). Gradio Spaces need a paid plan, "
    "though a verified account over 30 days old gets two on ZeroGPU. The static Space is free, and "
    "has the results and the replays: publish again without live=True (--live). The live app is "
    "built in {folder}, where `python app.py` runs it."
)


@dataclass(frozen=True)
class Published:
    """Where the files are. `url` is None if nothing was uploaded."""

    folder: Path
    url: str | None = None
    private: bool = True

    def __str__(self) -> str:
        if self.url is None:
            return f"Built in {self.folder}. Nothing was uploaded."
        who = "private: only you can open it" if self.private else "public"
        return f"Published at {self.url} ({who}). A copy is in {self.folder}."

    def _repr_html_(self) -> str:
        said = html.escape(str(self))
        if self.url:
            url = html.escape(self.url)
            said = said.replace(url, f'<a href="{url}" target="_blank">{url}</a>', 1)
        page = self.folder / "index.html"
        if not page.is_file():
            return f"<p>{said}</p>"
        return (
            f'<p>{said}</p><iframe title="Preview of the Space" sandbox="allow-scripts" '
            'style="width:100%;height:720px;border:1px solid #8884;border-radius:8px" '
            f'srcdoc="{html.escape(page.read_text("utf-8"))}"></iframe>'
        )


@dataclass(frozen=True)
class _Target:
    account: auth.Account
    repo: str
    kind: str
    earlier: Earlier
    private: bool


def publish(
    run: Run | str | os.PathLike[str],
    repo: str | None = None,
    *,
    private: bool | None = None,
    live: bool = False,
    folder: str | os.PathLike[str] | None = None,
) -> Published:
    """Build the run's Space in `folder` (RUN/space), and upload it if there is a repo and a token.

    The Space is a static page, or with `live` a Gradio app that runs the adapter. A new repo is
    private unless `private` is False; an existing one changes only if `private` is given.
    """
    run = existing(run)
    folder = Path(folder) if folder else run.path / "space"
    built, facts = files.in_folder(folder), facts_of(run)
    if not (facts.steps or facts.results):
        raise KitError(f"{run.path} has no GRPO step and no evaluation to show. Train it first.")
    target = _target(repo, "space", private)
    copies = {str(folder): built} | ({target.repo: target.earlier} if target else {})
    text = blog.update(run.path / "Blog.md", facts, copies)
    public_repo = target.repo if target and not target.private else None
    contents: Files = space_files(run, facts, text, public_repo)
    with tempfile.TemporaryDirectory() as scratch:
        if live:
            contents = live_files(run, facts, contents, export(run, facts, Path(scratch), False)[0])
        contents = files.sealed(contents, blog.mark(text))
        files.write(contents, folder, built)
    print(_visible(target, _in_space(facts, live)))
    try:
        return _upload(target, folder, contents, "gradio" if live else "static")
    except KitError as error:
        if live and errors.status_of(error) == 402:
            raise KitError(_NO_LIVE.format(folder=folder)) from None
        raise


def publish_model(
    run: Run | str | os.PathLike[str],
    repo: str | None = None,
    *,
    private: bool | None = None,
    merged: bool = False,
    folder: str | os.PathLike[str] | None = None,
) -> Published:
    """Export the adapter or the `merged` model, check it, and upload it as `publish` does.

    The default `folder` is RUN/model, or RUN/merged.
    """
    run = existing(run)
    folder = Path(folder) if folder else run.path / ("merged" if merged else "model")
    built, facts = files.in_folder(folder), facts_of(run)
    target = _target(repo, "model", private)
    with tempfile.TemporaryDirectory() as scratch:
        weights, check = export(run, facts, Path(scratch), merged)
        card = model_card(facts, target.repo if target else folder.as_posix(), merged, check)
        contents = files.sealed({**weights, "README.md": card.encode()})
        files.write(contents, folder, built)
    print(_visible(target, ["the weights, which may have memorised training data"]))
    return _upload(target, folder, contents, None)


def _target(repo: str | None, kind: str, private: bool | None) -> _Target | None:
    if not (repo := (repo or "").strip()):
        return None
    auth.check_name(repo)
    if not get_token():
        print(f"To upload to {repo}, set HF_TOKEN (in Colab, as a secret) and run this again.")
        return None
    account = auth.sign_in(f"publish {repo}")
    repo = account.repo_id(repo)
    with errors.explained(f"publish {repo}"):
        earlier = files.on_hub(account.api, repo, kind)
    if private is None:
        private = bool(earlier.info.private) if earlier.info else True
    return _Target(account, repo, kind, earlier, private)


def _upload(target: _Target | None, folder: Path, contents: Files, sdk: str | None) -> Published:
    if target is None:
        return Published(folder)
    api, repo, known = target.account.api, target.repo, target.earlier.info
    with errors.explained(f"publish {repo}"):
        if known is None:
            space: dict[str, Any] = {"space_sdk": sdk} if sdk else {}
            space |= {"space_hardware": SpaceHardware.ZERO_A10G} if sdk == "gradio" else {}
            api.create_repo(repo, repo_type=target.kind, private=target.private, **space)
        elif sdk == "gradio" and known.sdk != "gradio":
            api.request_space_hardware(repo, SpaceHardware.ZERO_A10G)
        saved = {name: folder / name for name in contents}
        files.upload(api, repo, target.kind, saved, target.earlier, target.private)
    return Published(folder, f"{api.endpoint}/{'spaces/' * bool(sdk)}{repo}", target.private)


def _in_space(facts: Facts, live: bool) -> list[str]:
    parts = ["the curves and Blog.md"]
    if count := len(facts.last_episodes):
        whose = "" if facts.task else " from YOUR DATA"
        parts.append(f"{count} held-out problems{whose}, with their prompts and the replies")
    if live:
        parts.append("the adapter" + " and your local base model" * (not facts.model_on_hub))
    return parts


def _visible(target: _Target | None, parts: list[str]) -> str:
    who = "Whoever you share it with" if target is None or target.private else "EVERYONE"
    names = "the names of the rewards and of any teachers"
    shown = [f"the scores, the settings, the task's name and options, {names}", *parts]
    return f"{who} will see: {'; '.join(shown)}. Training rows and reward code are left out."
