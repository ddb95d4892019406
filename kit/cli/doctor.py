"""`python -m kit doctor LOG`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from kit.cli.options import Json


def doctor(
    log: Annotated[Path, typer.Argument(help="A run folder, or a JSON, CSV or console log.")],
    as_json: Json = False,
    plot: Annotated[Path | None, typer.Option(help="Also save the curves: .png or .svg.")] = None,
) -> None:
    """Say whether a run is learning, and what is wrong with it."""
    from kit.diagnosis import report

    diagnosis = report.doctor(log)
    if plot:
        from kit import plots

        plots.plot(log, save=plot)
    print(json.dumps(diagnosis.as_json(), allow_nan=False) if as_json else diagnosis)
