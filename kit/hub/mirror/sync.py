"""Keep a copy of a run in a Hub repo, without ever making training wait."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils.tqdm import disable_progress_bars
from tenacity import Retrying, retry, retry_if_exception, retry_if_exception_type, wait_fixed

from kit.hub import errors
from kit.hub.auth import sign_in
from kit.hub.errors import can_retry, warn, with_retries
from kit.hub.mirror import compare, files, snapshot
from kit.hub.mirror.compare import Head
from kit.hub.mirror.restore import fetch
from kit.hub.mirror.snapshot import FolderChanged
from kit.runs import record
from kit.secrets import hub_token
from kit.types import KitError

# After a burst of commits they are spaced out, to stay under 100 an hour.
BURST = 10
SPACING = 45.0  # seconds
_OTHER_COMMIT = 412  # someone else committed first, which the next try takes in


class Mirror:
    """Mirrors the run in a folder. Making one checks the token and makes the repo."""

    def __init__(self, path: str | os.PathLike[str], repo: str, private: bool = True) -> None:
        account = with_retries(f"mirror to {repo}", lambda: sign_in("mirror the run"))
        self.path, self.repo, self._api = Path(path).absolute(), account.repo_id(repo), account.api
        prepare(self._api, self.repo, private)
        self._head: Head | None = None
        self._compared = False  # whether `restore` has ever succeeded
        self._failure: str | None = None  # why the last upload failed
        self._warned = False
        self._paced = 0.0  # when the commits so far would have ended at one every SPACING
        self._changed = threading.Condition()  # guards the three below
        self._worker: threading.Thread | None = None
        self._pending = False
        self._deadline: float | None = None  # set while `close` waits

    def restore(self) -> bool:
        """Bring the run back if the folder has none, or is behind. Hold the run's lock."""
        compared = self._compared and record.read(self.path) is not None
        if self._worker is not None:
            if compared:
                return False  # this folder is the one being uploaded, so it isn't behind
            self.close()
        try:
            self._head, restored = with_retries(
                f"restore the run from {self.repo}", lambda: fetch(self._api, self.repo, self.path)
            )
        except KitError as error:
            # An outage mustn't stop a run between its stages. An upload compares the copies again.
            if not (compared and can_retry(error)):
                raise
            warn(f"carrying on from {self.path}. {error}")
            return False
        self._compared = True
        if restored:
            print(f"Restored {self.path} from {self.repo}, {_position(self._head.hashes)}.")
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
            self._deadline = time.monotonic() + errors.PATIENCE
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: self._worker is None)
            finally:
                self._deadline = None
        if self._failure:
            warn(
                f"the mirror {self.repo} is NOT up to date: {self._failure} The run is safe in "
                f"{self.path}. Run the same cell or command again to upload it."
            )
        return self._failure is None

    def _work(self) -> None:
        retrying = Retrying(self._sleep, wait=errors.back_off, retry=retry_if_exception(can_retry))
        while True:
            with self._changed:
                if not self._pending:
                    self._worker = None
                    self._changed.notify_all()
                    return
                pause = self._paced - (BURST - 1) * SPACING - time.monotonic()
                self._changed.wait_for(lambda: self._deadline is not None, max(pause, 0))
            with suppress(Exception):  # it has been reported
                retrying(self._upload_and_report)

    def _sleep(self, seconds: float) -> None:
        """Wait for the next try, or give up if `close` wouldn't wait that long."""
        end = time.monotonic() + seconds
        with self._changed:
            if self._changed.wait_for(lambda: (self._deadline or end) < end, seconds):
                self._pending = False
                raise TimeoutError

    def _upload_and_report(self) -> None:
        """Warn once of each kind of failure, and say when it has passed."""
        with self._changed:
            self._pending = False
        try:
            self._upload()
        except Exception as error:
            self._head = None  # a commit may have arrived although its answer didn't
            reason = errors.explain(error)
            if reason != self._failure and errors.status_of(error) != _OTHER_COMMIT:
                plan = " The upload will be tried again." if can_retry(error) else ""
                warn(f"mirroring to {self.repo} failed: {reason}{plan}")
                self._warned = True
            self._failure = reason
            raise
        if self._warned:
            print(f"The mirror {self.repo} is up to date again.", file=sys.stderr)
        self._failure, self._warned = None, False

    @retry(retry=retry_if_exception_type(FolderChanged), wait=wait_fixed(0.02))
    def _upload(self) -> None:
        """Make one commit, which is atomic and names large files only once they are stored."""
        saved = record.read(self.path)
        if saved is None:
            return
        errors.set_timeout()
        head = self._head or self._read_head()
        restart = compare.is_restart(saved, head.record, self.path, self.repo)
        added, deleted = snapshot.changes(self.path, head.hashes, restart)
        if getattr(record.read(self.path), "id", None) != saved.id:
            raise FolderChanged
        self._head = head
        if not (added or deleted):
            return
        for name, data in added.items():
            if str(self._api.token).encode() in data:
                raise KitError(f"{self.path / name} has your Hub token in it. Take it out.")
        hashes = {name: digest for name, digest in head.hashes.items() if name not in deleted}
        hashes |= {name: hashlib.sha256(data).hexdigest() for name, data in added.items()}
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, data) for name, data in added.items()),
            *(CommitOperationDelete(name) for name in deleted),
        ]
        with disable_progress_bars():
            done = self._api.create_commit(
                self.repo,
                operations,
                commit_message=f"Mirror the run {_position(hashes)}",
                parent_commit=head.commit,
            )
        self._head = Head(done.oid, hashes, saved)
        self._paced = max(self._paced, time.monotonic()) + SPACING
        if restart:
            print(f"{self.repo} now holds the new run. The earlier one is at commit {head.commit}.")

    def _read_head(self) -> Head:
        """Read the repo, and refuse to overwrite work that this folder doesn't have."""
        head, there = compare.remote_copy(self._api, self.repo)
        try:
            here = compare.local_copy(self.path)
        except FileNotFoundError:
            raise FolderChanged from None
        if not compare.is_restart(here.record, there.record, self.path, self.repo):
            compare.check_same_history(here, there)
            if there.step > here.step:
                raise KitError(
                    f"it is at step {there.step}, ahead of this folder, so another machine is "
                    "training this run. Stop one of the two."
                )
        return head


def mirror_of(path: str | os.PathLike[str], repo: str, private: bool = True) -> Mirror:
    """Return one Mirror for all of a run's stages, so that an upload can outlast a stage."""
    return _shared(Path(path).absolute(), repo, private, (HfApi().endpoint, hub_token()))


@cache
def _shared(path: Path, repo: str, private: bool, login: tuple[str, str | None]) -> Mirror:
    return Mirror(path, repo, private)


def prepare(api: HfApi, repo: str, private: bool) -> None:
    """Make the repo, and check that the token may write it and that it is as private as asked."""

    def create() -> bool | None:
        api.create_repo(repo, private=private, exist_ok=True)
        api.auth_check(repo, write=True)
        return api.model_info(repo).private

    if not with_retries(f"mirror to {repo}", create) and private:
        raise KitError(
            f"{repo} is public, and a run holds prompts and replies from your data. Name another "
            "repo, make this one private, or set mirror_private=False."
        )


def _position(hashes: files.Hashes) -> str:
    step = files.last_step(hashes)
    return f"at step {step}" if step else "before GRPO"
