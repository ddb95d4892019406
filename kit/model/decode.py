"""The host's part in drawing replies: it admits waiting prompts, and retires finished replies.

A token's work is one step on buffers that never move, so on a card it is captured as a CUDA graph,
and the host looks in only every few tokens. On a CPU, looking is free, so it does that every time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

import torch
from torch import Tensor

from kit.model.sample import Completion, Replies, Request
from kit.model.tree import Tokens
from kit.model.untried import Start
from kit.types import Sampling

# Runs a step once, and returns what runs it again on the same buffers.
Capture = Callable[[Callable[[], None]], Callable[[], None]]

_WORTH_SHARING = 64  # tokens that all prompts begin with


def cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # a mirror has a thread too
        step()
    graph.replay()
    return graph.replay


@dataclass(frozen=True)
class Pace:
    """How many tokens are drawn between two looks, and how their step is captured."""

    tokens: int = 1
    capture: Capture | None = None

    def padded(self, size: int, least: int, most: int) -> int:
        """Round a size up to one of a few, so that a step keeps its shape for long."""
        return min(size if self.tokens == 1 else max(1 << (size - 1).bit_length(), least), most)


@dataclass(frozen=True)
class Grid:
    """How requests are laid out. A group is a prompt, and the numbers of up to `width` requests.

    All prompts share their first `common` tokens, and have at most `longest` more.
    """

    groups: Sequence[tuple[Tokens, Sequence[int]]]
    slots: int
    width: int
    common: int
    longest: int
    limit: int

    @classmethod
    def of(cls, requests: Sequence[Request], limit: int, room: int) -> Grid:
        """Hold as many groups at once as have `room`, which counts tokens of keys and values."""
        members: dict[Tokens, list[int]] = {}
        for i, (prompt, _) in enumerate(requests):
            members.setdefault(prompt, []).append(i)
        starts = [prompt[:-1] for prompt in members]
        pairs = zip(min(starts), max(starts), strict=False)
        common = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        common *= common >= _WORTH_SHARING and len(members) > 1
        longest = max(map(len, members)) - common
        width = min(-(-len(requests) // len(members)), max((room - common - longest) // limit, 1))
        groups = [
            (prompt, numbers[first : first + width])
            for prompt, numbers in sorted(members.items())
            for first in range(0, len(numbers), width)
        ]
        slots = min(len(groups), max((room - common) // (longest + width * limit), 1))
        return cls(groups, slots, width, common, longest, limit)

    @property
    def tokens(self) -> int:
        return self.common + self.slots * (self.longest + self.width * self.limit)


class Model(Protocol):
    """The model's side of decoding, which keeps the keys and values of each slot and each row."""

    def admit(self, prompts: Mapping[int, Tokens]) -> Tensor:
        """Run a prompt in each of some slots, and return their last hidden states."""

    def arrange(self, parents: Sequence[int], length: int) -> None:
        """Have each row go on from the given one, or if that is below 0 from its prompt alone.

        No row will have over `length` tokens of its own before the next call.
        """

    def forward(self, replies: Replies, rows: int, length: int) -> Tensor:
        """Run each row's last token, and return the hidden states."""

    def logits(self, hidden: Tensor) -> Tensor: ...


class Decoding:
    """Draws a reply for each request. `trails` says which of all the rows run were each one's."""

    def __init__(
        self,
        model: Model,
        requests: Sequence[Request],
        grid: Grid,
        sampling: Sampling,
        stop: Collection[int],
        device: torch.device,
        pace: Pace,
    ) -> None:
        self.model, self.requests, self.grid, self.sampling = model, requests, grid, sampling
        self.pace = Pace() if sampling.retry else pace  # the host steers each token of a retry
        self.replies = Replies(grid.slots, grid.width, sampling, stop, device)
        self.trails: list[list[int]] = [[] for _ in requests]
        self._waiting, self._free = deque(grid.groups), deque(range(grid.slots))
        self._limits = sampling.limits or [grid.limit] * len(requests)
        self._done: dict[int, Completion] = {}
        self._rows_run = 0
        # These are by live cell. The row of a reply's first token is below 0: one for each slot.
        self._request: dict[int, int] = {}
        self._row: dict[int, int] = {}
        self._length: dict[int, int] = {}
        self._shape = (0, 0)
        self._replay: Callable[[], None] | None = None

    @torch.no_grad()
    def run(self) -> list[Completion]:
        while self._waiting or self._row:
            if self._has_room():
                self._admit()
            last = self._retire()
            if self._row and not self._has_room():
                self._advance(last)
        return [self._done[i] for i in range(len(self.requests))]

    def _has_room(self) -> bool:
        """Running prompts is slow to start, so wait until a few can come in together."""
        return 0 < min(len(self._waiting), -(-self.grid.slots // 4)) <= len(self._free)

    def _admit(self) -> None:
        count, replies = min(len(self._free), len(self._waiting)), self.replies
        groups = {self._free.popleft(): self._waiting.popleft() for _ in range(count)}
        rows = []
        for slot, (_, numbers) in groups.items():
            rows.append(cells := [slot * self.grid.width + j for j in range(len(numbers))])
            self._request |= zip(cells, numbers, strict=True)
            self._row |= dict.fromkeys(cells, -1 - slot)
            self._length |= dict.fromkeys(cells, 0)
        new = {cell: self._request[cell] for row in rows for cell in row}
        seeds = {cell: self.requests[i][1] for cell, i in new.items()}
        replies.begin(seeds, [self._limits[i] for i in new.values()])
        replies.assign(rows)
        hidden = self.model.admit({slot: prompt for slot, (prompt, _) in groups.items()})
        starts: list[Start] = [(prompt, (), 0.0) for prompt, _ in groups.values()]
        replies.draw(hidden, self.model.logits, replies.alive & (replies.lengths == 0), starts)

    def _retire(self) -> list[int]:
        """Take out the replies that have ended, and return each cell's last token."""
        (alive, last, lengths), limit = self.replies.look(), self.grid.limit
        if self.sampling.progress:  # a reply that ends is credited with the tokens it didn't need
            done = ((lengths[c] if alive[c] else limit) - was for c, was in self._length.items())
            self.sampling.progress(sum(done) / limit)
        self._length = {cell: lengths[cell] for cell in self._row if alive[cell]}
        if ended := {cell: lengths[cell] for cell in self._row if not alive[cell]}:
            for cell, completion in zip(ended, self.replies.read(ended), strict=True):
                self._done[self._request.pop(cell)] = completion
                del self._row[cell]
            width = self.grid.width
            self._free += sorted({c // width for c in ended} - {c // width for c in self._row})
        return last

    def _advance(self, last: Sequence[int]) -> None:
        """Draw the tokens up to the next look."""
        pace, limit, lengths = self.pace, self.grid.limit, self._length.values()
        parents, rows = _regrouped(self._row, last if pace.tokens == 1 else range(len(last)))
        self._row = {cell: row for row, cells in enumerate(rows) for cell in cells}
        steps = min(pace.tokens, limit - min(lengths))
        shape = (
            pace.padded(len(rows), 8, len(last)),
            pace.padded(max(lengths) + steps - 1, 128, limit),
        )
        self.replies.assign(rows)
        self.model.arrange(parents, shape[1])
        starts: list[Start] = []
        if self.sampling.retry:
            so_far = self.replies.read({cells[0]: self._length[cells[0]] for cells in rows})
            prompts = (self.requests[self._request[cells[0]]][0] for cells in rows)
            starts = [(p, c.ids, sum(c.log_probs)) for p, c in zip(prompts, so_far, strict=True)]
        for cell, row in self._row.items():
            self.trails[self._request[cell]].append(self._rows_run + row)
        self._rows_run += len(rows)

        def step() -> None:
            hidden = self.model.forward(self.replies, *shape)
            self.replies.draw(hidden, self.model.logits, self.replies.alive.clone(), starts)

        for _ in range(steps):
            if shape != self._shape or not pace.capture:  # a new shape is first run as it is
                self._shape, self._replay = shape, None
                step()
            elif self._replay:
                self._replay()
            else:
                self._replay = pace.capture(step)


def _regrouped(row_of: Mapping[int, int], key: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """Part the cells of each row by their `key`, and return each new row's parent and its cells.

    Moving a row copies its keys and values, so as many as can stay where they are.
    """
    forks: dict[tuple[int, int], list[int]] = {}
    for cell, row in row_of.items():
        forks.setdefault((row, key[cell]), []).append(cell)
    placed: dict[int, tuple[int, int]] = {}
    moving = [f for f in forks if not (0 <= f[0] < len(forks) and placed.setdefault(f[0], f) == f)]
    order = [placed.get(row) or moving.pop() for row in range(len(forks))]
    return [parent for parent, _ in order], [forks[fork] for fork in order]
