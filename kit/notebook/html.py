"""Renders the notebook's HTML. Everything put into it is escaped."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from kit import templating
from kit.display import in_notebook, publish


def _figure(value: object) -> str:
    """Format a saved score, which may be None or the text "nan"."""
    return f"{value:+.3f}" if isinstance(value, int | float) else str(value or "none")


def _repeats(turns: Sequence[Mapping[str, Any]]) -> list[tuple[Mapping[str, Any], int]]:
    """Merge consecutive turns that have the same reply and reward, and count them."""
    runs = [list(run) for _, run in groupby(turns, itemgetter("reply", "reward"))]
    return [(run[0], len(run)) for run in runs]


templating.TEMPLATES.filters.update(figure=_figure, repeats=_repeats)


def render(view: str, /, **values: Any) -> str:
    return templating.render(f"notebook/templates/{view}.html", **values)


def show(html: str, text: str) -> None:
    """Draw in a notebook, and print anywhere else."""
    if in_notebook():
        publish({"text/html": html, "text/plain": text})
    else:
        print(text)
