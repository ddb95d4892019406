"""The Python that repeats a run."""

from __future__ import annotations

from dataclasses import asdict

from kit.config import configure
from kit.publishing.facts import Facts
from kit.publishing.formatting import render

_PRIVATE_SETTINGS = ("mirror", "mirror_private", "report_to")


def recipe_of(facts: Facts) -> str:
    config = facts.record.config
    usual = asdict(configure(schedule=config.schedule))
    settings = {"schedule": config.schedule} | {
        name: value
        for name, value in asdict(config).items()
        if name not in _PRIVATE_SETTINGS and value != usual[name]
    }
    return render(
        "recipe.py",
        facts=facts,
        source=facts.record.task.source,
        loading=facts.loading,
        settings=settings,
        arguments=_arguments,
    ).strip()


def _arguments(*values: object, **named: object) -> str:
    """Write the arguments of a call. Text from the run stays quoted, so it can't become code."""
    plain = [f"{name}={value!r}" for name, value in named.items() if name.isidentifier()]
    return ", ".join([*map(repr, values), *plain])
