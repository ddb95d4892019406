"""What an evaluation found, and how a run's saved results are read."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import comb
from statistics import fmean
from typing import Any

from kit.evaluation.aids import aids_of
from kit.evaluation.intervals import Interval, interval
from kit.evaluation.text import with_interval
from kit.runs.checkpoints import state_of
from kit.runs.folder import Run
from kit.runs.stages import reached, result_is_current
from kit.types import KitError


@dataclass(frozen=True)
class Evaluation:
    """One policy's score on each problem. `problems` names the set, to check pairs by.

    Results of one `series` differ only in how many problems they have, or in their reply limit.
    A problem that no reward gave a score is left out, and `unscored` has its place in the set.
    """

    scores: Sequence[float]
    problems: str = ""
    score_name: str = "score"
    valid_rate: float | None = None
    verbs: Mapping[str, float] = field(default_factory=dict)
    truncated: float | None = None
    n: int = 1
    successes: Sequence[bool] = ()  # on each problem, if success is known
    rewards: Mapping[str, float] = field(default_factory=dict)  # each one's unweighted mean
    unscored: Sequence[int] = ()
    passes: Sequence[int] = ()  # how many of each problem's `n` samples succeeded, if that is known
    task_score: Mapping[str, float] = field(default_factory=dict)  # if rewards took its place
    confusions: Sequence[Mapping[str, Any]] = ()
    series: str = ""
    # These are saved apart from the rest, or not at all.
    best_of: Evaluation | None = None
    episodes: Sequence[Mapping[str, Any]] = field(default=(), compare=False)
    aids: Sequence[str] = field(default=(), compare=False)
    possible: Collection[float] = field(default=(), compare=False)  # the scores of other policies

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    @property
    def interval(self) -> Interval:
        return interval(self.scores, self.possible)

    @property
    def pass_at_k(self) -> dict[int, float]:
        """The chance that at least one of k sampled replies passes, for each k that is known.

        This is the unbiased estimator: the share of the subsets of k samples that hold a pass.
        """
        if self.best_of:
            return self.best_of.pass_at_k
        return {
            k: fmean(1 - comb(self.n - passed, k) / comb(self.n, k) for passed in self.passes)
            for k in range(1, self.n + 1)
            if self.passes
        }

    @property
    def only_reply(self) -> str | None:
        """The reply that it gave to every problem, if it never gave another."""
        replies = {turn["reply"] for episode in self.episodes for turn in episode["turns"]}
        return replies.pop() if len(replies) == 1 else None

    @property
    def places(self) -> list[int]:
        """The place in the set of each problem that has a score."""
        unscored = set(self.unscored)
        return [i for i in range(len(self.scores) + len(unscored)) if i not in unscored]

    def only(self, places: Collection[int]) -> Evaluation:
        """Keep the problems at some places in the set."""
        kept = [i for i, place in enumerate(self.places) if place in places]
        if len(kept) == len(self.scores):
            return self
        unscored = [place for place in range(max(places)) if place not in places]
        return replace(self.picked(kept), unscored=unscored, series=self.series)

    def picked(self, kept: Sequence[int]) -> Evaluation:
        """Keep some of the scores, and drop the summaries that their episodes can't give."""
        episodes = [self.episodes[i] for i in kept if i < len(self.episodes)]
        whole = episodes if len(episodes) == len(kept) else []
        cut = [turn.get("truncated") for episode in whole for turn in episode["turns"]]
        return Evaluation(
            [self.scores[i] for i in kept],
            self.problems,
            self.score_name,
            truncated=None if not cut or None in cut else fmean(cut),
            successes=[self.successes[i] for i in kept if self.successes],
            rewards=means([episode.get("rewards", {}) for episode in whole]),
            episodes=episodes,
            aids=self.aids,
        )

    def to_json(self) -> dict[str, Any]:
        apart = ("best_of", "episodes", "aids", "possible")
        kept = {key: value for key, value in vars(self).items() if key not in apart and value != ()}
        if self.passes:
            kept["pass_at_k"] = {str(k): chance for k, chance in self.pass_at_k.items()}
        return {**self.interval, **kept, "scores": list(self.scores)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], best_of: Evaluation | None = None) -> Evaluation:
        known = {key: saved[key] for key in cls.__dataclass_fields__ if key in saved}
        return cls(**known, best_of=best_of)

    def __repr__(self) -> str:
        text = f"{self.score_name} {with_interval(self.interval)} on {len(self.scores)} problems"
        if self.unscored:
            text += f"; no reward scored {len(self.unscored)} more"
        if self.valid_rate is not None:
            text += f"; {self.valid_rate:.0%} of replies valid"
        if best := self.best_of:
            text += f"; best of {best.n}: {with_interval(best.interval)}"
        return text


def means(rows: Sequence[Mapping[str, float | None]]) -> dict[str, float]:
    """Return each name's mean over the rows in which it has a value."""
    known: dict[str, list[float]] = {name: [] for row in rows for name in row}
    for name, values in known.items():
        values += [value for row in rows if (value := row.get(name)) is not None]
    return {name: fmean(values) for name, values in known.items() if values}


def side_by_side(results: Mapping[str, Evaluation]) -> dict[str, Evaluation]:
    """Tell results on the same problems which scores are possible there."""
    possible = {score for result in results.values() for score in result.scores}
    return {
        name: replace(
            result,
            possible=possible,
            best_of=result.best_of and replace(result.best_of, possible=possible),
        )
        for name, result in results.items()
    }


def paired(results: Mapping[str, Evaluation]) -> dict[str, Evaluation]:
    """Keep the problems that every result has a score for."""
    if not results:
        return {}
    if not (shared := set.intersection(*({*result.places} for result in results.values()))):
        raise KitError(
            f"No problem has a score in each of {', '.join(results)}, so they can't be compared. "
            "Have a reward return a low score, and not None, for a bad reply."
        )
    return side_by_side({name: result.only(shared) for name, result in results.items()})


def read_policies(saved: Mapping[str, Any]) -> dict[str, Evaluation]:
    best = {name: Evaluation.from_json(entry) for name, entry in saved.get("best_of", {}).items()}
    policies = saved.get("policies", {})
    return side_by_side({k: Evaluation.from_json(v, best.get(k)) for k, v in policies.items()})


def _kept(run: Run) -> list[str]:
    """Say so if the result holds the weights of an earlier step than the last."""
    state = state_of(run.path / "adapter") if result_is_current(run.path) else {}
    if (step := state.get("step", 0)) >= state.get("last_step", 0):
        return []
    weights = f"of step {step}" if step else "from before GRPO"
    return [f"After {state['last_step']} steps, it kept the weights {weights} as its best."]


def saved_results(run: Run, split: str = "test") -> dict[str, Evaluation]:
    """Read a run's results, with their episodes and the aids that each stage had."""
    record, warm = run.record, reached(run.path, "sft")
    aids = {"sft": aids_of(record, warm, grpo=False), "grpo": aids_of(record, warm) + _kept(run)}
    return {
        name: replace(
            result,
            episodes=run.episodes(name) if split == "test" else (),
            aids=aids.get(name, ()),
        )
        for name, result in read_policies(run.evaluations(split)).items()
    }
