"""A program written against release 0.1.0 keeps working."""

import json
from pathlib import Path

import kit
from tests import surface

RELEASE = json.loads(Path(__file__).with_name("surface-0.1.0.json").read_text())


def accepts_the_same_calls(old, new):
    """Whether each old parameter keeps its place and default, and each added one is optional."""
    placed = [parameter for parameter in old if " positional" in parameter]
    required = [
        parameter for parameter in new if " = " not in parameter and " var_" not in parameter
    ]
    return new[: len(placed)] == placed and set(required) <= set(old) <= set(new)


def test_every_public_name_is_still_there():
    assert set(RELEASE["names"]) <= set(kit.__all__)
    assert RELEASE["signatures"].keys() <= surface.signatures().keys()


def test_every_function_accepts_the_calls_it_did():
    now = surface.signatures()
    broken = {
        name: now[name]
        for name, old in RELEASE["signatures"].items()
        if old is not None and not accepts_the_same_calls(old, now[name])
    }
    assert not broken


def test_every_command_keeps_its_flags():
    now = surface.flags()
    lost = {name: set(flags) - set(now[name]) for name, flags in RELEASE["flags"].items()}
    assert not any(lost.values()), lost
