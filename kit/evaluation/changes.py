"""Which held-out problems one policy fixed or broke, compared with another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from textwrap import wrap

from kit.evaluation.results import Evaluation
from kit.evaluation.scale import is_pass_or_fail
from kit.evaluation.text import paid, printable
from kit.pictures import SHOWN
from kit.templating import render, shortened

_COLUMN = 46  # two of these fit a terminal that is 100 characters wide
_LONGEST = 400  # characters of a text that are shown
_NOT_SAVED = "(not saved)"


@dataclass(frozen=True)
class Change:
    """One problem, counted from 1, and each policy's reply and score. Turns are a line each."""

    number: int
    question: str
    answer: str
    before: str
    after: str
    score_before: float
    score_after: float
    picture: str | None = field(default=None, repr=False)  # of the question, as SVG
    rewards_before: Mapping[str, float | None] = field(default_factory=dict)
    rewards_after: Mapping[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Changes:
    """Every problem that was `fixed` and that `broke`. Printing shows the first `limit` of each."""

    before: str
    after: str
    fixed: Sequence[Change]
    broke: Sequence[Change]
    unchanged: int
    pass_or_fail: bool
    limit: int | None

    @property
    def _groups(self) -> dict[str, Sequence[Change]]:
        gained, lost = ("fixed", "broke") if self.pass_or_fail else ("improved", "worsened")
        return {gained: self.fixed, lost: self.broke}

    @property
    def summary(self) -> str:
        gained, lost = (f"{verb} {len(some)}" for verb, some in self._groups.items())
        total = len(self.fixed) + len(self.broke) + self.unchanged
        return f"Compared with {self.before}, {self.after} {gained} and {lost} of {total} problems."

    def _sections(self) -> dict[str, Sequence[Change]]:
        sections = {}
        for verb, some in self._groups.items():
            if shown := some[: self.limit]:
                part = f"the first {len(shown)} of " * (len(shown) < len(some))
                sections[f"{verb.capitalize()}: {part}{len(some)}"] = shown
        return sections

    def _side_by_side(self, change: Change) -> list[str]:
        lines = _wrapped(f"Problem {change.number}. {change.question}", 2 * _COLUMN)
        if change.answer:
            lines += _wrapped(f"Expected: {change.answer}", 2 * _COLUMN)
        left = [f"{self.before} ({change.score_before:.3g})", *_wrapped(change.before, _COLUMN)]
        right = [f"{self.after} ({change.score_after:.3g})", *_wrapped(change.after, _COLUMN)]
        left += _wrapped(paid(change.rewards_before), _COLUMN)
        right += _wrapped(paid(change.rewards_after), _COLUMN)
        pairs = zip_longest(left, right, fillvalue="")
        return lines + [f"  {a:<{_COLUMN}} | {b}".rstrip() for a, b in pairs]

    @property
    def details(self) -> str:
        lines = []
        for title, some in self._sections().items():
            lines += ["", title]
            lines += [line for change in some for line in ("", *self._side_by_side(change))]
        return "\n".join(lines).lstrip()

    def __repr__(self) -> str:
        return f"{self.summary}\n\n{self.details}".rstrip()

    def _repr_html_(self) -> str:
        values = {"changes": self, "sections": self._sections(), "longest": _LONGEST, "paid": paid}
        return printable(render("evaluation/templates/changes.html", **values))


def _wrapped(text: str, width: int) -> list[str]:
    paragraphs = printable(shortened(text, _LONGEST)).splitlines()
    return [line for paragraph in paragraphs for line in wrap(paragraph, width)]


def _replies(result: Evaluation, place: int) -> str:
    if place >= len(result.episodes):
        return _NOT_SAVED
    return "\n".join(turn["reply"] for turn in result.episodes[place]["turns"])


def changes_between(
    policies: Mapping[str, Evaluation], before: str, after: str, limit: int | None
) -> Changes:
    """Sort the problems by how they moved, with the largest moves first.

    Where the score is a total of rewards and some replies succeed, success is what counts, so
    that a side reward doesn't make a wrong reply look fixed.
    """
    old, new = policies[before], policies[after]
    saved = max(old.episodes, new.episodes, key=len)

    def change(place: int) -> Change:
        episode = saved[place] if place < len(saved) else {}
        prompt = episode["turns"][0]["prompt"] if episode else ""
        return Change(
            place + 1,
            episode.get("question") or prompt,
            episode.get("answer") or "",
            _replies(old, place),
            _replies(new, place),
            old.scores[place],
            new.scores[place],
            episode.get("picture") if SHOWN in prompt else None,
            *(next(iter(r.episodes[place:]), {}).get("rewards", {}) for r in (old, new)),
        )

    known = old.successes and new.successes and any([*old.successes, *new.successes])
    by_success = bool(known) and new.score_name.startswith("reward")
    marks = [result.successes if by_success else result.scores for result in (old, new)]
    # Rounding keeps sums that differ only in their order from counting as changes.
    gains = [round(b - a, 9) for a, b in zip(*marks, strict=True)]
    order = sorted(range(len(gains)), key=lambda place: -abs(gains[place]))
    fixed = [change(place) for place in order if gains[place] > 0]
    broke = [change(place) for place in order if gains[place] < 0]
    pass_or_fail = by_success or is_pass_or_fail(old, new)
    return Changes(before, after, fixed, broke, gains.count(0), pass_or_fail, limit)
