"""A run's rewards: what each pays, their total, the held-out score, and what counts as success."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kit.rewards.outage import score_patiently
from kit.rewards.scoring import as_rewards
from kit.rollout import samples_of
from kit.tasks.mixture import Mixture, parts_of
from kit.types import Episode, KitError, Reward, Sample, Task


@dataclass(frozen=True)
class Mark:
    """What a reply or an episode earned: a `total`, and each reward's score before its weight.

    The total is None if it couldn't be scored, and `success` is None if nothing can tell.
    """

    total: float | None
    scores: Mapping[str, float | None]
    success: bool | None
    turns: Sequence[Mapping[str, float | None]] = ()  # their `scores`, if each was marked alone


class Rubric:
    """How a task is marked, given the `rewards` that it is trained with (by default its own).

    The held-out score is the task's own, unless the user's rewards weigh at least as much as the
    task's and so `replace` it. In a mixture, each part is decided by itself.
    """

    def __init__(self, task: Task, rewards: Sequence[Reward] = ()) -> None:
        self.task = task
        self.rewards = as_rewards(rewards or task.rewards) if rewards or task.rewards else []
        self.own = as_rewards(task.own_rewards) if task.own_rewards else []
        self._replaced = {
            name
            for name, part in parts_of(task).items()
            if _outweigh([reward for reward in self.rewards if reward.task in ("", name)], part)
        }
        self.replaces = bool(self._replaced)
        # A built-in check that the user chose knows what is right better than the task's own does.
        own = [reward.function for reward in self.own]
        chosen = (r.function for r in self.rewards if r.weight > 0 and r.function not in own)
        self._checks = [f for f in chosen if self.replaces and hasattr(f, "checks_answer")]
        # Evaluation reports every reward. Those that only shape replies have no weight there.
        self.reported = self.rewards if self.replaces else _beside(self.own, self.rewards)

    @property
    def deciding(self) -> list[Reward]:
        """The rewards that the held-out score and success depend on."""
        count = len(self.rewards if self.replaces else self.own)
        return [r for i, r in enumerate(self.reported) if i < count or r.success is not None]

    @property
    def name(self) -> str:
        """The name of the held-out score."""
        if not self.replaces:
            return self.task.score_name
        terms = [
            reward.name if reward.weight == 1 else f"{reward.weight:g} × {reward.name}"
            for reward in self.rewards
            if reward.weight
        ]
        return f"reward ({' + '.join(terms)})"

    def mark(self, samples: Sequence[Sample], **for_rewards: Any) -> list[Mark]:
        """Mark replies for training. One whose judgement failed gets no total."""
        return self._mark(self.rewards, samples, False, for_rewards)

    def grade(self, episodes: Sequence[Episode], in_full: bool = True) -> list[Mark]:
        """Mark episodes by the held-out score, or raise if a judgement is missing.

        Unless `in_full`, only the totals are wanted, so no reward is called that they don't need.
        """
        own = [None if self._is_replaced(e) else self.task.score(e) for e in episodes]
        if None in own:
            self._require_rewards()
        needed = [reward for reward in self.reported if reward.weight and None in own]
        paid = self._paid(self.reported if in_full else needed, episodes)
        return [m if x is None else replace(m, total=x) for m, x in zip(paid, own, strict=True)]

    def paid(self, episodes: Sequence[Episode]) -> list[float | None]:
        """Return the total of the held-out rewards, whether or not the task has a score."""
        self._require_rewards()
        return [mark.total for mark in self._paid(self.deciding, episodes)]

    def _require_rewards(self) -> None:
        if not any(reward.weight for reward in self.reported):
            raise KitError(
                f"{self.task.name} has no answers or rewards to score replies by. Pass yours, as "
                "in kit.evaluate(..., rewards=[my_reward]) or --reward FILE.py:FUNCTION."
            )

    def _paid(self, rewards: Sequence[Reward], episodes: Sequence[Episode]) -> list[Mark]:
        """Sum each episode's marks. Where each turn is marked alone, no success is the whole's."""
        if not rewards:
            return [Mark(None, {}, None)] * len(episodes)
        samples = [samples_of(self.task, episode) for episode in episodes]
        marks = iter(self._mark(rewards, [one for some in samples for one in some], True, {}))
        whole = marks_whole_episodes(self.task)
        return [
            Mark(
                _sum([turn.total for turn in turns]),
                {name: _sum([turn.scores[name] for turn in turns]) for name in turns[0].scores},
                turns[0].success if whole else None,
                () if whole else [turn.scores for turn in turns],
            )
            for turns in ([next(marks) for _ in some] for some in samples)
        ]

    def _mark(
        self,
        rewards: Sequence[Reward],
        samples: Sequence[Sample],
        complete: bool,
        for_rewards: Mapping[str, Any],
    ) -> list[Mark]:
        scores = score_patiently(rewards, samples, complete, for_rewards)
        successes = [self._success(rewards, s, scores.of(i)) for i, s in enumerate(samples)]
        # An environment may mention `solved` only when it is true.
        pairs = list(zip(samples, successes, strict=True))
        telling = {self._part(s.columns) for s, known in pairs if known and "solved" in s.columns}
        successes = [bool(x) if self._part(s.columns) in telling else x for s, x in pairs]
        return [Mark(scores.totals[i], scores.of(i), x) for i, x in enumerate(successes)]

    def _success(
        self, rewards: Sequence[Reward], sample: Sample, scores: Mapping[str, float | None]
    ) -> bool | None:
        """Go by what the user declared, or else by the environment or a check of the answer."""
        applying = [reward for reward in rewards if reward.task in ("", sample.columns.get("task"))]
        given = [(r, score) for r in applying if (score := scores[r.name]) is not None]
        if any(reward.success is not None for reward in applying):
            reached = [score >= r.success for r, score in given if r.success is not None]
            return all(reached) if reached else None
        checks = [score >= 1 for reward, score in given if reward.function in self._checks]
        if checks and "solved" not in sample.columns:
            return any(checks)
        solved = self.task.solved(sample, scores)
        return None if solved is None else bool(solved)

    def _part(self, columns: Mapping[str, Any]) -> str:
        return str(columns["task"]) if isinstance(self.task, Mixture) else ""

    def _is_replaced(self, episode: Episode) -> bool:
        return self._part(episode.problem.data) in self._replaced


def marks_whole_episodes(task: Task) -> bool:
    """Say whether an episode gets one mark, and not one for each of several turns."""
    return task.credit == "episode" or task.max_turns == 1


def _outweigh(rewards: Sequence[Reward], task: Task) -> bool:
    """Say whether the user's rewards weigh at least as much as those that are the task's own."""
    own = [reward.function for reward in task.own_rewards]
    users = sum(abs(reward.weight) for reward in rewards if reward.function not in own)
    return 0 < users >= sum(abs(reward.weight) for reward in rewards if reward.function in own)


def _beside(own: Sequence[Reward], given: Sequence[Reward]) -> list[Reward]:
    """Return a task's own rewards, and after them the other given ones, with no weight."""
    rewards = list(own)
    for reward in given:
        known = [(other.function, other.task) for other in own]
        if (reward.function, reward.task) in known:
            place = known.index((reward.function, reward.task))
            rewards[place] = replace(own[place], success=reward.success)
        else:
            rewards.append(replace(reward, weight=0))
    return as_rewards(rewards) if rewards else []


def _sum(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
