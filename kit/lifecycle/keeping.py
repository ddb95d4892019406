"""Keeps a run safe while a session has it: its lock, its mirror on the Hub, and Drive."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kit.config import configure
from kit.runs import drive, trust
from kit.runs.folder import Run, locked
from kit.runs.register import finish_restart


@contextmanager
def kept(run: Run, model: str, waits: bool) -> Iterator[Callable[[], object]]:
    """Lock a run and bring it up to date, and yield what starts copying it to its mirror.

    Only if it `waits`, or fails, does it end once the mirror and Drive have everything.
    """

    def when_over(wait: Callable[[], object]) -> None:
        @stack.push
        def on_exit(failure: object, *_: object) -> None:
            if waits or failure:
                wait()

    with ExitStack() as stack:
        # Unmounting Drive would take the weights away from a model that is read from there.
        if drive.holds(run.path) and not drive.holds(Path(model)):
            when_over(drive.flush)
        stack.enter_context(locked(run))
        finish_restart(run.path)
        _drop_unasked_uploads(run)
        if not run.config.mirror:
            run.follow_plan()
            yield lambda: None
            return
        from kit.hub.mirror.sync import mirror_of

        mirror = mirror_of(run.path, run.config.mirror, run.config.mirror_private)
        when_over(mirror.close)
        started = run.started
        mirror.restore()
        if not started and run.started:  # a run from the mirror keeps its settings too
            run.read_settings()
        _drop_unasked_uploads(run)
        run.follow_plan()
        stack.callback(mirror.push)
        yield mirror.push


def _drop_unasked_uploads(run: Run) -> None:
    if off := trust.unasked_uploads(run.record, run.given):
        had = ", ".join(trust.uploads(run.record.config)[key] for key in off)
        print(f"The run has {had}, which you haven't given on this machine, so that is now off.")
        run.given |= off
        run.config = configure(run.config, **off)
