"""Measures the memory that scoring one long reply and taking its gradient add, on a tiny model.

python -m tests.scripts.measure_long_reply
"""

import random
import tempfile
from pathlib import Path

import torch

from tests import policies, tiny


def megabytes(policy, tokens):
    """Return the most that torch's CPU allocator held at once, above what it had before."""
    ids = random.Random(0).choices(range(3, 700), k=tokens)
    pair = (1, 2, 3), tuple(ids)
    with torch.profiler.profile(profile_memory=True) as profile:
        policy.scorer.gradient({pair: torch.tensor([[1.0, 0.0]] * tokens)})
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    held = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0)
    return float(held.max()) / 1e6


def both_engines(folder, like=None, **settings):
    tiny.build(folder, like=like, max_position_embeddings=32_768, **settings)
    policy = policies.load(folder, max_length=32_768)
    return policy, policies.on_the_general_engine(policy)


if __name__ == "__main__":
    for words in (700, 151_936):
        with tempfile.TemporaryDirectory() as folder:
            for policy in both_engines(Path(folder), vocab_size=words):
                sizes = ", ".join(f"{n}: {megabytes(policy, n):.0f} MB" for n in (2000, 20_000))
                print(f"{policy.engine.name}, a vocabulary of {words}. {sizes}")
