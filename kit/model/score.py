"""From hidden states to the scores of replies, without keeping any logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.model.decoder import Decoder
from kit.model.products import linear
from kit.model.tree import Pair, Prefix, inputs_of

Entropy = Literal["none", "value", "gradient"]  # how much of it is wanted

_LOGITS_AT_ONCE = 2**23


def scores(
    decoder: Decoder, run: Prefix, pairs: Sequence[Pair], temperature: float, entropy: Entropy
) -> Tensor:
    """Return [pairs, longest reply, 2], padded with zeros. `run` has the pairs' hidden states."""
    nodes = [node for pair in pairs for node in run.tree.paths[inputs_of(pair)][len(pair[0]) - 1 :]]
    distinct, index = (
        x.to(decoder.device) for x in torch.tensor(nodes).unique(return_inverse=True)
    )
    targets = torch.tensor([token for _, reply in pairs for token in reply], device=decoder.device)
    hidden = run.hidden.index_select(0, distinct)
    chosen, totals, entropies = _over_vocabulary(
        decoder, hidden, index, targets, temperature, entropy
    )
    if hidden.requires_grad:
        again = decoder.cap((hidden.index_select(0, index) * decoder.head[targets]).sum(-1))
        chosen = chosen + (again - again.detach()) / temperature
    flat = torch.stack(
        [chosen - totals.index_select(0, index), entropies.index_select(0, index)], 1
    )
    return pad_sequence(list(flat.split([len(reply) for _, reply in pairs])), batch_first=True)


def _over_vocabulary(
    decoder: Decoder,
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
    chosen, size = hidden.new_zeros(len(targets)), max(_LOGITS_AT_ONCE // len(decoder.head), 1)
    totals, entropies = hidden.new_zeros(len(hidden)), hidden.new_zeros(len(hidden))
    of_totals, of_entropies = [], []
    with torch.no_grad():
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = decoder.logits(hidden[rows])
            capping = 1 - (logits / decoder.softcap) ** 2 if decoder.softcap else None
            logits = logits if temperature == 1 else logits.div_(temperature)
            here = (index - start).clamp(0, len(logits) - 1)
            chosen = torch.where(index - start == here, logits[here, targets], chosen)
            probs = logits.softmax(-1)
            totals[rows] = logits.amax(-1) - probs.amax(-1).log()
            if entropy != "none":
                mean = torch.linalg.vecdot(probs, logits)
                entropies[rows] = totals[rows] - mean
            if hidden.requires_grad and entropy == "gradient":
                of_entropies.append(_back(decoder, probs * (mean[:, None] - logits), capping))
            if hidden.requires_grad:
                of_totals.append(_back(decoder, probs, capping))

    def with_gradient(values: Tensor, gradients: list[Tensor]) -> Tensor:
        if not gradients:
            return values
        return values + ((hidden - hidden.detach()) * torch.cat(gradients)).sum(-1) / temperature

    return chosen, with_gradient(totals, of_totals), with_gradient(entropies, of_entropies)


def _back(decoder: Decoder, grad_logits: Tensor, capping: Tensor | None) -> Tensor:
    grad_logits = grad_logits if capping is None else grad_logits.mul_(capping)
    return linear(grad_logits.to(decoder.dtype), decoder.head.T).float()
