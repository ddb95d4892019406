"""The stop button, Ctrl-C and SIGTERM, which stop training at once unless it holds them back."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kit.display import in_notebook
from kit.types import Terminated

_AGAIN_AFTER = 1.0  # seconds
_MOST_TRIES = 5


class Signals:
    """While this is entered, SIGINT raises KeyboardInterrupt and SIGTERM raises SystemExit.

    A user's code may catch either, so a stop is raised again every second. If it is still caught
    after a few tries, `save` is called and the process ends, unless it is a notebook's.
    """

    def __init__(self, save: Callable[[], object]) -> None:
        self._save = save
        self._held = False
        self._stop = self._tries = 0  # the signal that came, and how often it has been raised
        self._before: dict[int, Any] = {}
        self._over = threading.Event()
        self._reminder = threading.Thread(target=self._remind, name="kit-stop", daemon=True)

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            numbers = (signal.SIGINT, signal.SIGTERM)
            self._before = {number: signal.signal(number, self._receive) for number in numbers}

    def __exit__(self, *_: object) -> None:
        self.hold()
        self._over.set()
        if self._reminder.is_alive():
            self._reminder.join()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _remind(self) -> None:
        while not self._over.wait(_AGAIN_AFTER):
            if not self._held:
                signal.pthread_kill(threading.main_thread().ident or 0, self._stop)

    def _receive(self, number: int, _: object) -> None:
        if not self._stop:
            self._stop = number
            self._reminder.start()
        if not self._held:
            self.release()

    def hold(self) -> None:
        self._held = True

    def release(self) -> None:
        """Stop now if a signal has come."""
        self._held = False
        if not self._stop:
            return
        self._tries += 1
        if self._tries > _MOST_TRIES:
            self._give_up()
        raise KeyboardInterrupt() if self._stop == signal.SIGINT else Terminated(128 + self._stop)

    def _give_up(self) -> None:
        self.hold()
        self._save()
        if not in_notebook() or self._stop == signal.SIGTERM:
            print("Your code caught the stop, so the process ends here. Finished steps are saved.")
            sys.stdout.flush()
            os._exit(128 + self._stop)
        self._held = False

    @contextmanager
    def released(self) -> Iterator[None]:
        try:
            self.release()
            yield
        finally:
            self.hold()
