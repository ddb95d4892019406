"""What a few of the model's own replies, and the rewards' view of the true ones, show."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from kit.config import Config
from kit.curriculum import Curriculum
from kit.model.policy import LoraPolicy
from kit.progress import FractionalBar
from kit.rollout import State, branch, samples_of
from kit.rubric import Rubric
from kit.seeds import seed_of
from kit.types import Episode, Reply, Reward, Task

_PROMPTS, _REPLIES = 8, 4
_NON_ANSWER = Reply("I'm sorry, but I don't know what to say to that.")


@dataclass(frozen=True)
class Survey:
    """`right` counts the successes, and is None if success is unknown."""

    groups: Sequence[Sequence[Episode]]
    seconds: float  # to sample them, once their pictures were encoded
    seconds_to_mark: float  # for each
    right: int | None
    rewards_differ: bool  # within some group, which is all that GRPO can learn from

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]

    @property
    def replies(self) -> list[Reply]:
        return [turn.reply for episode in self.episodes for turn in episode.turns]

    @property
    def success(self) -> float | None:
        return None if self.right is None else self.right / len(self.episodes)

    @property
    def cut_off(self) -> float:
        return fmean(reply.truncated for reply in self.replies)

    @property
    def valid(self) -> float | None:
        """The share of replies that follow the format, if the environment says."""
        infos = [turn.step.info for episode in self.episodes for turn in episode.turns]
        known = [bool(info["valid"]) for info in infos if "valid" in info]
        return fmean(known) if known else None


def survey(policy: LoraPolicy, task: Task, rewards: Sequence[Reward], config: Config) -> Survey:
    """Sample small groups on training problems. It is never more work than one GRPO step."""
    seed, n = seed_of("survey", config.seed), min(_REPLIES, config.group_size)
    curriculum = Curriculum(task, replace(config, seed=seed, curriculum="uniform", states=0))
    count = min(_PROMPTS, config.groups * config.group_size // n)
    states, began = [State(*drawn) for drawn in curriculum.draw(count)], time.monotonic()
    vision = policy.renderer.vision
    looking = vision.seconds if vision else 0.0
    turns = task.max_turns if task.credit == "episode" else 1
    with FractionalBar(desc="Planning", total=count * n, unit="reply", delay=1) as bar:
        sampling = replace(config.sampling(task), progress=lambda done: bar.advance(done / turns))
        groups = branch(policy, task, states, n, sampling, seed)
    seconds, episodes = time.monotonic() - began, [e for group in groups for e in group]
    began += seconds
    seconds -= vision.seconds - looking if vision else 0.0
    if not rewards:
        return Survey(groups, seconds, 0.0, None, False)
    marks = Rubric(task, rewards).mark([samples_of(task, episode)[0] for episode in episodes])
    to_mark = (time.monotonic() - began) / len(episodes)
    totals = [mark.total for mark in marks]
    differ = any(len(set(totals[i : i + n]) - {None}) > 1 for i in range(0, len(totals), n))
    known = [mark.success for mark in marks if mark.success is not None]
    return Survey(groups, seconds, to_mark, sum(known) if known else None, differ)


def only_check_answers(task: Task, rewards: Sequence[Reward]) -> bool:
    """Whether the rewards are known to want nothing that a true reply lacks."""
    own = [reward.function for reward in Rubric(task).own]
    functions = (reward.function for reward in rewards if reward.weight)
    return all(f in own or hasattr(f, "checks_answer") for f in functions)


def rewards_want(task: Task, rewards: Sequence[Reward], shown: Sequence[Episode]) -> bool:
    """Whether the user's rewards pay for a table's answers as replies.

    They don't if the answers are targets to reach, lack a format, or only describe their rows.
    """
    rubric = Rubric(task, rewards)
    if not rewards or task.demonstrates == "moves" or not rubric.replaces:
        return True
    true = [samples_of(task, episode)[-1] for episode in shown[:_PROMPTS]]
    if task.demonstrates == "labels":  # each label is tried on the row before, too
        others = [replace(true[i - 1], reply=sample.reply) for i, sample in enumerate(true)]
    else:
        others = [replace(sample, reply=_NON_ANSWER) for sample in true]
    pairs = zip(rubric.mark(true), rubric.mark(others), strict=True)
    return any(a.total is not None and (b.total is None or a.total > b.total) for a, b in pairs)
