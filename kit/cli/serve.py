"""`python -m kit serve`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import kit
from kit.tasks.load import DEFAULT_TASK
from kit.types import KitError


def serve(
    task: Annotated[str, typer.Option(help="A built-in task, or FILE.py:NAME.")] = DEFAULT_TASK,
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    host: Annotated[
        str, typer.Option(help="The address to listen on. There is no password.")
    ] = "127.0.0.1",
    sessions: Annotated[int, typer.Option(help="How many clients may connect at once.")] = 256,
    export: Annotated[
        Path | None, typer.Option(help="Don't serve: write the layout gym's OpenEnv package here.")
    ] = None,
) -> None:
    """Serve a task as an OpenEnv environment, until Ctrl-C."""
    if export is not None:
        from kit.hub.bundle import wheel
        from kit.tasks.layout import package
        from kit.tasks.layout.task import LayoutTask

        if task != LayoutTask.name:
            raise KitError("Only the layout gym can be exported. Leave out --task.")
        package.export(export, wheel)
        print(f"The OpenEnv package is in {export}.")
        return

    with kit.serve(task, port, host, sessions) as server, suppress(KeyboardInterrupt):
        print(f"Serving {task} at {server.url}", flush=True)
        server.wait()
