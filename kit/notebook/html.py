"""Renders the notebook's HTML. Everything put into it is escaped."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from kit import templating
from kit.display import in_notebook, publish


def shortened(text: str, limit: int = 1200) -> str:
    """Keep both ends of a long text: a reply's answer is usually at its end."""
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[…]\n{text[-limit // 2 :]}"


def _figure(value: object) -> str:
    """Format a saved score, which may be None or the text "nan"."""
    return f"{value:+.3f}" if isinstance(value, int | float) else str(value or "none")


def _repeats(turns: Sequence[Mapping[str, Any]]) -> list[tuple[Mapping[str, Any], int]]:
    """Merge consecutive turns that have the same reply and reward, and count them."""
    runs = [list(run) for _, run in groupby(turns, itemgetter("reply", "reward"))]
    return [(run[0], len(run)) for run in runs]


templating.TEMPLATES.filters.update(shortened=shortened, figure=_figure, repeats=_repeats)


def render(view: str, /, **values: Any) -> str:
    return templating.render(f"notebook/templates/{view}.html", **values)


def show(html: str, text: str) -> None:
    """Draw in a notebook, and print anywhere else."""
    if in_notebook():
        publish({"text/html": html, "text/plain": text})
    else:
        print(text)


def widget_bundle(widget: Any, text: str) -> dict[str, Any]:
    """Return a widget's MIME bundle, which ipywidgets 7 and 8 hand out in different ways."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view, "text/plain": text}
