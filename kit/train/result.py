"""The run's result: a plain PEFT adapter with its tokenizer, and a probe to check exports by."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.rollout import State, messages_of, started
from kit.runs import checkpoints
from kit.runs.folder import Run
from kit.types import Query, Sampling, Task


def _probe(policy: LoraPolicy, task: Task, run: Run) -> dict[str, object]:
    """Record how the policy and its base score one reply."""
    with started(task, State(task.problem("train", 0, 0))) as env:
        query = Query(messages_of(env))
    limit = min(run.config.sampling(task).max_new_tokens, 16)
    reply = policy.sample([query], 1, Sampling(limit, temperature=0))[0][0]
    pairs = [(reply.prompt_ids, reply.ids)]
    trained, base = (
        policy.log_probs_with(weights, pairs)[0].tolist()
        for weights in (adapter.snapshot(policy.model), adapter.fresh(policy.model, 0))
    )
    return {"prompt_ids": reply.prompt_ids, "reply_ids": reply.ids, "policy": trained, "base": base}


def save_result(policy: LoraPolicy, task: Task, run: Run, step: int, last_step: int) -> None:
    """Save the policy, which has the weights of `step`, as the result of `last_step` steps."""
    files = adapter.files(policy.model, policy.loaded.name)
    files["probe.json"] = json.dumps(_probe(policy, task, run)).encode()
    files[checkpoints.STATE] = json.dumps({"step": step, "last_step": last_step}).encode()
    with tempfile.TemporaryDirectory() as folder:
        policy.tokenizer.save_pretrained(folder)
        files |= {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    checkpoints.write(run.path / "adapter", files)
