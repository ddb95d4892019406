"""`python -m kit COMMAND`."""

from __future__ import annotations

import sys
import warnings
from importlib import import_module

import typer

from kit.types import KitError

# Each command is the function, or the typer group, of that name in the module of that name.
COMMANDS = (
    "check",
    "train",
    "eval",
    "compare",
    "ask",
    "bench",
    "serve",
    "doctor",
    "audit",
    "data",
    "layout",
    "publish",
    "notebooks",
    "job",
)


def main() -> None:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich's tables cut long flags short
    )
    app.callback(help="Train small language models with GRPO and LoRA.")(lambda: None)
    for name in [name for name in COMMANDS if name in sys.argv[1:2]] or COMMANDS:
        command = getattr(import_module(f"kit.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        try:
            app(prog_name="python -m kit")
        finally:
            sys.stdout.flush()  # a full disk behind `>` would otherwise fail as Python exits
    except KitError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if not error.strerror:
            raise
        sys.stdout = None  # it may hold text that can't be written
        sys.exit(f"Error: {error.strerror}" + f": {error.filename}" * bool(error.filename))
