"""Share an OpenEnv server's few connections among many episodes."""

from __future__ import annotations

import atexit
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from kit.types import KitError

MISSING_EXTRA = 'OpenEnv is not installed. Run: pip install "openenv==0.10.*"'
RETRIES = 3

T = TypeVar("T")


class Sessions:
    """Connections to one server, each holding one episode.

    A server may accept only one connection. When none is free, the episode that moved last gives
    up its connection, and is replayed from its start when its turn comes again.
    """

    def __init__(self, url: str, limit: int, timeout: float) -> None:
        self._url, self._limit, self._timeout = url, limit, timeout
        self._room = limit
        self._idle: list[Any] = []
        self._held: dict[object, Any] = {}

    def call(self, episode: object, replay: Callable[[Any], object], act: Callable[[Any], T]) -> T:
        """Act on the episode's connection. `replay` brings a new connection to where it was."""
        from websockets.exceptions import ConnectionClosed

        refusals = 0
        while True:
            held = self._held.pop(episode, None)
            spare = held or self._spare()
            client = spare or _client_class()(self._url, message_timeout_s=self._timeout).sync()
            try:
                if not spare:
                    client.connect()
                if not held:
                    replay(client)
                result = act(client)
            except BaseException as error:
                _close(client)
                # A full server says so and hangs up, and either may be noticed first.
                if not (isinstance(error, ConnectionClosed) or "CAPACITY_REACHED" in str(error)):
                    if isinstance(error, OSError | RuntimeError):
                        raise self._failure(error) from None
                    raise
                if spare:
                    continue
                if (refusals := refusals + 1) > RETRIES:
                    raise self._failure(error, "Is it full? Close its other clients.") from None
                if self._held:
                    self._room = len(self._held)
                else:
                    time.sleep(0.2)  # A place that was just given up takes a moment to free.
            else:
                self._held[episode] = client
                return result

    def release(self, episode: object) -> None:
        if episode in self._held:
            self._idle.append(self._held.pop(episode))
        if not self._held:
            self._room = self._limit

    def close(self) -> None:
        for client in [*self._idle, *self._held.values()]:
            _close(client)
        self._idle, self._held = [], {}

    def _spare(self) -> Any:
        if self._idle:
            return self._idle.pop()
        # Episodes move in rotation, so the one that just moved has the longest wait.
        return self._held.popitem()[1] if len(self._held) >= self._room else None

    def _failure(self, error: BaseException, fix: str = "Check the server.") -> KitError:
        cause = f"failed: {error}"
        if isinstance(error, TimeoutError):
            cause, fix = f"gave no answer in {self._timeout:g} s", "Check it, or raise `timeout`."
        return KitError(f"The OpenEnv server at {self._url} {cause}. {fix}")


@cache
def _client_class() -> Any:
    from openenv.core import GenericEnvClient

    class Client(GenericEnvClient):  # type: ignore[misc]
        async def _ensure_connected(self) -> None:
            """Fail on a lost connection. The stock client opens another, with no episode on it."""

    return Client


@cache
def sessions_of(url: str, limit: int, timeout: float) -> Sessions:
    """Return the process's connections to a server, so that a cell run twice reuses them."""
    sessions = Sessions(url, limit, timeout)
    atexit.register(sessions.close)
    return sessions


def _close(client: Any) -> None:
    with suppress(OSError, RuntimeError):
        client.close()
