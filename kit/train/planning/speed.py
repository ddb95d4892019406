"""How long each part of a run takes on this machine, from a few timed passes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.model.tree import Pair, Tree, inputs_of
from kit.model.vision import pictures_of, plain
from kit.train.planning.survey import Survey
from kit.train.trajectory import trajectory_of
from kit.types import Episode, Task

# The cost of a token, as a share of its cost in training, which goes forward and back.
_READING, _WRITING = 0.45, 0.7
_SHORT = 24  # tokens
_SIDE_BY_SIDE = 64  # episodes in evaluation
FEWEST_TO_VALIDATE = 10  # problems


@dataclass(frozen=True)
class Lengths:
    """The tokens of a typical episode. What prompts or replies begin with in common is left out."""

    prompt: float
    reply: float
    longest: int  # a batch decodes until its longest reply ends
    pictures: float = 0.0

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Lengths:
        pairs = [trajectory_of(episode).pair for episode in episodes]
        prompts = {prompt for prompt, _ in pairs}
        written = (sum(len(turn.reply.ids) for turn in episode.turns) for episode in episodes)
        reply = fmean(len(reply) for _, reply in pairs)
        pictures = fmean(len(pictures_of(prompt)) for prompt in prompts)
        return cls(len(Tree().add(prompts)) / len(prompts), reply, max(written), pictures)

    @property
    def short(self) -> bool:
        return self.reply <= _SHORT

    def of_group(self, size: int) -> float:
        """Short replies often repeat or begin alike, and such tokens are computed once."""
        return self.reply * (math.sqrt(size) if self.short else size)


@dataclass(frozen=True)
class Speed:
    """Seconds for any update, a token in it, a round of decoding and one reply's rewards."""

    update: float
    token: float
    latency: float
    reward: float = 0.0
    pictures: float = 0.0  # to encode those of a prompt that is new

    def training(self, tokens: float) -> float:
        return self.update + self.token * tokens

    def sampling(self, lengths: Lengths, prompts: int, size: int = 1) -> float:
        tokens = prompts * (_READING * lengths.prompt + _WRITING * lengths.of_group(size))
        return self.latency * lengths.longest + self.token * tokens

    def grpo_step(self, lengths: Lengths, groups: int, size: int) -> float:
        """The update reuses the forward pass of sampling, so it only goes back."""
        tokens = groups * (lengths.prompt + lengths.of_group(size))
        drawing = self.sampling(lengths, groups, size) + self.reward * groups * size
        return drawing + self.training((1 - _READING) * tokens)

    def evaluation(self, task: Task, lengths: Lengths, episodes: int) -> float:
        """With credit by state, `lengths` are one turn's, and an episode may end early."""
        turns = math.sqrt(task.max_turns) if task.credit == "state" else 1
        full, rest = divmod(episodes, _SIDE_BY_SIDE)
        batches = [_SIDE_BY_SIDE] * full + [rest] * bool(rest)
        return turns * sum(self.sampling(lengths, batch) + self.reward * batch for batch in batches)


def speed_of(policy: LoraPolicy, seen: Survey, episodes: Sequence[Episode]) -> Speed:
    """Time updates on some of `episodes`. What they don't explain of the survey is latency."""
    most = min(policy.budget.tokens, 2048 if policy.loaded.hardware.gpu else 256)
    pairs: list[Pair] = []
    for episode in episodes:
        prompt, reply = trajectory_of(episode).pair
        pairs.append((tuple(plain(prompt[-most // 2 :])), reply[: most // 2]))
        if (tokens := len(Tree().add(map(inputs_of, pairs)))) >= most * 0.75:
            break
    # The first backward pass also allocates memory and compiles kernels.
    large = min(_timed_update(policy, pairs) for _ in range(2))
    small = min(_timed_update(policy, [(pairs[0][0][-2:], pairs[0][1][:1])]), 0.9 * large)
    token, lengths = (large - small) / tokens, Lengths.of(seen.episodes)
    explained = Speed(0, token, 0).sampling(lengths, len(seen.groups), len(seen.groups[0]))
    latency = max(seen.seconds - explained, 0.2 * seen.seconds) / lengths.longest
    vision = policy.renderer.vision
    looking = lengths.pictures * vision.seconds / max(vision.encoded, 1) if vision else 0.0
    return Speed(small, token, latency, seen.seconds_to_mark, looking)


def _timed_update(policy: LoraPolicy, pairs: Sequence[Pair]) -> float:
    # After a real update the engine has to merge new weights, so these are changed a little too.
    began = time.monotonic()
    weights = {name: w * (1 + began % 1e-2) for name, w in adapter.snapshot(policy.model).items()}
    with adapter.swapped(policy.model, weights):
        policy.scorer.gradient({pair: torch.tensor([[1.0, 0.0]] * len(pair[1])) for pair in pairs})
    return time.monotonic() - began


def steps_that_fit(wanted: int, seconds_each: float, allowed: float) -> int:
    return max(1, min(wanted, int(allowed / seconds_each))) if seconds_each else wanted


def problems_that_fit(
    count: int, fewest: int, seconds: Callable[[int], float], allowed: float
) -> int:
    """Halve a number of problems until there is time to play them."""
    while count > fewest and seconds(count) > allowed:
        count = max(fewest, count // 2)
    return count
