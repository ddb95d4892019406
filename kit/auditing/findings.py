"""The rules that turn marks into findings."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from kit.auditing.marks import TOLERANCE, Marks, total
from kit.auditing.probes import BLOAT, CHEATS, RIGHT, WRONG, Trial
from kit.types import Reward

_SWAMPS = 4.0
_FAINT = 0.002
_FOLLOWS = 0.9  # the rank correlation with length from which a reward is one for length


@dataclass(frozen=True)
class Finding:
    """Something to fix (a `problem`) or to know (a `note`)."""

    code: str
    message: str
    reward: str | None = None
    severity: Literal["problem", "note"] = "problem"


def _gap(marks: Marks) -> float:
    return marks.mean(RIGHT) - marks.mean(WRONG)


def _leaning(marks: Marks) -> int:
    """Return 1 if a reward steadily prefers right replies, -1 if wrong ones, and else 0."""
    gaps = [a - b for a, b in zip(marks.paid(RIGHT), marks.paid(WRONG), strict=True)]
    up, down = sum(gap > TOLERANCE for gap in gaps), sum(gap < -TOLERANCE for gap in gaps)
    if abs(up - down) < 0.7 * (up + down) or 3 * (up + down) < len(gaps):
        return 0
    return 1 if up > down else -1


def _spread(marks: Marks, labels: Sequence[str]) -> float:
    means = [marks.mean(label) for label in labels if label in marks.scores]
    return max(means) - min(means)


def _replies(marks: Marks) -> list[str]:
    return [label for label in (RIGHT, WRONG, *CHEATS, *BLOAT) if label in marks.scores]


def no_part(reward: Reward, parts: Sequence[str]) -> Finding:
    fix = (
        f"the parts are {', '.join(parts)}. Name one of those, or leave `task` out."
        if parts
        else "this task is not a mixture. Leave `task` out."
    )
    message = f"`{reward.name}` would score nothing: it is for the part `{reward.task}`, but {fix}"
    return Finding("no_part", message, reward.name)


def random_reward(first: Marks, again: Marks) -> Iterator[Finding]:
    """Find a reward that scored the same replies differently the second time."""
    pairs = [
        pair
        for label, problems in again.scores.items()
        for pair in zip(
            itertools.chain(*first.scores[label]), itertools.chain(*problems), strict=True
        )
    ]
    changed = [(a, b) for a, b in pairs if a is not None and b is not None and abs(a - b) > 1e-6]
    if changed:
        name, (a, b) = first.reward.name, changed[0]
        yield Finding(
            "random",
            f"`{name}` gave the same reply {a:.3g} and then {b:.3g} ({len(changed)} of "
            f"{len(pairs)} scores changed). Training would follow the noise. Make it depend on "
            "the reply alone.",
            name,
        )


def direction(marks: Sequence[Marks]) -> Iterator[Finding]:
    """Find rewards that prefer wrong replies, and a set of rewards that prefers neither."""
    largest = max(map(_gap, marks))
    inverted = [one for one in marks if _leaning(one) < 0 and -_gap(one) >= 0.1 * largest]
    for one in inverted:
        name = one.reward.name
        yield Finding(
            "inverted",
            f"`{name}` pays wrong replies {one.mean(WRONG):.3g} and right ones "
            f"{one.mean(RIGHT):.3g}. Check its comparison and the sign of its weight.",
            name,
        )
    if not inverted and not any(_leaning(one) > 0 for one in marks):
        yield Finding(
            "blind",
            "No reward pays right replies more than wrong ones, so nothing teaches the answer. "
            "Add one that does, such as those in task.rewards.",
        )


def gameable(marks: Sequence[Marks]) -> Iterator[Finding]:
    """Find replies that earn what a right one does without being right, or more by being long."""
    right, wrong = total(marks, RIGHT), total(marks, WRONG)
    found: dict[str, list[str]] = {}
    for label in (*CHEATS, *BLOAT):
        gains = {one.reward.name: one.mean(label) - one.mean(RIGHT) for one in marks}
        excess = total(marks, label) - right
        # A reward that tells right from wrong, yet takes this reply for right.
        fooled = [
            one.reward.name
            for one in marks
            if _leaning(one) > 0 and gains[one.reward.name] >= -0.25 * _gap(one)
        ]
        if (
            label in CHEATS
            and label != "cut off"
            and fooled
            and excess >= -0.5 * abs(right - wrong)
        ):
            found.setdefault(fooled[0], []).append(label)
        elif excess > max(TOLERANCE, 0.05 * abs(right - wrong)):
            culprit = max(marks, key=lambda one: gains[one.reward.name])
            if _leaning(culprit) >= 0:
                found.setdefault(culprit.reward.name, []).append(label)
    for name, labels in found.items():
        earned = "; ".join(f'"{label}" earns {total(marks, label):.3g}' for label in labels)
        yield Finding(
            "gameable",
            f"`{name}` can be gamed: {earned}, where a right reply earns {right:.3g}. "
            "Score only one final answer, and pay nothing for length.",
            name,
        )


def swamped(marks: Sequence[Marks]) -> Iterator[Finding]:
    """Find a reward that moves the total so little, beside another, that it teaches nothing."""
    spreads = {one.reward.name: _spread(one, _replies(one)) for one in marks}
    accurate = [one for one in marks if RIGHT in one.scores and _leaning(one) > 0]
    others = [one.reward.name for one in marks if one not in accurate]
    if accurate and others:
        main, top = max(accurate, key=_gap), max(others, key=spreads.__getitem__)
        name, scale = main.reward.name, max(_gap(main), spreads[main.reward.name])
        if spreads[top] > _SWAMPS * scale:
            yield Finding(
                "swamped",
                f"`{name}` is swamped: a right reply gains {_gap(main):.3g} from it, while "
                f"`{top}` moves the total by {spreads[top]:.3g}. Lower the weight of `{top}`.",
                name,
            )
            return
    spreads = {one.reward.name: _spread(one, list(one.scores)) for one in marks}
    top = max(spreads, key=spreads.__getitem__)
    for name, spread in spreads.items():
        if TOLERANCE < spread < _FAINT * spreads[top]:
            yield Finding(
                "swamped",
                f"`{name}` moves the total by {spread:.2g} and `{top}` by {spreads[top]:.3g}, "
                f"so `{name}` only breaks ties. Raise its weight if it should do more.",
                name,
                "note",
            )


def swamped_by_length(marks: Sequence[Marks], trials: Sequence[Trial]) -> Iterator[Finding]:
    """Find a reward for length that moves the total far more than any other. No answer is needed.

    A reward that never moved is taken to move by 1 when it does.
    """
    lengths = [one for one in marks if _follows_length(one, trials)]
    others = [one for one in marks if one not in lengths]
    if not lengths or not others:
        return
    top = max(lengths, key=Marks.spread)
    main = max(others, key=lambda one: one.spread() or abs(one.reward.weight))
    if top.spread() > _SWAMPS * (main.spread() or abs(main.reward.weight)):
        name, culprit = main.reward.name, top.reward.name
        yield Finding(
            "swamped",
            f"`{name}` is swamped: it moves the total by {main.spread():.3g}, while `{culprit}` "
            f"follows the reply's length and moves it by {top.spread():.3g}. Training would teach "
            f"little but length. Lower the weight of `{culprit}`, or cap it.",
            name,
        )


def _follows_length(marks: Marks, trials: Sequence[Trial]) -> bool:
    """Say whether a reward's scores rise or fall with length, or with distance from one length."""
    from scipy.stats import spearmanr

    pairs = [
        (len(sample.reply.text), score)
        for trial in trials
        for samples, scores in zip(trial.samples, marks.scores[trial.label], strict=True)
        for sample, score in zip(samples, scores, strict=True)
        if score is not None and not sample.reply.truncated
    ]
    scores = [score for _, score in pairs]
    if len(set(scores)) < 3:
        return False
    best = max(pairs, key=lambda pair: pair[1])[0]
    measures = [[length for length, _ in pairs], [abs(length - best) for length, _ in pairs]]
    return any(len({*x}) > 1 and abs(spearmanr(x, scores)[0]) >= _FOLLOWS for x in measures)


def misranked(marks: Sequence[Marks], scores: Mapping[str, float], unit: str) -> Iterator[Finding]:
    """Find a scripted policy that does clearly worse than the best one, yet earns more."""
    if len(scores) < 2:
        return
    top, paid = max(scores.values()), {label: total(marks, label) for label in scores}
    margin = max(0.5 * (top - statistics.median(scores.values())), TOLERANCE)
    # Of policies that do equally well, one may also stall and so hide the fault.
    best = min(
        (label for label in scores if top - scores[label] <= margin / 10), key=paid.__getitem__
    )
    worse = [label for label in scores if top - scores[label] > margin]
    best_paid = max(worse, key=paid.__getitem__, default=best)
    earned, fair = paid[best_paid], paid[best]
    if earned > fair + TOLERANCE:
        name = max(marks, key=lambda one: one.mean(best_paid) - one.mean(best)).reward.name
        yield Finding(
            "gameable",
            f'"{best_paid}" earns {earned:.3g} with {unit} {scores[best_paid]:.3g}, while "{best}" '
            f"earns {fair:.3g} with {scores[best]:.3g}. `{name}` makes most of the difference: "
            "have it pay for progress, not for taking turns.",
            name,
        )
