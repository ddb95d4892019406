"""Find the Hub token, and recognise any key, so that none is saved, logged or uploaded."""

from __future__ import annotations

import importlib
import os
import re
import sys
from contextlib import suppress
from typing import Any

REMOVED = "[token removed]"
SHORTEST = 8  # a shorter value would also match ordinary words

# The keys of Hugging Face, OpenAI, Groq, GitHub and Google. A short one must have a digit in it,
# so that a name such as "sk-learn-regression-example" isn't taken for a key.
API_KEY = re.compile(
    r"\b(?:hf_oauth_[\w.-]{30,}|hf_[A-Za-z0-9]{30,}"
    r"|(?:sk-|gsk_|gh[pousr]_|AIza)(?:[\w-]{32,}|(?=[\w-]*\d)[\w-]{20,}))"
)
# The places in an address or a header where a key of any shape is put.
_LOGIN = r"(?<=://)[^/\s]+(?=@)|(?<=[?&])\w*(?:key|token)=[^&\s]+|(?<=Bearer )(?=\S*[\d_-])\S+"
_NAME = re.compile(
    r"(?i)(^|[_-])(api_?key|key|token|secret|password|passwd|auth|authorization|credentials?)$"
)
_from_colab: set[str] = set()


def hub_token() -> str | None:
    """Return the Hugging Face token, from HF_TOKEN, `hf auth login` or Colab's secrets.

    huggingface_hub asks Colab once and remembers the answer, so it misses a secret that is added
    or corrected later. This asks again, and puts the answer where every library will find it.
    """
    from huggingface_hub import constants, get_token

    variable = os.environ.get("HF_TOKEN", "")
    set_by_user = variable not in {"", *_from_colab} or os.path.isfile(constants.HF_TOKEN_PATH)
    if "google.colab" in sys.modules and not set_by_user:
        colab = importlib.import_module("google.colab.userdata")
        with suppress(Exception):  # there is no such secret, no access to it, or no browser tab
            os.environ["HF_TOKEN"] = token = colab.get("HF_TOKEN").strip()
            _from_colab.add(token)
    return get_token()


def is_secret_name(name: str) -> bool:
    """Say whether a variable with this name, such as OPENAI_API_KEY, usually holds a secret."""
    return bool(_NAME.search(name))


def has_secret(text: str) -> bool:
    """Say whether text holds an API key, or the value of a secret environment variable."""
    return bool(re.search(_known_secrets(), text))


def redact(value: Any, replacement: str = REMOVED) -> Any:
    """Replace the secrets and logins in text, or in all the text within lists and dicts."""
    pattern = re.compile(f"{_known_secrets()}|{_LOGIN}")

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {clean(key): clean(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [clean(inner) for inner in item]
        return pattern.sub(lambda _: replacement, item) if isinstance(item, str) else item

    return clean(value)


def _known_secrets() -> str:
    values = [value for name, value in os.environ.items() if is_secret_name(name)]
    longest_first = sorted((v for v in values if len(v) >= SHORTEST), key=len, reverse=True)
    return "|".join([*map(re.escape, longest_first), API_KEY.pattern])
