"""Show things in the running notebook without widgets, which a saved notebook can't draw.

The set-up cell uses this module before anything is installed, so it needs only Python itself.
"""

from __future__ import annotations

import html
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def publish(bundle: Mapping[str, Any], **options: Any) -> Any:
    """Show one output, given by MIME type, in the running notebook."""
    return sys.modules["IPython"].display.display(dict(bundle), raw=True, **options)


def how_to_turn_on(argument: str, *fields: str) -> str:
    """Name the notebook's form field for an argument, or else the argument and its flag."""
    if field := _field(*fields):
        return f"tick {field}"
    return f"pass {argument}=True" + f" (--{argument.replace('_', '-')})" * (not in_notebook())


def duration(seconds: float) -> str:
    return f"{seconds / 60:.1f} minutes" if seconds >= 60 else f"{seconds:.0f} seconds"


def setting_here(name: str) -> str:
    """Name a setting as the notebook's forms have it, if they do."""
    if field := _field(name.upper()):
        return field
    return f'"{name}" in SETTINGS' if _field("SETTINGS") else f"`{name}`"


def _field(*names: str) -> str:
    variables = sys.modules["IPython"].get_ipython().user_ns if in_notebook() else ()
    return next((name for name in names if name in variables), "")


class Interrupted(KeyboardInterrupt):
    """Halts Run all, without a traceback that would look like a crash."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


@contextmanager
def stopping_quietly(
    message: str = "Stopped. What was finished is saved; run this again to carry on.",
) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as stop:
        raise (Interrupted(message) if type(stop) is KeyboardInterrupt else stop) from None


class ProgressLine:
    """One output of a notebook, with a bar and some text, which is redrawn in place."""

    def __init__(self) -> None:
        self.output: Any = None

    def show(self, text: str, done: float | None = None) -> None:
        """Draw the text, after a bar if `done` gives the share of the work that is finished."""
        bar = "" if done is None else f'<progress value="{done:.3f}"></progress> '
        words = f'<code style="font:inherit;background:none;padding:0">{html.escape(text)}</code>'
        line = f'<div class="kit-progress" style="opacity:.75">{bar}{words}</div>'
        bundle = {"text/html": line, "text/plain": text}
        if self.output:
            self.output.update(bundle, raw=True)
        else:
            self.output = publish(bundle, display_id=True)


@contextmanager
def waiting(label: str, seconds: float) -> Iterator[None]:
    """Show the time left of work that can't be counted, and is expected to take `seconds`.

    Work that ends within a second shows nothing. A terminal gets a single line.
    """
    line, began, ended = ProgressLine(), time.monotonic(), threading.Event()

    def tick() -> None:
        while not ended.wait(1):
            if not in_notebook():
                print(f"{label}, which should take about {_clock(seconds)}.", file=sys.stderr)
                return
            spent = time.monotonic() - began
            left = f"about {_clock(seconds - spent)} left" if spent < seconds else "still working"
            line.show(f"{label}: {_clock(spent)} so far, {left}", min(spent / seconds, 0.95))

    ticking = threading.Thread(target=tick, daemon=True)
    ticking.start()
    try:
        yield
    finally:
        ended.set()
        ticking.join()
        if line.output:
            line.show(f"{label}: {_clock(time.monotonic() - began)}")


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
