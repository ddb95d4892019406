"""The stop button, Ctrl-C and SIGTERM, which stop training at once unless it holds them back."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Signals:
    """While this is entered, SIGINT raises KeyboardInterrupt and SIGTERM raises SystemExit."""

    def __init__(self) -> None:
        self._held = False
        self._pending: BaseException | None = None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            numbers = (signal.SIGINT, signal.SIGTERM)
            self._before = {number: signal.signal(number, self._receive) for number in numbers}

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: object) -> None:
        self._pending = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        if not self._held:
            self.release()

    def hold(self) -> None:
        self._held = True

    def release(self) -> None:
        """Stop now if a signal came while they were held."""
        self._held, pending, self._pending = False, self._pending, None
        if pending:
            raise pending

    @contextmanager
    def released(self) -> Iterator[None]:
        try:
            self.release()
            yield
        finally:
            self.hold()
