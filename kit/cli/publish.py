"""`python -m kit publish`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kit.types import KitError


def publish(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    repo: Annotated[str | None, typer.Option(metavar="NAME", help="Upload to this repo.")] = None,
    folder: Annotated[
        Path | None, typer.Option("--dir", help="Build here. The default is in the run folder.")
    ] = None,
    private: Annotated[
        bool | None,
        typer.Option(
            "--private/--public", help="Unset, a new repo is private.", show_default=False
        ),
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="A Gradio Space that runs the model.")
    ] = False,
    adapter: Annotated[bool, typer.Option("--adapter", help="The adapter, not a Space.")] = False,
    merged: Annotated[
        bool, typer.Option("--merged", help="The merged model, not a Space.")
    ] = False,
    reward_code: Annotated[
        bool, typer.Option("--reward-code", help="Put the rewards that you wrote in the recipe.")
    ] = False,
) -> None:
    """Build a run's Space or model, and upload it if --repo names a place."""
    from kit.hub import auth
    from kit.publishing.publish import publish, publish_model

    if live + adapter + merged > 1:
        raise KitError("Choose one of --live, --adapter and --merged.")
    if repo:
        auth.sign_in(f"publish {repo}")  # a notebook goes on without a token; a script must fail
    options: dict[str, Any] = {"private": private, "folder": folder}
    if adapter or merged:
        print(publish_model(run, repo, merged=merged, **options))
    else:
        print(publish(run, repo, live=live, reward_code=reward_code, **options))
