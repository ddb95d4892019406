"""After a first pass, a warm start returns mostly to the examples that it hasn't yet learned."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence

from kit.train import ranks
from kit.train.trajectory import Trajectory


class Review:
    """Keeps each example's latest loss, under the place where the example first comes."""

    def __init__(self, examples: Sequence[Trajectory], losses: Mapping[str, float]) -> None:
        firsts: dict[Trajectory, str] = {}
        self._keys = [firsts.setdefault(example, str(i)) for i, example in enumerate(examples)]
        self._distinct, self.losses = len(firsts), dict(losses)

    def choose(self, due: list[int], seed: int) -> list[int]:
        """Return the examples that are `due` or, once all have been seen, as many hard ones."""
        if len(self.losses) < self._distinct:
            return due
        # The root and the cap keep a few wrongly labelled rows from filling the batches.
        weights = [math.sqrt(min(max(loss, 1e-4), 1)) for loss in self.losses.values()]
        return [
            int(key) for key in random.Random(seed).choices([*self.losses], weights, k=len(due))
        ]

    def note(self, indices: Sequence[int], losses: Sequence[float]) -> None:
        own = {
            self._keys[i]: x if math.isfinite(x) else 1.0
            for i, x in zip(indices, losses, strict=True)
        }
        for seen in ranks.on_all(lambda: own):
            self.losses |= seen
