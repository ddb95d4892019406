"""Steers sampling away from the replies that have failed, for the exploration rule."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kit.model.tree import Tokens
from kit.types import Retry

_LEAST = 1e-12  # keeps a distribution from being empty
_OF_EARLIER = 3.0  # the odds that a token follows an earlier reply, where one begins alike

Start = tuple[Tokens, Tokens, float]  # a prompt, the start of a reply, and its log-probability


def untried(probs: Tensor, retry: Retry, rows: Sequence[Start]) -> Tensor:
    """Return the weights to draw each row's next token by, in place of its `probs`."""
    earlier = _like_earlier(probs, retry, rows)
    return normalize(_not_failed(probs, retry, rows), p=1, eps=0) + _OF_EARLIER * earlier


def _not_failed(probs: Tensor, retry: Retry, rows: Sequence[Start]) -> Tensor:
    """Take away the probability that leads to a failed reply.

    That samples exactly from the other replies (arXiv 2002.09067).
    """
    spent: dict[tuple[int, int], float] = defaultdict(float)
    for reply in retry.failed:
        for row, (prompt, start, log_prob) in enumerate(rows):
            goes_on = reply.ids[:-1][: len(start)] == start and reply.prompt_ids == prompt
            if goes_on and reply.log_prob is not None:
                spent[row, reply.ids[len(start)]] += math.exp(reply.log_prob - log_prob)
    return (probs - _spread(spent, probs)).clamp(min=_LEAST * (probs > 0))


def _like_earlier(probs: Tensor, retry: Retry, rows: Sequence[Start]) -> Tensor:
    """Weigh the tokens that go on to an earlier reply which hasn't failed here.

    A reply that training has all but ruled out would never come up otherwise. The first token goes
    by how many such replies it opens. After it, the model has a say, as it may have learned which
    of them suits the prompt.
    """
    failed = {(reply.prompt_ids, reply.ids) for reply in retry.failed}
    counts: Counter[tuple[int, int]] = Counter()
    for row, (prompt, start, _) in enumerate(rows):
        depth = len(start)
        alike = (ids for ids in retry.earlier if ids[:depth] == start and len(ids) > depth)
        counts.update((row, ids[depth]) for ids in alike if (prompt, ids) not in failed)
    weights = _spread(counts, probs)
    begun = torch.tensor([[bool(start)] for _, start, _ in rows]).to(probs.device)
    weights = torch.where(begun, weights.sign() * probs.clamp(min=_LEAST).sqrt(), weights)
    return normalize(weights, p=1)


def _spread(values: Mapping[tuple[int, int], float], like: Tensor) -> Tensor:
    """Return a tensor that has the values at their rows and tokens, and 0 elsewhere."""
    where = tuple(torch.tensor(list(values), dtype=torch.long).view(-1, 2).T.to(like.device))
    return torch.zeros_like(like).index_put_(where, like.new_tensor(list(values.values())))
