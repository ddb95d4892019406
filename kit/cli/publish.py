"""`python -m kit publish`."""

from pathlib import Path
from typing import Annotated, Any, Literal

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
    browser: Annotated[
        bool, typer.Option("--browser", help="A free Space whose visitors' browsers run the model.")
    ] = False,
    adapter: Annotated[bool, typer.Option("--adapter", help="The adapter, not a Space.")] = False,
    merged: Annotated[
        bool, typer.Option("--merged", help="The merged model, not a Space.")
    ] = False,
    gguf: Annotated[
        bool, typer.Option("--gguf", help="A file for llama.cpp and Ollama, not a Space.")
    ] = False,
    quantization: Annotated[
        Literal["q8_0", "f16"], typer.Option(help="With --gguf: 8 or 16 bits a weight.")
    ] = "q8_0",
    task: Annotated[
        str | None, typer.Option(help="With --browser or --gguf: the run's task, if it has moved.")
    ] = None,
    reward_code: Annotated[
        bool, typer.Option("--reward-code", help="Put the rewards that you wrote in the recipe.")
    ] = False,
    rows: Annotated[
        bool, typer.Option("--rows", help="Show some held-out rows of your own data in the Space.")
    ] = False,
) -> None:
    """Build a run's Space or model, and upload it if --repo names a place."""
    from kit.hub import auth
    from kit.lifecycle.reload import task_for
    from kit.publishing.publish import publish, publish_model
    from kit.runs.folder import existing

    if live + browser + adapter + merged + gguf > 1:
        raise KitError("Choose one of --live, --browser, --adapter, --merged and --gguf.")
    if repo:
        auth.sign_in(f"publish {repo}")  # a notebook goes on without a token; a script must fail
    options: dict[str, Any] = {"private": private, "folder": folder}
    if task:
        options["task"] = task_for(existing(run), task)
    if adapter or merged or gguf:
        options |= {"merged": merged, "gguf": gguf, "quantization": quantization}
        print(publish_model(run, repo, **options))
    else:
        options |= {"live": live, "browser": browser, "reward_code": reward_code, "rows": rows}
        print(publish(run, repo, **options))
