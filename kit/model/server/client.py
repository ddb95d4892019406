"""Requests to a vLLM server. No error quotes its key."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from concurrent import futures
from functools import partial
from typing import Any

import httpx
from anyio.from_thread import start_blocking_portal

from kit.secrets import REMOVED
from kit.types import KitError

KEY = "VLLM_API_KEY"
STALL = 60.0  # seconds in which a server that is working finishes a reply or counts more tokens
_SLOWEST = 5  # tokens a second, which is assumed of a server that doesn't count them
_AT_ONCE = 256
_TOKENS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\S* \S+", re.MULTILINE)


class Trouble(Exception):
    """A request has failed. The `status` is 0 if there was no answer."""

    def __init__(self, reason: str, status: int = 0) -> None:
        super().__init__(reason)
        self.status = status


class Client:
    def __init__(self, url: str) -> None:
        if not (isinstance(url, str) and re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", url)):
            raise KitError(
                "`server` must be a plain address, such as http://localhost:8000. A key goes in "
                f"the environment variable {KEY}."
            )
        self.url, self._key = url.rstrip("/").removesuffix("/v1"), os.environ.get(KEY, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise KitError(f"{KEY} holds spaces or other odd characters. Copy it again.")
        self._options: dict[str, Any] = {
            "base_url": self.url,
            "headers": {"Authorization": f"Bearer {self._key}"} if self._key else {},
            "verify": httpx.create_ssl_context(),
            "trust_env": False,  # the server shares this machine's files, so it is behind no proxy
        }

    def call(self, path: str, body: Mapping[str, Any] | None = None) -> httpx.Response:
        with httpx.Client(timeout=STALL, **self._options) as http:
            method = "POST" if body else "GET"
            return self._checked(partial(http.request, method, path, json=body))

    def models(self) -> list[dict[str, Any]]:
        """Return the server's cards: that of its model first, and one for each adapter."""
        try:
            return [{"id": card["id"], **card} for card in self.call("/v1/models").json()["data"]]
        except (ValueError, LookupError, TypeError):
            raise Trouble("it doesn't list models as vLLM does", 404) from None

    def complete(
        self, bodies: Mapping[int, Mapping[str, Any]], take: Callable[[int, Any], object]
    ) -> None:
        """Ask for completions all at once, and `take` each as it comes. Trouble drops the rest."""
        limits = httpx.Limits(max_connections=_AT_ONCE, max_keepalive_connections=0)
        client = httpx.AsyncClient(timeout=None, limits=limits, **self._options)
        longest = max(body["max_tokens"] for body in bodies.values())
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(client) as http:
            post = (partial(http.post, "/v1/completions", json=body) for body in bodies.values())
            waiting = dict(zip(map(portal.start_task_soon, post), bodies, strict=True))
            try:
                while waiting:
                    for done in self._next([*waiting], longest):
                        take(waiting.pop(done), self._checked(done.result).json())
            finally:
                for request in waiting:
                    request.cancel()

    def _next(self, requests: list[Any], longest: int) -> set[Any]:
        """Wait for some to end. A long reply may take any time, while the server shows progress."""
        before, idle = None, 0.0
        while not (done := futures.wait(requests, STALL / 2, futures.FIRST_COMPLETED).done):
            counts = self._token_counts()
            before, idle = counts, idle + STALL / 2 if counts == before else 0.0
            if idle >= STALL + (0 if counts else longest / _SLOWEST):
                raise Trouble(f"it has made no progress in {idle:g} s")
        return done

    def _token_counts(self) -> list[str]:
        try:
            return _TOKENS.findall(self.call("/metrics").text)
        except Trouble as trouble:
            if not trouble.status:
                raise
            return []

    def _checked(self, request: Callable[[], httpx.Response]) -> httpx.Response:
        try:
            response = request()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Trouble(f"it doesn't answer ({type(error).__name__})") from None
        if response.status_code in (401, 403):
            raise KitError(f"The server at {self.url} refuses the key. Put its own in {KEY}.")
        if not response.is_success:
            text = response.text.replace(self._key, REMOVED) if self._key else response.text
            status = response.status_code
            raise Trouble(f"it answers {status}: {' '.join(text.split())[:400]}", status)
        return response
