"""The players of the playground: the user and some policies, each with an episode of its own."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kit.notebook.views import STAGES
from kit.restore import at_stage
from kit.rewards.scoring import score
from kit.rollout import (
    State,
    messages_of,
    next_query,
    picture_of,
    samples_of,
    shown_text,
    started,
    take_turn,
)
from kit.runs import stages
from kit.runs.folder import Run, existing
from kit.seeds import seed_of
from kit.types import Episode, KitError, Policy, Problem, Query, Reply, Sampling, Task, Turn


@dataclass(frozen=True)
class Player:
    """One player and the turns it has taken. The player with no policy is the user."""

    name: str
    task: Task
    problem: Problem
    policy: Policy | None = None
    turns: tuple[Turn, ...] = ()

    @property
    def state(self) -> State:
        return State(self.problem, tuple(turn.reply.text for turn in self.turns))

    @property
    def done(self) -> bool:
        return len(self.turns) >= self.task.max_turns or any(t.step.done for t in self.turns)

    def after_turn(self, sampling: Sampling, typed: str = "") -> Player:
        """Play one turn, with the policy's reply or with what the user typed."""
        if self.done:
            return self
        with started(self.task, self.state) as env:
            seed = seed_of(self.problem.seed, len(self.turns))
            query = next_query(self.task, env, self.turns, seed)
            reply = self.policy.sample([query], 1, sampling)[0][0] if self.policy else Reply(typed)
            return replace(self, turns=(*self.turns, take_turn(env, query, reply)))

    def menu(self) -> Mapping[str, Sequence[str]]:
        with started(self.task, self.state) as env:
            return self.task.reply_menu(env)

    def card(self) -> dict[str, Any]:
        """Return what the playground shows of this player."""
        with started(self.task, self.state) as env:
            prompt = "" if self.done else shown_text(messages_of(env))
            return {
                "name": self.name,
                "done": self.done,
                "prompt": prompt,
                "first_prompt": shown_text(self.turns[0].prompt) if self.turns else prompt,
                "picture": self.task.picture(env) if self.done else picture_of(self.task, env),
                "scorecard": self.task.scorecard(env),
                "score": self._score() if self.turns else None,
                "turns": [
                    {"reply": turn.reply.text, "reward": turn.step.reward, "info": turn.step.info}
                    for turn in self.turns
                ],
            }

    def _score(self) -> float:
        episode = Episode(self.problem, self.turns)
        if (own := self.task.score(episode)) is not None:
            return own
        totals = score(self.task.rewards, samples_of(self.task, episode)).totals
        return sum(total or 0.0 for total in totals)


@dataclass(frozen=True)
class _Stage:
    """A policy that samples from a loaded model with the weights of one stage of a run."""

    model: Any
    run: Run
    name: str

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        with at_stage(self.model, self.run, self.name):
            return list(self.model.sample(queries, n, sampling))


def opponents(
    task: Task, policy: Policy | Mapping[str, Policy] | None, run: str | os.PathLike[str] | None
) -> Mapping[str, Policy]:
    """Return who plays beside the user: a run's stages, the policies given, or the baselines."""
    if run is not None:
        if not hasattr(policy, "model"):
            raise KitError("To play a run's stages, also pass its model: kit.load_model(...).")
        run = existing(run)
        trained = run.record.task
        same_data = task.fingerprint and task.fingerprint == trained.fingerprint  # a renamed file
        if trained.name not in ("", task.name) and not same_data:
            raise KitError(
                f"{run.path} was trained on {trained.name}, not {task.name}. Load that task."
            )
        reached = [name for name in STAGES if name == "base" or stages.reached(run.path, name)]
        return {STAGES[name]: _Stage(policy, run, name) for name in reached}
    if policy is None:
        return task.baselines()
    named = policy if isinstance(policy, Mapping) else {"Model": policy}
    if not all(hasattr(player, "sample") for player in named.values()):
        raise KitError("`policy` must be a model from kit.load_model, or a dict of policies.")
    return named
