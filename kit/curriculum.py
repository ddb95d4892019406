"""Chooses what to train on. Each choice follows from the seed and a snapshot, so runs resume."""

from __future__ import annotations

import random
from collections.abc import Mapping
from statistics import fmean
from typing import Any, Literal

from kit.config import Config
from kit.seeds import seed_of
from kit.types import KitError, Problem, Task

Outcome = Literal["used", "solved", "dead", "tied"]  # the last where success is unknown
Key = tuple[int, int, tuple[str, ...]]  # level, index, lead-in

WINDOW = 16  # groups over which a level's success is measured
MOVE_UP, MOVE_DOWN = 0.5, 0.1
BELOW, ABOVE = 0.3, 0.15  # shares of new problems from easier levels, and from the next one
REVISIT = {"mistake": 0.15, "used": 0.25, "tied": 0.05}  # shares of all draws
MEMORY = {"mistake": 64, "used": 128, "tied": 512}
WARM = 8  # a shorter memory is revisited less, so that its few states aren't drilled
TRIES = 4  # new problems to draw, at most, in search of one that isn't known to tie


class Curriculum:
    """Draws training states, and learns from how their groups turned out.

    `uniform` deals the levels in turn and each level's problems in shuffled epochs. `adaptive`
    also moves between levels, returns to states that gave signal and rests those that tied.
    It moves by success, so where that is unknown it deals the levels in turn too.
    """

    def __init__(self, task: Task, config: Config) -> None:
        self._task = task
        self._seed = config.seed
        self._adaptive = config.curriculum == "adaptive"
        self._levels = config.levels_of(task)
        self._states = config.states
        self._size = task.size("train")
        if self._size == 0:
            raise KitError(f"The task `{task.name}` has no training problems. Give it more rows.")
        if 0 < config.states < self._levels:
            raise KitError(
                f"A pool of {config.states} states can't cover {self._levels} levels. "
                "Raise `states`, or lower `levels`."
            )
        self._draws = 0
        self._level = 0
        self._unrated = False  # whether any group's success has been unknown
        self._dealt = [0] * self._levels
        self._success: list[list[float]] = [[] for _ in range(self._levels)]
        self._memory: dict[str, list[Key]] = {kind: [] for kind in MEMORY}

    def draw(self, count: int) -> list[tuple[Problem, tuple[str, ...]]]:
        """Return training problems, each with the replies that lead to the state to train on."""
        keys: list[Key] = []
        for _ in range(count):
            rng = random.Random(seed_of("draw", self._seed, self._draws))
            self._draws += 1
            keys.append(self._revisit(rng, keys) or self._fresh(rng, keys))
        return [(self._task.problem("train", level, i), lead_in) for level, i, lead_in in keys]

    def draw_hard(self, count: int) -> list[tuple[Problem, tuple[str, ...]]]:
        """Like `draw`, but each level comes twice as often as the one below, evenly spread."""
        # A count's lowest set bit is 1 half of the time, 2 a quarter of the time, and so on.
        places = (i % (2**self._levels - 1) + 1 for i in range(count))
        keys = [self._deal(self._levels - (place & -place).bit_length()) for place in places]
        return [(self._task.problem("train", level, i), lead_in) for level, i, lead_in in keys]

    def record(
        self,
        problem: Problem,
        lead_in: tuple[str, ...],
        outcome: Outcome,
        success: float | None,
        mistake: str | None = None,
    ) -> None:
        """Note how a group did: the share that succeeded, and one reply that failed."""
        level, index = problem.level, problem.index
        if success is None:
            self._unrated = True
        else:
            self._success[level] = [*self._success[level], float(success)][-WINDOW:]
        turns_left = len(lead_in) + 1 < self._task.max_turns
        if mistake is not None and self._task.credit == "state" and turns_left:
            self._remember("mistake", (level, index, (*lead_in, mistake)))
        if self._adaptive:
            self._remember("used" if outcome == "used" else "tied", (level, index, tuple(lead_in)))
            self._move()

    def metrics(self) -> dict[str, float]:
        """Return the level in focus (for `uniform`, the mean level) and each level's success."""
        return {
            "level": float(self._level) if self._climbs else (self._levels - 1) / 2,
            **{f"levels/{i}/success": fmean(seen) for i, seen in enumerate(self._success) if seen},
        }

    def state(self) -> dict[str, Any]:
        """Return a JSON snapshot, from which `restore` continues exactly."""
        return {
            "draws": self._draws,
            "level": self._level,
            "unrated": self._unrated,
            "dealt": list(self._dealt),
            "success": [list(seen) for seen in self._success],
            "memory": {
                kind: [[level, index, list(lead_in)] for level, index, lead_in in keys]
                for kind, keys in self._memory.items()
            },
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from a snapshot, which may have been taken with more or fewer levels."""
        levels = self._levels
        self._draws, self._level = state["draws"], min(state["level"], levels - 1)
        self._unrated = state.get("unrated", False)
        self._dealt = [*state["dealt"], *[0] * levels][:levels]
        self._success = [list(seen) for seen in [*state["success"], *[()] * levels][:levels]]
        self._memory = {
            kind: [(level, i, tuple(lead_in)) for level, i, lead_in in keys if level < levels]
            for kind, keys in state["memory"].items()
        }

    @property
    def _climbs(self) -> bool:
        return self._adaptive and (any(self._success) or not self._unrated)

    def _revisit(self, rng: random.Random, taken: list[Key]) -> Key | None:
        roll = rng.random()
        for kind, share in REVISIT.items():
            keys = [key for key in self._memory[kind] if key not in taken]
            if 0 <= roll < share * min(1, len(keys) / WARM):
                key = rng.choice(keys)
                if kind == "mistake":
                    self._memory[kind].remove(key)
                return key
            roll -= share
        return None

    def _fresh(self, rng: random.Random, taken: list[Key]) -> Key:
        if not self._climbs:
            return self._deal(sum(self._dealt) % self._levels)
        level, roll = self._level, rng.random()
        if roll < BELOW and level > 0:
            level = rng.randrange(level)
        elif roll > 1 - ABOVE and level + 1 < self._levels:
            level += 1
        for _ in range(TRIES):
            key = self._deal(level)
            if key not in taken and key not in self._memory["tied"]:
                break
        return key

    def _deal(self, level: int) -> Key:
        """Return a level's next state: each of its pool once, then again in another order."""
        slot, epoch = self._dealt[level], 0
        self._dealt[level] += 1
        share = len(range(level, self._states, self._levels))
        if pool := min(filter(None, (share, self._size)), default=0):
            epoch, place = divmod(slot, pool)
            slot = shuffled(place, pool, seed_of("epoch", self._seed, level, epoch))
        index = shuffled(slot, self._size or 2**32, seed_of("pool", self._seed, level))
        if self._task.credit != "state":
            return level, index, ()
        # With a fixed pool of states, a problem gets the same lead-in in every epoch.
        rng = random.Random(seed_of("lead-in", self._seed, level, index, 0 if share else epoch))
        problem = self._task.problem("train", level, index)
        return level, index, tuple(self._task.lead_in(problem, rng))

    def _remember(self, kind: str, key: Key) -> None:
        for other in ("mistake",) if kind == "mistake" else ("used", "tied"):
            self._memory[other] = [known for known in self._memory[other] if known != key]
        self._memory[kind] = [*self._memory[kind], key][-MEMORY[kind] :]

    def _move(self) -> None:
        seen = self._success[self._level]
        if len(seen) < WINDOW:
            return
        level = self._level + (fmean(seen) >= MOVE_UP) - (fmean(seen) < MOVE_DOWN)
        if level != self._level and 0 <= level < self._levels:
            self._level = level
            # Half the evidence for the next move must be new, or the level would flicker.
            self._success[level] = self._success[level][-WINDOW // 2 :]


def shuffled(place: int, size: int, seed: int) -> int:
    """Return item `place` of a shuffle of range(size), in constant memory (a Feistel network)."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(place, 1 << half)
        for round_ in range(4):
            left, right = right, left ^ seed_of(seed, round_, right) % (1 << half)
        place = left << half | right
        if place < size:
            return place
