"""Trainings in processes that can be killed. A fork server spares each one the imports."""

import multiprocessing
import time

import kit
from kit import api
from kit.bench.workload import noise
from kit.runs import checkpoints, files

SETTINGS = {
    "warm_start_steps": 8,
    "warm_start_batch": 1,
    "warm_start_learning_rate": 1e-2,
    "steps": 24,
    "groups": 2,
    "group_size": 4,
    "max_new_tokens": 4,
    "learning_rate": 3e-3,
    "lr_schedule": "linear",
    "beta": 0.05,
    "levels": 2,
    "curriculum": "adaptive",
    "eval_episodes": 2,
    "validate_every": 10,
    "validation_episodes": 1,
    "save_every": 3,
    "guards": False,
}


def train(model, folder, slow_saves=False, environment=(), **settings):
    import os

    os.environ.update(environment)
    if slow_saves:

        def in_halves(path, data):
            files.write_bytes(path, data[: len(data) // 2])
            time.sleep(0.01)
            files.write_bytes(path, data[len(data) // 2 :], mode="ab")

        checkpoints.write_bytes = in_halves
    task, run = kit.load_task("layout"), kit.Run(folder, **SETTINGS | settings)
    rewards = [*task.rewards, noise]  # it draws on the global random state
    api.train(task, run, rewards=rewards, model=str(model), backend="transformers", lora_rank=4)


def start(*arguments, target=train, **settings):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["kit.train.grpo", "kit.api", "transformers.models.llama.modeling_llama"]
    )
    process = context.Process(target=target, args=arguments, kwargs=settings, daemon=True)
    process.start()
    return process


def wait_for(process, condition):
    while process.is_alive() and not condition():
        time.sleep(0.002)


def rows_in(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def outcome(folder):
    """Everything that an interruption must not change."""
    run, timed = kit.Run(folder), ("step_time", "tokens_per_second")
    rows = [{key: value for key, value in row.items() if key not in timed} for row in run.metrics()]
    weights = (folder / "adapter" / checkpoints.WEIGHTS).read_bytes()
    return rows, run.samples(), run.evaluations(), weights
