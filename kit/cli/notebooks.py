"""`python -m kit notebooks`."""

from pathlib import Path
from typing import Annotated

import typer

from kit.types import KitError


def notebooks(
    source: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Set KIT_SOURCE and the Colab badges in ./notebooks."),
    ] = None,
    standalone: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write notebooks that carry the kit inside them."),
    ] = None,
) -> None:
    """Make the notebooks open in Colab, from where you host them or with no hosting."""
    from kit.publishing import notebooks as publish_notebooks

    if source is None and standalone is None:
        raise KitError("Pass --source URL, where you host the project, or --standalone FOLDER.")
    if source is not None:
        paths = publish_notebooks.set_source(Path(), source.strip())
        print(f"Set KIT_SOURCE in {len(paths)} notebooks. Commit and push them.")
        if source and not publish_notebooks.colab_link(source.strip(), paths[0].name):
            print("No badges: they need an https://github.com/ or https://huggingface.co/ address.")
    if standalone is not None:
        print(*publish_notebooks.standalone(standalone), sep="\n")
        print("In Colab, choose File > Upload notebook, then Runtime > Run all.")
