"""From hidden states to the scores of replies, without keeping any logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.model.head import Head
from kit.model.products import linear
from kit.model.tree import Tokens

Entropy = Literal["none", "value", "gradient"]  # how much of it is wanted

_LOGITS_AT_ONCE = 2**23


def of_hidden(
    head: Head,
    hidden: Tensor,
    rows: Sequence[int],
    replies: Sequence[Tokens],
    temperature: float,
    entropy: Entropy,
) -> Tensor:
    """Return [replies, longest, 2], padded with zeros. `rows` has each token's in `hidden`."""
    device = head.weight.device
    distinct, index = (x.to(device) for x in torch.tensor(rows).unique(return_inverse=True))
    targets = torch.tensor([token for reply in replies for token in reply], device=device)
    hidden = hidden.to(device).index_select(0, distinct)
    chosen, totals, entropies = _over_vocabulary(head, hidden, index, targets, temperature, entropy)
    if hidden.requires_grad:
        again = head.of(hidden.index_select(0, index), targets)
        chosen = chosen + (again - again.detach()) / temperature
    log_probs = chosen - totals.index_select(0, index)
    return _by_reply(log_probs, entropies.index_select(0, index), replies)


def of_logits(
    logits: Tensor, replies: Sequence[Tokens], temperature: float, entropy: Entropy
) -> Tensor:
    """The same in the plainest way, from a row of logits for each token."""
    targets = torch.tensor([token for reply in replies for token in reply], device=logits.device)
    log_probs = (logits.float() / temperature).log_softmax(-1)
    entropies = log_probs.new_zeros(len(targets))
    if entropy != "none":
        entropies = -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(-1)
    return _by_reply(log_probs.gather(1, targets[:, None])[:, 0], entropies, replies)


def _by_reply(log_probs: Tensor, entropies: Tensor, replies: Sequence[Tokens]) -> Tensor:
    flat = torch.stack([log_probs, entropies], dim=1)
    return pad_sequence(list(flat.split([*map(len, replies)])), batch_first=True)


def _over_vocabulary(
    head: Head,
    hidden: Tensor,
    index: Tensor,
    targets: Tensor,
    temperature: float,
    entropy: Entropy,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logit of each target in its row `index`, and each row's logsumexp and entropy.

    The gradients of the last two are taken at once, a few rows at a time. All three come from the
    same rounded logits, or in half precision a log-probability could be above 0.
    """
    chosen, size = hidden.new_zeros(len(targets)), max(_LOGITS_AT_ONCE // len(head.weight), 1)
    totals, entropies = hidden.new_zeros(len(hidden)), hidden.new_zeros(len(hidden))
    of_totals, of_entropies = [], []
    with torch.no_grad():
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = head(hidden[rows])
            slope = head.slope(logits)
            logits = logits if temperature == 1 else logits.div_(temperature)
            here = (index - start).clamp(0, len(logits) - 1)
            chosen = torch.where(index - start == here, logits[here, targets], chosen)
            probs = logits.softmax(-1)
            totals[rows] = logits.amax(-1) - probs.amax(-1).log()
            if entropy != "none":
                mean = torch.linalg.vecdot(probs, logits)
                entropies[rows] = totals[rows] - mean
            if hidden.requires_grad and entropy == "gradient":
                of_entropies.append(_back(head, probs * (mean[:, None] - logits), slope))
            if hidden.requires_grad:
                of_totals.append(_back(head, probs, slope))

    def with_gradient(values: Tensor, gradients: list[Tensor]) -> Tensor:
        if not gradients:
            return values
        return values + ((hidden - hidden.detach()) * torch.cat(gradients)).sum(-1) / temperature

    return chosen, with_gradient(totals, of_totals), with_gradient(entropies, of_entropies)


def _back(head: Head, grad_logits: Tensor, slope: Tensor | float) -> Tensor:
    if isinstance(slope, Tensor):
        grad_logits, slope = grad_logits.mul_(slope), 1.0
    return linear(grad_logits.to(head.weight.dtype), head.weight.T).float() * slope
