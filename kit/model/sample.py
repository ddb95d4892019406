"""Drawing replies token by token, after their prompts have been run."""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kit.model.activations import ActivationCache
from kit.model.decoder import Decoder, Layer, apply
from kit.model.kv_cache import KVCache
from kit.model.tree import Prefix, Tokens
from kit.model.untried import Begun, untried
from kit.types import KitError, Sampling

Request = tuple[Tokens, int]  # a prompt, and the seed of one reply to it


class NotFinite(KitError):
    """The model's output has overflowed."""


@dataclass(frozen=True)
class Completion:
    ids: Tokens
    log_probs: Sequence[float]  # of each token, before any top_k, top_p or min_p
    entropies: Sequence[float]


def _next_tokens(
    logits: Tensor, rows: Tensor, uniforms: Tensor, sampling: Sampling, begun: dict[int, Begun]
) -> list[list[float]]:
    """Draw a token from each of `rows` by inverting its distribution.

    Return each token with its log-probability and its distribution's entropy.
    """
    log_probs = logits.div_(sampling.temperature or 1.0).log_softmax(-1)
    probs = log_probs.exp()
    entropy = -torch.linalg.vecdot(probs, log_probs)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1)[rows]
    else:
        kept = log_probs
        if sampling.top_k:
            kept = TopKLogitsWarper(sampling.top_k)(None, kept)
        if sampling.top_p < 1:
            kept = TopPLogitsWarper(sampling.top_p)(None, kept)
        if sampling.min_p:
            kept = MinPLogitsWarper(sampling.min_p)(None, kept)
        weights = probs if kept is log_probs else kept.exp()
        if sampling.retry:
            weights = untried(weights, sampling.retry, begun)
        cumulative = weights.cumsum(-1)
        found = torch.searchsorted(cumulative, cumulative[:, -1:] * uniforms)
        tokens = found.gather(0, rows[None])[0].clamp_(max=logits.shape[1] - 1)  # if it is NaN
    # This is the one place in a token's work where the host waits for the device.
    drawn = torch.stack([tokens.float(), log_probs[rows, tokens], entropy[rows]], dim=1).tolist()
    if not all(math.isfinite(entropy) for _, _, entropy in drawn):
        raise NotFinite(
            "The model's output isn't finite. Lower the learning rate, or in fp16 load the model "
            'with precision="fp32".'
        )
    return drawn


@torch.no_grad()
def decode(
    decoder: Decoder,
    layers: Sequence[Layer],
    prefix: Prefix,
    requests: Sequence[Request],
    sampling: Sampling,
    stop: Collection[int],
    activations: ActivationCache | None = None,
) -> list[Completion]:
    """Continue prompts that `prefix` has run. A reply depends on its seed, not on its batch."""

    def on_device(values: Sequence[float]) -> Tensor:
        return torch.tensor(values).to(decoder.device, non_blocking=True)

    members: dict[Tokens, list[int]] = {}
    for i, (prompt, _) in enumerate(requests):
        members.setdefault(prompt, []).append(i)
    paths, width = [prefix.tree.paths[p] for p in members], max(map(len, members.values()))
    slot = {
        i: p * width + j for p, group in enumerate(members.values()) for j, i in enumerate(group)
    }
    cache = KVCache(decoder.shape, prefix.cache, paths, width, sampling.max_new_tokens - 1)
    project = activations.record if activations else apply
    streams = [random.Random(seed) for _, seed in requests]
    replies: list[list[int]] = [[] for _ in requests]
    log_probs: list[list[float]] = [[] for _ in requests]
    entropies: list[list[float]] = [[] for _ in requests]
    decoded: list[list[int]] = [[] for _ in requests]  # each reply's rows, counted over all steps
    rows_so_far = 0

    hidden = prefix.hidden[[path[-1] for path in paths]]
    row = {i: slot[i] // width for i in slot}  # each unfinished reply's row of `hidden`
    for step in range(sampling.max_new_tokens):
        rows, uniforms = (
            on_device([*row.values()]),
            on_device([1 - streams[i].random() for i in row]),
        )
        begun = {}
        if sampling.retry:
            begun = {row[i]: (requests[i][0], tuple(replies[i]), sum(log_probs[i])) for i in row}
        drawn = _next_tokens(decoder.logits(hidden), rows, uniforms, sampling, begun)
        forks: dict[tuple[int, int], list[int]] = {}  # replies that still agree
        for i, (number, log_prob, entropy) in zip(row, drawn, strict=True):
            replies[i].append(token := int(number))
            log_probs[i].append(log_prob)
            entropies[i].append(entropy)
            if token not in stop:
                forks.setdefault((row[i], token), []).append(i)
        if sampling.progress:  # a reply that ends is credited with the tokens that it didn't need
            ended = len(row) - sum(map(len, forks.values()))
            unused = ended * (sampling.max_new_tokens - 1 - step)
            sampling.progress((len(row) + unused) / sampling.max_new_tokens)
        if not forks or step == sampling.max_new_tokens - 1:
            break

        row = {i: place for place, fork in enumerate(forks.values()) for i in fork}
        row_of_slot = [0] * (len(paths) * width)
        for i, place in row.items():
            row_of_slot[slot[i]] = place
            decoded[i].append(rows_so_far + place)
        rows_so_far += len(forks)
        leaders = [fork[0] for fork in forks.values()]
        cache.advance(on_device(row_of_slot), on_device([slot[i] for i in leaders]))
        tokens = on_device([token for _, token in forks])
        positions = on_device([len(requests[i][0]) + step for i in leaders])
        hidden = decoder.forward(layers, tokens, positions, cache, project)

    if activations:
        for (prompt, _), ids, own_rows in zip(requests, replies, decoded, strict=True):
            activations.rows[prompt, tuple(ids)] = own_rows
    return list(map(Completion, map(tuple, replies), log_probs, entropies))
