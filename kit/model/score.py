"""From hidden states to the log-probabilities of replies, without keeping any logits."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.model.decoder import Decoder
from kit.model.linear import linear
from kit.model.tree import Pair, Prefix, inputs_of

_LOGITS_AT_ONCE = 2**23


def log_probs(decoder: Decoder, run: Prefix, pairs: Sequence[Pair], temperature: float) -> Tensor:
    """Return [pairs, longest reply], padded with zeros. `run` has the pairs' hidden states."""
    nodes = [node for pair in pairs for node in run.tree.paths[inputs_of(pair)][len(pair[0]) - 1 :]]
    distinct, index = torch.tensor(nodes, device=decoder.device).unique(return_inverse=True)
    targets = torch.tensor([token for _, reply in pairs for token in reply], device=decoder.device)
    hidden = run.hidden.index_select(0, distinct)
    chosen = (hidden.index_select(0, index) * decoder.head[targets]).sum(-1)
    total = _log_partition(decoder, hidden, temperature).index_select(0, index)
    flat = decoder.cap(chosen) / temperature - total
    return pad_sequence(list(flat.split([len(reply) for _, reply in pairs])), batch_first=True)


def _log_partition(decoder: Decoder, hidden: Tensor, temperature: float) -> Tensor:
    """Return the logsumexp of the logits. Its gradient is taken at once, a few rows at a time."""
    totals, gradients = [], []
    with torch.no_grad():
        for rows in hidden.split(max(_LOGITS_AT_ONCE // len(decoder.head), 1)):
            logits = decoder.logits(rows)
            capping = 1 - (logits / decoder.softcap) ** 2 if decoder.softcap else None
            logits = logits if temperature == 1 else logits.div_(temperature)
            probs = logits.softmax(-1)
            totals.append(logits.amax(-1) - probs.amax(-1).log())
            if hidden.requires_grad:
                grad_logits = (probs if capping is None else probs.mul_(capping)).to(decoder.dtype)
                gradients.append(linear(grad_logits, decoder.head.T).float() / temperature)
    if not gradients:
        return torch.cat(totals)
    return torch.cat(totals) + ((hidden - hidden.detach()) * torch.cat(gradients)).sum(-1)
