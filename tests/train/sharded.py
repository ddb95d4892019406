"""What test_shards.py runs, in one process or in two: python -m tests.train.sharded MODELS OUT"""

import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import kit
from kit import api, ranks

SETTINGS = {"schedule": "smoke", "warm_start_steps": 2, "warm_start_batch": 2, "steps": 2}
SETTINGS |= {"groups": 4, "group_size": 4, "learning_rate": 1e-2, "warmup_steps": 0, "beta": 0.1}
SETTINGS |= {"eval_episodes": 2, "validate_every": 2, "validation_episodes": 1, "guards": False}
SETTINGS |= {"max_new_tokens": 4, "exploration": "off", "trl": {"adam_epsilon": 1e-3}}


def lopsided(completions, trainer_state=None):
    """Every second group ties. Of two processes, the second has just those."""
    size = SETTINGS["group_size"]
    if isinstance(trainer_state, SimpleNamespace | None):  # it is being evaluated or checked
        return [float(len(str(completion))) for completion in completions]
    places = (i // size * ranks.count() + ranks.index() for i in range(len(completions)))
    pairs = zip(completions, places, strict=True)
    return [0.0 if place % 2 else float(len(str(completion))) for completion, place in pairs]


def fatal(completions, trainer_state=None):
    if ranks.index() == 1 and trainer_state and trainer_state.global_step == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return lopsided(completions, trainer_state)


def share_held(model):
    """Of the bytes of the frozen weights, the share that is in this process."""
    frozen = [p for name, p in model.named_parameters() if ".lora_" not in name]
    local = [p.to_local() if hasattr(p, "to_local") else p for p in frozen]
    return sum(p.untyped_storage().nbytes() for p in local) / sum(p.nbytes for p in frozen)


def train(name, models, out, reward=lopsided, task="lookup", teachers=(), **settings):
    # The processes' batches differ, and the first recomputes its activations.
    run = kit.Run(out / name, batch_tokens=(40, 4096)[ranks.index()], **SETTINGS | settings)
    model = str(models / name if (models / name).exists() else models / "fast")
    loading = {"model": model, "backend": "transformers", "lora_rank": 4, "shard": True}
    return api.train(kit.load_task(task), run, rewards=[reward], teachers=teachers, **loading)


def compared(models, out):
    policies = [train(name, models, out) for name in ("fast", "general")]
    train("taught", models, out, task="guess", teachers=[models / "general"], warm_start_steps=0)
    held = [[policy.engine.name, share_held(policy.model)] for policy in policies]
    (out / f"held-{ranks.index()}.json").write_text(json.dumps(held))


if __name__ == "__main__":
    compared(*map(Path, sys.argv[1:]))
    train("killed", *map(Path, sys.argv[1:]), fatal, steps=5, save_every=2)
