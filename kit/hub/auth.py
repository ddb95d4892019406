"""The Hub token. It is checked before any work, and never printed or saved."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from kit.hub.errors import HOW_TO_SIGN_IN, explained
from kit.secrets import hub_token
from kit.types import KitError


@dataclass(frozen=True)
class Account:
    """A signed-in user, and a client that carries the token."""

    name: str
    api: HfApi = field(repr=False)

    def repo_id(self, repo: str) -> str:
        """Return `owner/name`. A bare name belongs to this user."""
        check_name(repo)
        return repo if "/" in repo else f"{self.name}/{repo}"


def sign_in(purpose: str) -> Account:
    """Check that the token can write. `purpose` completes "A token is needed to ..."."""
    token = hub_token()
    if token is None:
        problem = f"A Hugging Face token is needed to {purpose}, and none is set."
    elif not (token.isascii() and token.isprintable()):
        problem = "The Hugging Face token has characters that no token has."
    else:
        api = _client(HfApi().endpoint, token)
        with explained(purpose):
            user = api.whoami(cache=True)
        if user.get("auth", {}).get("accessToken", {}).get("role") != "read":
            return Account(user["name"], api)
        problem = f"The Hugging Face token can only read, so it can't {purpose}."
    raise KitError(f"{problem} {HOW_TO_SIGN_IN}")


@cache
def _client(endpoint: str, token: str) -> HfApi:
    """The Hub limits whoami strictly, so one client, which remembers the answer, is shared."""
    return HfApi(endpoint, token)


def check_name(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except ValueError:
        raise KitError(
            f"{repo!r} isn't a Hub repo name. Write `name` or `owner/name`, with only letters, "
            "digits, -, _ and dots."
        ) from None
