"""Rewards for free text: likeness to a reference, repetition and length."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence

from kit.messages import answer_of
from kit.rewards.answers import references
from kit.rewards.extract import final_answer, normalise
from kit.rewards.formats import made_by
from kit.types import KitError

# Scripts without spaces (Thai to Khmer, kana, Han) count by the character. Long words are split,
# so that "hahahaha..." repeats too.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]{{1,12}}|\S")


def _grams(items: Sequence[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(items[start:] for start in range(n)), strict=False))


def similarity(completion: str, answer: object) -> float | None:
    """Return the F1 of character 1- to 4-grams, from 0 to 1. It needs no spaces between words."""

    def letters(text: str) -> str:
        found = final_answer(text) if "<answer>" in text or answer_of(text) != text else None
        return normalise(found[0] if found else text).replace(" ", "")

    def f1(reference: str) -> float:
        sizes = range(1, min(4, len(reference)) + 1)
        pairs = [(_grams(reply, n), _grams(reference, n)) for n in sizes]
        return statistics.fmean(2 * (a & b).total() / (a.total() + b.total()) for a, b in pairs)

    reply = letters(completion)
    return max(map(f1, filter(None, map(letters, references(answer)))), default=None)


def repetition(completion: str) -> float:
    """Return minus the share of word trigrams that came earlier in the reply, from 0 to -1."""
    grams = _grams(_WORD.findall(completion.casefold()), 3)
    return len(grams) / grams.total() - 1 if grams else 0.0


def overlong(limit: int, buffer: int | None = None) -> Callable[..., float]:
    """Return DAPO's soft penalty: 0 until `limit - buffer` tokens, then down to -1 at `limit`."""
    span = max(1, limit // 5) if buffer is None else buffer
    if not 0 < span <= limit:
        raise KitError(f"overlong needs 0 < buffer <= limit, not limit={limit}, buffer={span}.")

    def overlong(completion_ids: Sequence[int], truncated: bool = False) -> float:
        return (
            -1.0 if truncated else max(-1.0, min(0.0, (limit - span - len(completion_ids)) / span))
        )

    return made_by(overlong, limit, span)
