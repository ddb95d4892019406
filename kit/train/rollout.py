"""What a step of `kit.grpo` learns from. TRL calls this as its `rollout_func`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from kit import ranks
from kit.config import Config
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.rollout import State
from kit.train import exploration
from kit.train.experience import Experience, Group, summarize
from kit.train.imitation import with_true_replies
from kit.train.standardize import standardized
from kit.train.trajectory import Trajectory
from kit.types import Retry


@dataclass
class Rollout:
    """`start` has the adapter's weights as GRPO began, which the exploration rule draws on."""

    policy: LoraPolicy
    config: Config
    experience: Experience
    start: adapter.Weights
    search: exploration.Search = field(default_factory=exploration.Search)
    optimism: float = 0.0  # how strongly the exploration rule acts in the next step, from 0 to 1

    # These describe the last step.
    drawn: list[Group] = field(default_factory=list)
    trajectories: Sequence[Trajectory] = ()  # this process's share of the update
    metrics: dict[str, Any] = field(default_factory=dict)

    def __call__(self, slots: Sequence[str], trainer: Any) -> dict[str, Any]:
        """Return a rewarded reply for each slot of TRL's batch, a group after a group."""
        count = len(slots) // self.config.group_size * ranks.count()
        self.trajectories = rows = self.play(count, trainer)
        return {
            "prompt_ids": [list(row.prompt) for row in rows],
            "completion_ids": [list(row.completion) for row in rows],
            "env_mask": [list(row.mask) for row in rows],
            "total": [row.reward for row in rows],
            "logprobs": None,
        }

    def play(self, count: int, trainer: Any) -> list[Trajectory]:
        config, experience, step = self.config, self.experience, trainer.steps_taken + 1
        policy, rewards = self.policy.recorded_in(trainer.recording), experience.rubric.rewards
        logged: dict[str, list[float]] = defaultdict(list)
        for_rewards = {  # what TRL gives a reward besides the samples
            "trainer_state": trainer.state,
            "log_metric": lambda name, value: logged[name].append(value),
            "log_extra": lambda column, values: None,  # there is no table for it
        }
        played: list[Group] = []

        def play(states: Sequence[State], retry: Retry | None = None) -> list[Group]:
            episodes = experience.sample(policy, states, (step, len(played)), retry)
            groups = experience.reward(states, episodes, **for_rewards)
            played.extend(groups)
            return groups

        # 1. Draw states, sample a group of replies to each, and reward them. A group whose
        # rewards all tie teaches nothing, so another is drawn in its place, up to `redraws` times.
        groups: list[Group] = []
        self.drawn, missing, recalled = [], count, 0
        for _ in range(1 + config.redraws):
            states = experience.draw_states(missing)
            if self.optimism and self.search.needs_more and not played:
                recalled = self._recall(states, step)
            fresh = play(states)
            experience.observe(fresh)
            self.drawn += fresh
            groups = [group for group in groups if group.outcome == "used"] + fresh
            if not (missing := sum(group.outcome != "used" for group in fresh)):
                break

        # 2. The exploration rule samples again where a group is stuck, and favours a rare success.
        self.search.note_rewards(groups)
        if self.optimism:
            groups = self.search.retry(groups, play)
        if config.imitation:
            groups, imitated = with_true_replies(groups, self.policy, experience, **for_rewards)
            logged["groups/imitated"].append(imitated)
        groups = standardized(groups, rewards, config.scale_rewards != "none")
        groups = [exploration.optimistic(group, self.optimism) for group in groups]

        replies = sum(len(member.episode.turns) for group in played for member in group.members)
        self.metrics = {
            **{name: fmean(values) for name, values in logged.items()},
            "completions/count": recalled + replies,
            "groups/retried": len(played) - len(self.drawn),
            "optimism": self.optimism,
            **summarize(self.drawn, rewards),
            **experience.curriculum.metrics(),
        }
        return experience.trajectories(ranks.share(groups))

    def _recall(self, states: Sequence[State], step: int) -> int:
        """Give the search more replies of the starting weights, and return how many."""
        before = len(self.search.recalled)
        with adapter.swapped(self.policy.model, self.start):
            self.search.recall(self.experience.sample(self.policy, states, (step, -1)))
        return len(self.search.recalled) - before
