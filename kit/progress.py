"""The kit's progress bar."""

from __future__ import annotations

import io
from typing import Any

from tqdm import tqdm

from kit.display import ProgressLine, in_notebook

_COUNT = "{desc}: {n_fmt} of {total_fmt}{postfix}"
_BEGUN = _COUNT + ", {elapsed} so far"
_RUNNING = _BEGUN + ", {remaining} left"
_ENDED = _COUNT + ", in {elapsed}"
_UNCOUNTED = "{desc}: {n_fmt}{postfix}, {elapsed}"


class Bar(tqdm):  # type: ignore[misc]
    """A tqdm bar that a notebook draws as plain HTML, so that it can still be read once saved."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.line = ProgressLine() if in_notebook() else None
        if self.line:
            # tqdm's text goes nowhere, and `disable=None` would turn it off without a terminal.
            options |= {"file": io.StringIO(), "disable": bool(options.get("disable"))}
            options.setdefault("mininterval", 0.5)
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if not self.line:
            return super().display(msg, pos)
        if msg == "":  # a bar that was made with `leave=False` has closed
            self.line.show("")
            return True
        ended = self.disable  # tqdm sets this as it closes, and then draws once more
        running = _RUNNING if self.n > self.initial else _BEGUN  # there is no speed to go by yet
        wording = _UNCOUNTED if not self.total else _ENDED if ended else running
        text = self.format_meter(**self.format_dict | {"bar_format": wording, "ncols": None})
        self.line.show(text, self.n / self.total if self.total and not ended else None)
        return True


class FractionalBar(Bar):
    """A bar for items that are worked on side by side, which counts the parts that are done."""

    def __init__(self, **options: Any) -> None:
        self.done = 0.0
        # Work is reported in bursts, so the bar redraws by the clock and uses the average speed.
        super().__init__(miniters=0, smoothing=0, **options)

    def reach(self, done: float) -> None:
        self.done = done
        self.update(min(int(done + 1e-6), self.total) - self.n)

    def advance(self, amount: float) -> None:
        self.reach(self.done + amount)
