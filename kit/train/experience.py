"""What a step learns from: groups of episodes, their rewards, and their summary for the logs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

from kit import ranks
from kit.config import Config
from kit.curriculum import Curriculum, Outcome
from kit.rollout import State, branch, pictures_of, samples_of, shown_text
from kit.rubric import Rubric
from kit.seeds import seed_of
from kit.train.trajectory import Trajectory, trajectory_of
from kit.types import Episode, Policy, Retry, Reward, Task


def beats(reward: float, other: float) -> bool:
    """Say whether a reward is higher than another by more than rounding, as in 0.1 + 0.2 > 0.3."""
    return reward > other and not math.isclose(reward, other, rel_tol=1e-14)


@dataclass(frozen=True)
class Scored:
    episode: Episode
    reward: float | None
    scores: Mapping[str, float | None]
    success: bool | None


@dataclass(frozen=True)
class Group:
    state: State
    members: Sequence[Scored]

    @property
    def success(self) -> float | None:
        """The share of the members that succeeded, or None if that isn't known."""
        known = [member.success for member in self.members if member.success is not None]
        return fmean(known) if known else None

    @property
    def rewards(self) -> list[float]:
        """The rewards of the members that have one. The others are left out of the update."""
        return [member.reward for member in self.members if member.reward is not None]

    def repaid(self, pay: Callable[[float], float]) -> Group:
        """Return the group with each reward put through `pay`."""
        members = (
            m if m.reward is None else replace(m, reward=pay(m.reward)) for m in self.members
        )
        return replace(self, members=list(members))

    @property
    def outcome(self) -> Outcome:
        if self.rewards and beats(max(self.rewards), min(self.rewards)):
            return "used"
        if self.success is None:
            return "tied"
        return "solved" if self.success > 0.5 else "dead"

    @property
    def mistake(self) -> str | None:
        """A reply that fell short and didn't end the episode."""
        best = max(self.rewards, default=0.0)

        def fell_short(member: Scored) -> bool:
            if member.success is None:
                return member.reward is not None and beats(best, member.reward)
            return not member.success

        turns = (member.episode.turns[0] for member in self.members if fell_short(member))
        return next((turn.reply.text for turn in turns if not turn.step.done), None)


class Experience:
    """Every process draws the same states, plays its share of them and learns all outcomes."""

    def __init__(self, rubric: Rubric, config: Config) -> None:
        self.task, self.rubric, self.config = rubric.task, rubric, config
        self.curriculum = Curriculum(self.task, config)

    def draw_states(self, count: int) -> list[State]:
        return [State(*drawn) for drawn in self.curriculum.draw(count)]

    def sample(
        self,
        policy: Policy,
        states: Sequence[State],
        when: tuple[int, int],
        retry: Retry | None = None,
    ) -> list[list[Episode]]:
        """Play a group of episodes from each state, the same however many processes there are."""
        task, config = self.task, self.config
        sampling = replace(config.sampling(task), retry=retry)
        seed = seed_of("rollout", config.seed, *when, 0)

        def play(places: Sequence[int]) -> list[list[Episode]]:
            own = [states[place] for place in places]
            return branch(policy, task, own, config.group_size, sampling, seed, places)

        return ranks.distribute(range(len(states)), play)

    def reward(
        self, states: Sequence[State], episodes: Sequence[list[Episode]], **for_rewards: Any
    ) -> list[Group]:
        task, n = self.task, len(episodes[0])

        def scored(groups: Sequence[list[Episode]]) -> list[list[Scored]]:
            flat = [episode for group in groups for episode in group]
            samples = [samples_of(task, episode)[0] for episode in flat]
            marks = self.rubric.mark(samples, **for_rewards)
            members = [
                Scored(episode, mark.total, mark.scores, mark.success)
                for episode, mark in zip(flat, marks, strict=True)
            ]
            return [members[start : start + n] for start in range(0, len(members), n)]

        return list(map(Group, states, ranks.distribute(episodes, scored)))

    def observe(self, groups: Sequence[Group]) -> None:
        """Tell the curriculum how each group went."""
        for g in groups:
            self.curriculum.record(
                g.state.problem, g.state.lead_in, g.outcome, g.success, g.mistake
            )

    def trajectories(self, groups: Sequence[Group]) -> list[Trajectory]:
        """Return what the update learns from, a group after a group."""
        return [trajectory_of(m.episode, m.reward) for group in groups for m in group.members]


def summarize(groups: Sequence[Group], rewards: Sequence[Reward]) -> dict[str, float]:
    """Sum up every group that a step drew, so that redrawing doesn't bias the curve."""
    members = [member for group in groups for member in group.members]
    turns = [turn for member in members for turn in member.episode.turns]
    totals = [member.reward for member in members if member.reward is not None]
    outcomes: Counter[str] = Counter(group.outcome for group in groups)
    verbs = Counter(verb for turn in turns if (verb := turn.step.info.get("verb")))
    series: dict[str, Sequence[float | None]] = {
        "reward": totals,
        **{f"rewards/{r.name}/mean": [m.scores[r.name] for m in members] for r in rewards},
        "success": [member.success for member in members],
        "frac_reward_zero_std": [group.outcome != "used" for group in groups],
        "completions/mean_length": [len(turn.reply.ids) for turn in turns],
        "completions/clipped_ratio": [turn.reply.truncated for turn in turns],
        "entropy": [turn.reply.entropy for turn in turns],
    }
    known = {key: [x for x in values if x is not None] for key, values in series.items()}
    kinds = ["used", *["solved", "dead"] * bool(known["success"])]
    kinds += ["tied"] * any(group.success is None for group in groups)
    return {
        **{key: fmean(values) for key, values in known.items() if values},
        **{
            key.removesuffix("mean") + "unscored": len(members) - len(values)
            for key, values in known.items()
            if key.startswith("rewards/") and len(values) < len(members)
        },
        "reward_std": stdev(totals) if len(totals) > 1 else 0.0,
        **{f"groups/{kind}": outcomes[kind] for kind in kinds},
        "completions/tokens": sum(len(turn.reply.ids) for turn in turns),
        **{f"verbs/{verb}": count / verbs.total() for verb, count in sorted(verbs.items())},
    }


def examples(task: Task, groups: Sequence[Group], step: int) -> list[dict[str, Any]]:
    """Return a step's best and worst replies, as rows of samples.jsonl."""
    scored = [(g.state, m) for g in groups for m in g.members if m.reward is not None]
    scored.sort(key=lambda pair: pair[1].reward or 0.0)
    return [
        {
            "step": step,
            "kind": kind,
            "prompt": shown_text(member.episode.turns[-1].prompt),
            "reply": member.episode.turns[-1].reply.text,
            "reward": member.reward,
            "scores": member.scores,
            "picture": next(
                filter(None, pictures_of(task, state, member.episode.turns)[::-1]), None
            ),
        }
        for kind, (state, member) in zip(("best", "worst"), scored[-1:] + scored[:1], strict=False)
    ]
