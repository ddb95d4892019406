"""Several processes under Accelerate. With one process, each of these is the plain thing."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from kit.types import KitError

T = TypeVar("T")
R = TypeVar("R")

LONGEST_WAIT = timedelta(hours=12)  # the others wait while the first process evaluates

# What a process does for the others when its own work is done, until theirs is too.
before_meeting: list[Callable[[], None]] = []
_is_working = False


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def index() -> int:
    return int(os.environ.get("RANK", 0)) if count() > 1 else 0


def on_all(work: Callable[[], T]) -> list[T]:
    """Run `work` in every process and share the results. If one fails all do, so none hangs."""
    global _is_working
    if count() == 1:
        return [work()]
    import torch
    from accelerate import PartialState
    from accelerate.utils import gather_object

    if not torch.distributed.is_initialized():
        PartialState(cpu=not torch.cuda.is_available(), timeout=LONGEST_WAIT)
    result = failure = None
    try:
        _is_working = True
        result = work()
    except Exception as error:
        failure = error
    finally:
        _is_working = False
    for help_others in before_meeting:
        help_others()
    shared = gather_object([(result, failure and f"{failure}")])
    if failure:
        raise failure
    for _, message in shared:
        if message is not None:
            raise KitError(message)
    return [result for result, _ in shared]


def together(work: Callable[[], T]) -> T:
    """The same, but each process keeps its own result. Within other such work, just do it."""
    if _is_working:
        return work()
    kept: list[T] = []
    on_all(lambda: kept.append(work()))
    return kept[0]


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
