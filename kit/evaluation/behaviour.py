"""Tells whether a task or a reward was edited, by what it does with a few fixed replies.

An edit can hide in any module or object that a reward uses, so reading its code is never enough.
The replies (probes) and their scores are saved, and are scored again when the run goes on. A trait
that varies with no edit, such as a random score or a counter, becomes None and is never compared.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from kit.rewards.hashes import hashes, is_users, judges_of
from kit.rewards.scoring import as_rewards, score
from kit.rollout import State, next_query, play, samples_of, started, take_turn
from kit.runs.changes import differing
from kit.runs.record import Behaviour, Probe, Traits
from kit.seeds import fingerprint_of, seeded
from kit.tasks.mixture import parts_of
from kit.tasks.tools import ToolTask
from kit.types import Episode, Reply, Reward, Sampling, Scripted, Task, Turn

MOST_PROBES = 20
_REPEATS = 3
_FIRST_REPLIES = (
    "7",
    "Yes.",
    "<think>First add 2 and 3.</think>\n<answer>5</answer>",
    "Let me think it over, one step at a time. " * 12 + "The answer is 42.",
)
_TASK_METHODS = ("problem", "start", "prompt", "step", "score")


def observe(task: Task, rewards: Sequence[Reward], earlier: Behaviour | None = None) -> Behaviour:
    """See what a task and its rewards do now, on the `earlier` probes if there are any."""
    if earlier is None or not earlier.probes:
        earlier = Behaviour(probes=_first_probes(task))
    seen = _observe_once(task, rewards, earlier)
    known = {name: earlier.rewards.get(name) for name in seen.rewards}
    if (seen.task, seen.rewards) != (earlier.task, known):
        for _ in range(_REPEATS - 1):
            seen = _mark_varying(_observe_once(task, rewards, seen), seen)
    if rewards:
        return seen
    # What is known of the rewards stays, except for scores that they gave on another task.
    stale = {"scores"} if differing(earlier.task, seen.task) else set()
    kept = {
        name: {key: trait for key, trait in traits.items() if key not in stale}
        for name, traits in earlier.rewards.items()
    }
    return seen.model_copy(update={"rewards": kept})


def extend(
    task: Task, rewards: Sequence[Reward], earlier: Behaviour, probes: Sequence[Probe]
) -> Behaviour:
    """Add a policy's real replies to the probes.

    Nothing has been edited since `earlier`, so a trait that differs now is one that varies.
    """
    every = [*earlier.probes, *(probe for probe in probes if probe not in earlier.probes)]
    longer = earlier.model_copy(update={"probes": every[:MOST_PROBES]})
    return _mark_varying(observe(task, rewards, longer), earlier)


def signature(task: Task, rewards: Sequence[Reward], seen: Behaviour | None = None) -> str:
    """Return a hash that is equal where a task and its rewards behave alike."""
    seen = seen or observe(task, rewards)
    weights = [(float(reward.weight), reward.task) for reward in rewards]
    return fingerprint_of(task.fingerprint, seen.task, seen.rewards, weights)


def replay(task: Task, probe: Probe) -> Episode:
    """Play a probe's replies. Their bytes stand in for token ids."""
    problem = task.problem(probe.split, probe.level, probe.index)
    turns: list[Turn] = []
    with started(task, State(problem)) as env:
        for text in probe.replies:
            reply = Reply(text, tuple(text.encode()))
            turns.append(take_turn(env, next_query(task, env, turns, 0), reply))
            if turns[-1].step.done:
                break
    return Episode(problem, tuple(turns))


def digest(value: object) -> str:
    return fingerprint_of(json.dumps(value, default=lambda other: type(other).__name__))


def _first_probes(task: Task) -> list[Probe]:
    """Return replies of several shapes, and the task's own demonstration of a good episode."""
    size = task.size("train") or len(_FIRST_REPLIES)
    probes = [Probe(index=i % size, replies=[text]) for i, text in enumerate(_FIRST_REPLIES)]
    expert = Scripted(lambda env, rng: task.demonstrate(env, rng, True) or "")
    with _seeded_and_silent():
        problems = [task.problem("train", 0, index % size) for index in range(2)]
        for index, episode in enumerate(play(expert, task, problems, Sampling())):
            probes.append(Probe(index=index % size, replies=[t.reply.text for t in episode.turns]))
    return probes


@contextmanager
def _seeded_and_silent() -> Iterator[None]:
    """Run the user's code with `random` seeded. Its errors are left for training to report."""
    with seeded(0), suppress(Exception):
        yield


def _observe_once(task: Task, rewards: Sequence[Reward], earlier: Behaviour) -> Behaviour:
    of_task: Traits = {}
    for name, part in parts_of(task).items():
        for method in _TASK_METHODS:
            if is_users(function := getattr(type(part), method, None)):
                of_task |= {f"{name}.{method}, {k}": v for k, v in hashes(function).items()}
        for tool, function in part.toolbox.functions.items() if isinstance(part, ToolTask) else ():
            of_task |= {f"{name}.{tool}, {k}": v for k, v in hashes(function).items()}
    episodes = []
    with _seeded_and_silent():
        episodes = [replay(task, probe) for probe in earlier.probes]
        of_task["problems"] = [digest(episode.problem.data) for episode in episodes]
        of_task["prompts"] = [digest([turn.prompt for turn in e.turns]) for e in episodes]
        of_task["paid"] = [float(sum(turn.step.reward for turn in e.turns)) for e in episodes]
        of_task["scores"] = [s if (s := task.score(e)) is None else float(s) for e in episodes]

    of_rewards: dict[str, Traits] = {}
    for reward in as_rewards(rewards) if rewards else ():
        varying = _varying(earlier.rewards.get(reward.name, {}))
        traits: Traits = {**hashes(reward.function), **varying}
        if judges_of(reward.function):  # a judgement costs money, and may differ tomorrow
            traits["scores"] = None
        if episodes and "scores" not in traits:
            with _seeded_and_silent():
                samples = [sample for episode in episodes for sample in samples_of(task, episode)]
                traits["scores"] = [*score([reward], samples).components[reward.name]]
        of_rewards[reward.name] = traits
    of_task |= _varying(earlier.task)
    return Behaviour(probes=earlier.probes, task=of_task, rewards=of_rewards)


def _varying(traits: Traits) -> Traits:
    return {name: None for name, trait in traits.items() if trait is None}


def _mark_varying(seen: Behaviour, other: Behaviour) -> Behaviour:
    """Set to None each trait that differs between two observations of the same code."""

    def marked(traits: Traits, others: Traits) -> Traits:
        return traits | dict.fromkeys(sorted(differing(traits, others)))

    rewards = {name: marked(t, other.rewards.get(name, {})) for name, t in seen.rewards.items()}
    return Behaviour(probes=seen.probes, task=marked(seen.task, other.task), rewards=rewards)
