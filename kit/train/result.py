"""The run's result: a plain PEFT adapter with its tokenizer, and a probe to check exports by."""

from __future__ import annotations

import json
from itertools import count
from typing import Any

from kit.model.policy import LoraPolicy
from kit.model.vision import plain
from kit.pictures import data_url, pictures_in
from kit.rollout import first_prompt
from kit.runs import checkpoints
from kit.runs.folder import Run
from kit.types import Query, Sampling, Task


def _probe(policy: LoraPolicy, task: Task, run: Run, query: Query) -> dict[str, Any]:
    """Record how the policy and its base score one reply."""
    limit = min(run.config.sampling(task).max_new_tokens, 16)
    reply = policy.sample([query], 1, Sampling(limit, temperature=0))[0][0]
    pair = reply.prompt_ids, reply.ids
    trained = policy.scorer.score([pair])[pair][:, 0].tolist()
    with policy.model.disable_adapter():
        base = policy.scorer.score([pair])[pair][:, 0].tolist()
    probe = {"prompt_ids": plain(pair[0]), "reply_ids": reply.ids, "policy": trained, "base": base}
    if pictures := pictures_in(query.messages):  # an export's own processor must take these
        files = [data_url(picture.open(policy.loaded.image_size)) for picture in pictures]
        probe |= {"text": policy.renderer.render(query.messages), "pictures": files}
    return probe


def save_result(
    policy: LoraPolicy, task: Task, run: Run, step: int, last_step: int, stage: str = "grpo"
) -> None:
    """Save the policy, which has the weights of GRPO's `step`, as the result of `last_step`."""
    prompt = first_prompt(task, task.problem("train", 0, 0))
    files = policy.files(prompt)
    probe = _probe(policy, task, run, Query(prompt)) | {"stop": sorted(policy.renderer.stop)}
    files["probe.json"] = json.dumps(probe).encode()
    files[checkpoints.STATE] = json.dumps(
        {"step": step, "last_step": last_step, "stage": stage}
    ).encode()
    folder = run.path / "adapter"
    if checkpoints.listing(folder) is None and any((folder / name).exists() for name in files):
        aside = next(path for n in count(1) if not (path := run.path / f"adapter-old{n}").exists())
        print(f"{folder} wasn't a result of this run, so it is now {folder.rename(aside)}.")
    checkpoints.write(folder, files)
