"""Several processes under Accelerate. With one process, each of these is the plain thing."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from kit.types import KitError

T = TypeVar("T")
R = TypeVar("R")


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def index() -> int:
    return int(os.environ.get("RANK", 0)) if count() > 1 else 0


def on_all(work: Callable[[], T]) -> list[T]:
    """Run `work` in every process and share the results. If one fails all do, so none hangs."""
    if count() == 1:
        return [work()]
    import torch
    from accelerate import PartialState
    from accelerate.utils import gather_object

    if not torch.distributed.is_initialized():
        # The others wait here while the first process evaluates, which can take long.
        PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(hours=12))
    result = failure = None
    try:
        result = work()
    except Exception as error:
        failure = error
    shared = gather_object([(result, failure and f"{failure}")])
    if failure:
        raise failure
    for _, message in shared:
        if message is not None:
            raise KitError(message)
    return [result for result, _ in shared]


def on_first(work: Callable[[], T]) -> T:
    """Run `work` in the run folder's one writer, and give every process the result."""
    result: Any = on_all(lambda: work() if index() == 0 else None)[0]
    return result  # type: ignore[no-any-return]


def share(items: Sequence[T]) -> Sequence[T]:
    """Return the items that fall to this process."""
    return items[index() :: count()]


def distribute(items: Sequence[T], work: Callable[[Sequence[T]], list[R]]) -> list[R]:
    """Let each process work on its share, and give every process a result for each item."""
    results = on_all(lambda: work(share(items)) if share(items) else [])
    return [results[i % count()][i // count()] for i in range(len(items))]
