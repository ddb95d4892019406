"""Explain a failed call to the Hub, and try it again if waiting can help."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import httpx
from huggingface_hub import get_session
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from kit.types import KitError

T = TypeVar("T")

TRIES = 5
# All in seconds.
FIRST_WAIT = 1.0
LONGEST_WAIT = 60.0
PATIENCE = 180.0  # the longest that a user is kept waiting for another try
READ_TIMEOUT = 120.0

HOW_TO_SIGN_IN = (
    "Make a token with write access at https://huggingface.co/settings/tokens. In Colab, save it "
    "as the secret HF_TOKEN; elsewhere, set HF_TOKEN or run `hf auth login`."
)
_BILLING = "https://huggingface.co/settings/billing"
_FIXES = {
    401: HOW_TO_SIGN_IN,
    402: f"Add credit at {_BILLING}.",
    403: "Check that the owner is you or your organisation, and that the token may do this. For a "
    f"paid service, such as Jobs, also check your plan and credit at {_BILLING}.",
    404: "Check the name, and that the token may see it.",
    429: "Wait a few minutes.",
}
_HubError = httpx.HTTPStatusError | HfHubHTTPError | httpx.TransportError | OfflineModeIsEnabled


def _hub_error(error: BaseException | None) -> BaseException | None:
    """Find the Hub's error, which the client or the kit may have wrapped in another."""
    while error is not None and not isinstance(error, _HubError):
        error = error.__cause__
    return error


def _response(error: BaseException | None) -> httpx.Response | None:
    return getattr(_hub_error(error), "response", None)


def status_of(error: BaseException) -> int | None:
    return getattr(_response(error), "status_code", None)


def explain(error: BaseException) -> str:
    """Give the cause of a failure, and its fix if one is known."""
    cause, response = _hub_error(error), _response(error)
    if isinstance(error, KitError):
        return str(error)
    if isinstance(cause, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it."
    if cause is None:
        return f"{type(error).__name__}: {error}"
    if response is None:
        return "the Hub can't be reached. Check the connection."
    status = response.status_code
    said = response.headers.get("X-Error-Message", response.reason_phrase).rstrip(".")
    fix = "Try again later." if status >= 500 else _FIXES.get(status, "")
    return f"the Hub answered {status} ({said}). {fix}".strip()


@contextmanager
def explained(purpose: str) -> Iterator[None]:
    """Turn a failed call to the Hub into a KitError that starts "Can't <purpose>"."""
    try:
        yield
    except Exception as error:
        if isinstance(error, KitError) or _hub_error(error) is None:
            raise
        raise KitError(f"Can't {purpose}: {explain(error)}") from error


def can_retry(error: BaseException) -> bool:
    """Say whether a failure may pass by itself."""
    cause, status = _hub_error(error), status_of(error)
    if cause is None:  # large files go through another library, which has errors of its own
        return isinstance(error, Exception) and not isinstance(error, KitError)
    if status is None:
        return not isinstance(cause, OfflineModeIsEnabled)
    return status >= 500 or status in (408, 409, 412, 429)


def back_off(state: RetryCallState) -> float:
    """Wait twice as long after each failure, or longer if the Hub asks for that."""
    wait = wait_exponential(FIRST_WAIT, LONGEST_WAIT)(state)
    response = _response(state.outcome.exception() if state.outcome else None)
    if response is None:
        return wait
    limit, asked = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After")
    if limit and not limit.remaining:
        return max(wait, limit.reset_in_seconds)
    return max(wait, int(asked)) if asked and asked.isdigit() else wait


def set_timeout() -> None:
    """The Hub client waits forever on a dead connection unless it is given a limit."""
    if get_session().timeout.read is None:
        get_session().timeout = httpx.Timeout(READ_TIMEOUT)


def with_retries(purpose: str, call: Callable[[], T]) -> T:
    """Make a call that the user waits for. `purpose` completes "Can't ..." if it fails."""

    def report(state: RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            warn(f"trying again in {state.upcoming_sleep:.0f} s to {purpose}: {explain(error)}")

    retrying = Retrying(
        retry=retry_if_exception(lambda error: _hub_error(error) is not None and can_retry(error)),
        wait=back_off,
        stop=lambda state: state.attempt_number >= TRIES or state.upcoming_sleep > PATIENCE,
        before=lambda _: set_timeout(),
        before_sleep=report,
        reraise=True,
    )
    with explained(purpose):
        return retrying(call)


def warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr, flush=True)
