"""Keep a copy of a run in a Hub repo, without ever making training wait."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import httpx
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_session, get_token
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from kit.hub.auth import Account, explained, response_of, sign_in, status_of, trouble
from kit.hub.mirror import copies
from kit.hub.mirror.files import STEPS, Changes, Moved, changes, newest_step
from kit.runs.files import read_json
from kit.types import KitError

T = TypeVar("T")

# Seconds. A burst, and then a commit every SPACING, stays under 100 commits an hour.
BURST = 10
SPACING = 45.0
FIRST_WAIT = 1.0
LONGEST_WAIT = 60.0
PATIENCE = 180.0
SILENCE = 120.0


class Mirror:
    """Mirrors the run in a folder. Making one checks the token and makes the repo."""

    def __init__(self, path: str | os.PathLike[str], repo: str, private: bool = True) -> None:
        self.path = Path(path).absolute()
        self._account = patiently(f"mirror to {repo}", lambda: sign_in("mirror the run"))
        self.repo = self._account.repo_id(repo)
        patiently(f"mirror to {self.repo}", lambda: prepare(self._account, self.repo, private))
        self._head: copies.Head | None = None
        self._changed = threading.Condition()
        self._worker: threading.Thread | None = None
        self._pending = False
        self._deadline: float | None = None  # set while `close` waits
        self._paced = 0.0  # when the commits so far would have ended at one every SPACING
        self._failure: str | None = None
        self._compared = False

    def restore(self) -> bool:
        """Bring the run back if the folder has none, or is behind. Hold the run's lock."""
        compared = self._compared and bool(read_json(self.path / "run.json"))
        if compared and self._worker is not None:
            return False  # this folder is the one being uploaded, so it isn't behind
        if self._worker is not None:
            self.close()
        try:
            self._head, restored = patiently(
                f"restore the run from {self.repo}",
                lambda: copies.fetch(self._account.api, self.repo, self.path),
            )
        except KitError as error:
            # An outage mustn't stop a run between its stages. An upload compares the copies again.
            if not compared or _delay(error, 0) is None:
                raise
            _warn(f"carrying on from {self.path}. {error}")
            return False
        self._compared = True
        if restored:
            print(f"Restored {self.path} from {self.repo}, {_position(self._head)}.")
        return restored

    def push(self) -> None:
        """Upload the folder soon. Calls made while an upload waits or runs share the next one."""
        with self._changed:
            self._pending = True
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, name="mirror", daemon=True)
                self._worker.start()

    def close(self) -> bool:
        """Wait for the last upload and say whether it arrived. The mirror can be used again.

        A failure is a warning, since the run is safe on disk and its next stage can go on.
        """
        with self._changed:
            self._deadline = time.monotonic() + PATIENCE
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: self._worker is None)
            finally:
                self._deadline = None
        if self._failure:
            _warn(
                f"the mirror {self.repo} is NOT up to date: {self._failure} The run is safe in "
                f"{self.path}. Run the same cell or command again to upload it."
            )
        return self._failure is None

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._pending:
                    self._worker = None
                    self._changed.notify_all()
                    return
                pause = self._paced - (BURST - 1) * SPACING - time.monotonic()
                self._changed.wait_for(lambda: self._deadline is not None, max(pause, 0))
            self._deliver()

    def _deliver(self) -> None:
        """Upload until it works, can't work, or `close` runs out of patience."""
        wait = FIRST_WAIT
        while True:
            with self._changed:
                self._pending = False
            try:
                self._upload()
            except Moved:
                time.sleep(0.02)
                continue
            except Exception as error:
                self._head = None  # a commit may have arrived although its answer didn't
                reason = str(error) if isinstance(error, KitError) else trouble(error)
                reason = reason or f"{type(error).__name__}: {error}"
                delay = _delay(error, wait)
                if reason != self._failure and status_of(error) != 412:
                    plan = "" if delay is None else " The upload will be tried again."
                    _warn(f"mirroring to {self.repo} failed: {reason}{plan}")
                    self._failure = reason
                if delay is None or not self._pause(delay):
                    self._failure = reason
                    return
                wait = min(2 * wait, LONGEST_WAIT)
                continue
            if self._failure:
                print(f"The mirror {self.repo} is up to date again.", file=sys.stderr)
            self._failure = None
            return

    def _pause(self, seconds: float) -> bool:
        """Wait, unless that would outlast the patience of `close`."""
        end = time.monotonic() + seconds
        with self._changed:
            if self._changed.wait_for(lambda: (self._deadline or end) < end, seconds):
                self._pending = False
                return False
        return True

    def _upload(self) -> None:
        info = read_json(self.path / "run.json")
        if not info:
            return
        _limit_silence()
        head = self._head or self._inspect()
        replacing = copies.replaces(info, head.info, self.path, self.repo)
        commit = changes(self.path, head.tree, replacing)
        if commit.run_id != info.get("id"):
            raise Moved
        self._head = head
        if commit.added or commit.deleted:
            self._head = self._commit(head, commit, info)
        if replacing:
            print(f"{self.repo} now holds the new run. The earlier one is at commit {head.commit}.")

    def _inspect(self) -> copies.Head:
        """Read the repo, and refuse to overwrite work that this folder doesn't have."""
        head, there = copies.remote_copy(self._account.api, self.repo)
        try:
            here = copies.local_copy(self.path)
        except FileNotFoundError:
            raise Moved from None
        if not copies.replaces(here.info, there.info, self.path, self.repo):
            copies.check_one_history(here, there, self.path, self.repo)
            if there.step > here.step:
                raise KitError(
                    f"it is at step {there.step}, ahead of this folder, so another machine is "
                    "training this run. Stop one of the two."
                )
        return head

    def _commit(self, head: copies.Head, commit: Changes, info: dict[str, object]) -> copies.Head:
        """One commit is atomic, and names large files only once they are stored."""
        token = str(self._account.api.token).encode()
        for name, data in commit.added.items():
            if token in data:
                raise KitError(f"{self.path / name} has your Hub token in it. Take it out.")
        after = copies.Head(head.commit, commit.applied_to(head.tree), info)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, data) for name, data in commit.added.items()),
            *(CommitOperationDelete(name) for name in commit.deleted),
        ]
        with disable_progress_bars():
            done = self._account.api.create_commit(
                self.repo,
                operations,
                commit_message=f"Mirror the run {_position(after)}",
                parent_commit=head.commit,
            )
        self._paced = max(self._paced, time.monotonic()) + SPACING
        return copies.Head(done.oid, after.tree, info)


def mirror_of(path: str | os.PathLike[str], repo: str, private: bool = True) -> Mirror:
    """Return one Mirror for all of a run's stages, so that an upload can outlast a stage."""
    return _shared(Path(path).absolute(), repo, private, (HfApi().endpoint, get_token()))


@cache
def _shared(path: Path, repo: str, private: bool, login: tuple[str, str | None]) -> Mirror:
    return Mirror(path, repo, private)


def prepare(account: Account, repo: str, private: bool) -> None:
    """Make the repo, and check that the token may write it and that it is as private as asked."""
    account.api.create_repo(repo, private=private, exist_ok=True)
    account.api.auth_check(repo, write=True)
    if private and not account.api.model_info(repo).private:
        raise KitError(
            f"{repo} is public, and a run holds prompts and replies from your data. Name another "
            "repo, make this one private, or set mirror_private=False."
        )


def patiently(purpose: str, call: Callable[[], T]) -> T:
    """Make a call that the user waits for, and try again if the Hub falters for a moment."""
    with explained(purpose):
        for attempt in range(4):
            _limit_silence()
            try:
                return call()
            except Exception as error:
                delay = _delay(error, FIRST_WAIT * 2**attempt)
                if delay is None or delay > PATIENCE or trouble(error) is None:
                    raise
                _warn(f"trying again in {delay:.0f} s to {purpose}: {trouble(error)}")
                time.sleep(delay)
        return call()


def _delay(error: BaseException, backoff: float) -> float | None:
    """Return how long to wait before trying again, or None if waiting won't help."""
    if isinstance(error, KitError):
        return _delay(error.__cause__, backoff) if error.__cause__ else None
    response = response_of(error)
    if response is None:
        return None if isinstance(error, OfflineModeIsEnabled) else backoff
    if response.status_code < 500 and response.status_code not in (408, 409, 412, 429):
        return None
    limit, asked = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After")
    if limit and not limit.remaining:
        return max(backoff, limit.reset_in_seconds)
    return max(backoff, int(asked)) if asked and asked.isdigit() else backoff


def _limit_silence() -> None:
    """The Hub client waits forever on a dead connection unless it is given a limit."""
    if get_session().timeout.read is None:
        get_session().timeout = httpx.Timeout(SILENCE)


def _position(head: copies.Head) -> str:
    newest = newest_step(head.tree)
    return f"at step {int(newest.removeprefix(STEPS))}" if newest else "before GRPO"


def _warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr, flush=True)
