"""One step of GRPO, from drawing states to the gradient."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.config import Config
from kit.model import adapter
from kit.model.engine import Work
from kit.model.policy import LoraPolicy
from kit.rollout import State
from kit.train import exploration, ranks, update
from kit.train.arguments import groups_each
from kit.train.experience import Experience, Group, summarize
from kit.train.standardize import standardized
from kit.train.teachers import Teachers
from kit.train.trajectory import Trajectory
from kit.train.trl import Metrics, Trainer
from kit.types import Query, Reply, Retry, Sampling


@dataclass
class _Sampler:
    """The policy for one step. The work on its first prompts is kept for the update."""

    policy: LoraPolicy
    keep_graph: bool
    work: list[Work] = field(default_factory=list)

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        replies, work = self.policy.generate(queries, n, sampling, self.keep_graph)
        self.keep_graph = False
        self.work += [work] if work else []
        return replies


@dataclass
class GrpoStep:
    """`reference` has the adapter's starting weights, which any KL term holds the policy to."""

    policy: LoraPolicy
    config: Config
    experience: Experience
    reference: adapter.Weights
    teachers: Teachers
    search: exploration.Search = field(default_factory=exploration.Search)
    optimism: float = 0.0  # how strongly the exploration rule acts in the next step, from 0 to 1
    drawn: list[Group] = field(default_factory=list)  # in the last step

    def __call__(self, trainer: Trainer, placeholders: object = None) -> Metrics:
        """Take a step, up to its gradient. The trainer then clips that and steps AdamW."""
        policy, config, experience = self.policy, self.config, self.experience
        step, rewards = trainer.state.global_step + 1, experience.rubric.rewards
        # Swapping other weights in, for the reference or a teacher, would spoil a kept graph.
        swaps = config.beta or self.teachers.borrows_student(step)
        sampler = _Sampler(policy, keep_graph=not (swaps or config.gradient_checkpointing))
        logged: dict[str, list[float]] = defaultdict(list)

        played: list[Group] = []

        def play(states: Sequence[State], retry: Retry | None = None) -> list[Group]:
            episodes = experience.sample(sampler, states, (step, len(played)), retry)
            groups = experience.reward(states, episodes, **_reward_arguments(trainer, logged))
            played.extend(groups)
            return groups

        # 1. Draw states, sample a group of replies to each, and reward them. A group whose
        # rewards all tie teaches nothing, so another is drawn in its place, up to `redraws` times.
        groups: list[Group] = []
        recalled = 0
        self.drawn, missing = [], groups_each(config) * ranks.count()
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
        self.search.note_rewards(groups)
        if self.optimism:
            groups = self.search.retry(groups, play)
        groups = standardized(groups, rewards, config.scale_rewards != "none")
        groups = [exploration.optimistic(group, self.optimism) for group in groups]

        # 2. A reply's advantage is how far its reward is above its group's mean.
        trajectories = experience.trajectories(ranks.share(groups))
        batch = trainer.advantages(trajectories)
        taught = self.teachers.score(trajectories, step, config.temperature)
        copies = {i: [i] for i in range(len(trajectories))}
        if not config.beta:
            copies = update.distinct(trajectories, config.group_size, taught)
        counted = batch["completion_mask"].any(dim=1).tolist()  # not those masked as cut off
        order = [i for i in copies if counted[i]]
        pairs = [trajectories[i].pair for i in order]
        reference = []
        if config.beta:
            reference = policy.log_probs_with(self.reference, pairs, config.temperature)

        # 3. The loss raises the log-probability of each token in proportion to its advantage.
        # A teacher adds a term to each token's advantage.
        kls: dict[int, float] = {}
        terms: dict[int, Tensor] = {}

        def loss_of(some: slice, log_probs: Tensor) -> Tensor:
            advantages = torch.zeros_like(log_probs)
            for row, i, own in zip(advantages, order[some], log_probs.detach(), strict=True):
                row += batch["advantages"][copies[i]].sum()
                if i in taught:
                    terms[i] = torch.stack([t.term(own) for t in taught[i]]).sum(0) * len(copies[i])
                    row[: len(terms[i])] += terms[i]
            held_to = pad_sequence(reference[some], batch_first=True) if reference else None
            loss, kl = trainer.loss(batch, order[some], log_probs, advantages, held_to)
            kls.update(dict.fromkeys(order[some], kl / len(log_probs)))
            return loss

        # 4. Go back through the model, as many tokens at a time as memory holds.
        metrics = update.backward(policy, config, pairs, loss_of, config.temperature, sampler.work)

        metrics |= {name: fmean(values) for name, values in logged.items()}
        metrics["completions/count"] = recalled + sum(
            len(member.episode.turns) for group in played for member in group.members
        )
        metrics["groups/retried"] = len(played) - len(self.drawn)
        metrics["optimism"] = self.optimism
        if reference:
            metrics["kl"] = sum(kls.values()) / sum(sum(trajectories[i].mask) for i in order)
        if terms:
            metrics["teacher/term"] = _mean_term(terms, trajectories, copies)
        return metrics | summarize(self.drawn, rewards) | experience.curriculum.metrics()

    def _recall(self, states: Sequence[State], step: int) -> int:
        """Give the search more replies of the starting weights, and return how many."""
        before = len(self.search.recalled)
        with adapter.swapped(self.policy.model, self.reference):
            self.search.recall(self.experience.sample(self.policy, states, (step, -1)))
        return len(self.search.recalled) - before


def _reward_arguments(trainer: Trainer, logged: dict[str, list[float]]) -> dict[str, Any]:
    """What TRL gives a reward besides the samples. Extra columns have no table to go to."""
    return {
        "trainer_state": trainer.state,
        "log_metric": lambda name, value: logged[name].append(value),
        "log_extra": lambda column, values: None,
    }


def _mean_term(
    terms: dict[int, Tensor], trajectories: Sequence[Trajectory], copies: dict[int, list[int]]
) -> float:
    """Average the teachers' terms over the tokens that the policy wrote."""
    masks = {i: torch.tensor(trajectories[i].mask).bool() for i in terms}
    total = sum(float(term.cpu()[masks[i]].sum()) for i, term in terms.items())
    return total / sum(int(masks[i].sum()) * len(copies[i]) for i in terms)
