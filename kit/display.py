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
