"""The first screen of either kind of Space: what was trained, and whether it worked."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

from kit.publishing.facts import STAGES, Facts, score_of
from kit.publishing.formatting import axis, render
from kit.publishing.space.labels import flag
from kit.publishing.space.replay import reply_of, saved_scorecards
from kit.types import Scorecard

_PLAIN = {
    "sft": "After examples",
    "grpo": "After rewards",
}  # these come before any term is explained


@dataclass(frozen=True)
class Attempt:
    """One stage's episode on the example, with the task's rating of its start and its end."""

    label: str
    episode: Mapping[str, Any]
    score: float
    start: Scorecard | None
    end: Scorecard | None
    flag: str

    @property
    def replies(self) -> str:
        return " → ".join(map(reply_of, self.episode["turns"]))


@dataclass(frozen=True)
class Example:
    """The first and the last stage on one problem. `improved` says that it was chosen as a gain."""

    attempts: list[Attempt]
    improved: bool


def first_screen(facts: Facts, links: Mapping[str, str]) -> str:
    """Return HTML that carries its own style. `links` has the buttons' labels, by element id."""
    bars = [*facts.stages, *facts.baselines]
    ends = [facts.scale.full or 0, *(max(bar.mean, 0) for bar in bars)]
    ends += [stage.mean for stage in facts.stages]
    # A baseline that does great harm would leave no room for the other bars, so it is cut short.
    lowest = -max(map(abs, ends)) / 2 or -math.inf
    ends += [max(bar.mean, lowest) for bar in facts.baselines]
    return render(
        "first_screen.html",
        facts=facts,
        stages=STAGES,
        plain=_PLAIN,
        example=example_of(facts),
        bars=bars,
        place=axis(ends),
        links=links,
    )


def example_of(facts: Facts) -> Example | None:
    """Choose a typical problem: among those that improved, but only if training clearly helped."""
    if not facts.episodes:
        return None
    names = list(facts.episodes)
    before, after = facts.episodes[names[0]], facts.episodes[names[-1]]
    gains = [score_of(new) - score_of(old) for old, new in zip(before, after, strict=False)]
    helped = facts.change is not None and facts.change.verdict == "better"
    improved = helped and max(gains) > 0
    usual_gain = median([gain for gain in facts.gains if gain > 0 or not improved] or gains)
    usual_score = median(facts.scores or map(score_of, after))
    index = min(
        (index for index, gain in enumerate(gains) if gain > 0 or not improved),
        key=lambda i: (abs(gains[i] - usual_gain), abs(score_of(after[i]) - usual_score)),
    )
    attempts = []
    for name in dict.fromkeys([names[0], names[-1]]):
        episode = facts.episodes[name][index]
        cards = saved_scorecards(facts, episode)
        label = STAGES[name] if name == "base" else "After training"
        label = _PLAIN[name] if name == "sft" != names[-1] else label
        flagged = flag(episode["turns"][-1]["reply"], facts.label_replies)
        attempts.append(Attempt(label, episode, score_of(episode), cards[0], cards[-1], flagged))
    return Example(attempts, improved)
