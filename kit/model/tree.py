"""Sequences packed as a prefix tree, so that whatever they share is computed once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

Tokens = tuple[int, ...]
Pair = tuple[Tokens, Tokens]  # a prompt and a reply


def inputs_of(pair: Pair) -> Tokens:
    """A reply's last token predicts nothing, so it is never run."""
    return pair[0] + pair[1][:-1]


@dataclass
class Tree:
    """A node is a token after one exact prefix. `paths` gives each sequence's nodes."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)  # a path that runs through each node
    paths: dict[Tokens, list[int]] = field(default_factory=dict)
    children: dict[tuple[int, int], int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, sequences: Iterable[Tokens]) -> Tree:
        # Sorted, relatives become neighbours, and a block of nodes has few ancestors to attend to.
        for sequence in sorted({one for one in sequences if one not in self.paths}):
            path, node = [], -1
            for position, token in enumerate(sequence):
                node = self.children.setdefault((node, token), len(self))
                if node == len(self):
                    self.tokens.append(token)
                    self.positions.append(position)
                    self.owners.append(len(self.paths))
                path.append(node)
            self.paths[sequence] = path
        return self

    def copy(self) -> Tree:
        return Tree(
            [*self.tokens], [*self.positions], [*self.owners], {**self.paths}, {**self.children}
        )


@dataclass(frozen=True)
class Prefix:
    """A tree that has been run: its last hidden states, and each layer's keys and values."""

    tree: Tree
    hidden: Tensor
    cache: Sequence[Tensor]
