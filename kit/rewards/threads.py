"""Threads for rewards that wait. They are daemons, so one that hangs can't hold up a stop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

T = TypeVar("T")


def each(function: Callable[[Any], T], items: Sequence[Any], concurrency: int) -> list[T]:
    """Map in order. With a concurrency of 1, that stays on the caller's thread."""
    if concurrency == 1 or not items:
        return [function(item) for item in items]
    # After an error or a stop, the calls that haven't begun are dropped.
    with ThreadPool(min(concurrency, len(items))) as pool:
        return list(pool.imap(function, items))
