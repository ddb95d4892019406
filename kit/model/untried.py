"""Steers sampling away from the replies that have failed, for the exploration rule."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kit.model.tree import Tokens
from kit.types import Retry

_LEAST = 1e-12  # keeps a distribution from being empty
_LEAST_WEIGHT = 0.1

Begun = tuple[Tokens, Tokens, float]  # a prompt, the start of a reply, and its log-probability


def untried(probs: Tensor, retry: Retry, rows: Mapping[int, Begun]) -> Tensor:
    """Return the weights to draw each row's next token by, in place of its `probs`.

    Taking away the probability that leads to a failed reply samples exactly from the other replies
    (arXiv 2002.09067). But an opening that training has all but ruled out would still never come
    up, so half of the first tokens are drawn from the `openings`, each by how much is left untried
    behind it.
    """
    spent: dict[tuple[int, int], float] = defaultdict(float)
    for reply in retry.failed:
        for row, (prompt, start, log_prob) in rows.items():
            goes_on = reply.ids[:-1][: len(start)] == start and reply.prompt_ids == prompt
            if goes_on and reply.log_prob is not None:
                spent[row, reply.ids[len(start)]] += math.exp(reply.log_prob - log_prob)
    where = tuple(torch.tensor(list(spent), dtype=torch.long).view(-1, 2).T.to(probs.device))
    before = probs[where]
    left = (before - probs.new_tensor(list(spent.values()))).clamp(min=0)
    probs[where] = left.clamp(min=_LEAST)
    if any(start for _, start, _ in rows.values()):
        return probs

    openings = torch.zeros_like(probs)
    openings[:, list(retry.openings)] = probs.new_tensor(list(retry.openings.values()))
    openings[where] *= (left / before).nan_to_num()
    # Where little is left behind the openings, they get little.
    return normalize(probs, p=1, eps=0) + normalize(openings, p=1, eps=_LEAST_WEIGHT)
