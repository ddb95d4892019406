"""Seeds and fingerprints, which are hashes of JSON values."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager


def seed_of(*parts: object) -> int:
    """Hash JSON values to a seed, so that neighbouring indices and splits share nothing."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8]) >> 1


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed `random` for a user's code, and put it back as it was afterwards."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


def fingerprint_of(*parts: object) -> str:
    """Hash JSON values to a short text, which is saved to tell later whether they have changed."""
    return f"{seed_of(*parts):x}"
