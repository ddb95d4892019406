"""Describe the public surface as JSON: `python -m tests.surface > tests/surface-VERSION.json`."""

import inspect
import json
from importlib import import_module

import typer

import kit
from kit.cli import COMMANDS


def parameters(function):
    """Describe each parameter as `NAME KIND`, followed by its default if that is a plain value."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        plain = isinstance(parameter.default, str | int | float | tuple | None)
        default = f" = {parameter.default!r}" if plain else " = ..."
        default = "" if parameter.default is parameter.empty else default
        described.append(f"{parameter.name} {parameter.kind.name.lower()}{default}")
    return described


def signatures():
    """Map each public function, class and method to its parameters, and an attribute to None."""
    public = {f"kit.{name}": getattr(kit, name) for name in kit.__all__ if name != "rewards"}
    public |= {f"kit.rewards.{name}": getattr(kit.rewards, name) for name in kit.rewards.__all__}
    del public["kit.KitError"]  # an exception has no signature
    for name, value in list(public.items()):
        if inspect.isclass(value):
            members = inspect.getmembers(value)
            public |= {f"{name}.{key}": member for key, member in members if key[0] != "_"}
    return {name: parameters(value) if callable(value) else None for name, value in public.items()}


def flags():
    """Map each command to its flags, with its positional arguments as #1, #2 and so on."""
    app = typer.Typer()
    for name in COMMANDS:
        command = getattr(import_module(f"kit.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    commands = dict(typer.main.get_command(app).commands)
    for name, command in list(commands.items()):
        commands |= {f"{name} {key}": sub for key, sub in getattr(command, "commands", {}).items()}
    return {
        name: [
            flag if flag.startswith("-") else f"#{place}"
            for place, parameter in enumerate(command.params, 1)
            for flag in (*parameter.opts, *parameter.secondary_opts)
        ]
        for name, command in commands.items()
    }


if __name__ == "__main__":
    print(
        json.dumps({"names": kit.__all__, "signatures": signatures(), "flags": flags()}, indent=1)
    )
