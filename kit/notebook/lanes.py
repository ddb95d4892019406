"""The playground's state: one problem, played side by side by policies and by hand."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kit.notebook.views import STAGES
from kit.rewards.scoring import score
from kit.rollout import State, messages_of, next_query, samples_of, started, take_turn, text_of
from kit.runs import stages
from kit.runs.folder import Run, existing
from kit.tasks.layout.env import LayoutEnv
from kit.types import (
    Episode,
    KitError,
    Policy,
    Problem,
    Query,
    Reply,
    Sampling,
    Task,
    Turn,
    seed_of,
)


@dataclass(frozen=True)
class Lane:
    """One player's episode so far. The lane with no policy is the user's."""

    name: str
    problem: Problem
    policy: Policy | None = None
    turns: tuple[Turn, ...] = ()

    @property
    def state(self) -> State:
        return State(self.problem, tuple(turn.reply.text for turn in self.turns))


@dataclass(frozen=True)
class _Stage:
    """One loaded model, standing in for a stage of a run."""

    model: Any
    run: Run
    name: str

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        with self.model.stage(self.run, self.name):
            return list(self.model.sample(queries, n, sampling))


def players(
    task: Task, policy: Policy | Mapping[str, Policy] | None, run: str | os.PathLike[str] | None
) -> Mapping[str, Policy]:
    """Return who plays beside the user: a run's stages, the policies given, or the baselines."""
    if run is not None:
        if not hasattr(policy, "stage"):
            raise KitError("To play a run's stages, also pass its model: kit.load_model(...).")
        run = existing(run)
        if (trained := run.info.get("task", {}).get("name", task.name)) != task.name:
            raise KitError(f"{run.path} trained on {trained}, not {task.name}. Load that task.")
        reached = [name for name in STAGES if name == "base" or stages.reached(run.path, name)]
        return {STAGES[name]: _Stage(policy, run, name) for name in reached}
    if policy is None:
        return task.baselines()
    named = policy if isinstance(policy, Mapping) else {"Model": policy}
    if not all(hasattr(player, "sample") for player in named.values()):
        raise KitError("`policy` must be a model from kit.load_model, or a dict of policies.")
    return named


def is_over(task: Task, lane: Lane) -> bool:
    return bool(lane.turns) and (lane.turns[-1].step.done or len(lane.turns) >= task.max_turns)


def advance(task: Task, lane: Lane, sampling: Sampling, typed: str = "") -> Lane:
    """Play one turn: the policy's reply, or what the user typed."""
    if is_over(task, lane):
        return lane
    with started(task, lane.state) as env:
        query = next_query(task, env, lane.turns, seed_of(lane.problem.seed, len(lane.turns)))
        reply = lane.policy.sample([query], 1, sampling)[0][0] if lane.policy else Reply(typed)
        return replace(lane, turns=(*lane.turns, take_turn(env, query, reply)))


def describe(task: Task, lane: Lane) -> dict[str, Any]:
    """Return what the lane's card shows."""
    done = is_over(task, lane)
    with started(task, lane.state) as env:
        prompt = "" if done else text_of(messages_of(env))
        picture = task.picture(env)
    return {
        "name": lane.name,
        "done": done,
        "prompt": prompt,
        "first_prompt": text_of(lane.turns[0].prompt) if lane.turns else prompt,
        "picture": picture,
        "score": _score(task, Episode(lane.problem, lane.turns)) if lane.turns else None,
        "turns": [
            {"reply": turn.reply.text, "reward": turn.step.reward, "info": turn.step.info}
            for turn in lane.turns
        ],
        "layout": _layout(env) if isinstance(env, LayoutEnv) else None,
    }


def _score(task: Task, episode: Episode) -> float:
    own = task.score(episode)
    if own is not None:
        return own
    return sum(total or 0.0 for total in score(task.rewards, samples_of(task, episode)).totals)


def _layout(env: LayoutEnv) -> dict[str, Any]:
    return {
        "quality": env.report.quality,
        "metrics": env.report.metrics,
        "note": env.note,
        "refusal": env.refusal,
        "edits_left": env.edits_left,
        "page": env.page,
    }
