"""Times one trainer's whole steps, sampling included."""

from __future__ import annotations

import resource
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from kit.bench.models import BARE_TEMPLATE, resolve
from kit.bench.workload import RandomWords, Workload, noise
from kit.config import Config
from kit.model.backend import choose
from kit.model.load import load_model

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy

_STOCK_TOKENS = 3840  # in one of stock TRL's backward passes on a CPU


def _of_run(policy: LoraPolicy, config: Config, task: RandomWords) -> Any:
    from kit.model import adapter
    from kit.rubric import Rubric
    from kit.train.experience import Experience
    from kit.train.rollout import Rollout
    from kit.train.stage_trainers import TaskTrainer
    from kit.train.teachers import Teachers

    experience, start = Experience(Rubric(task), config), adapter.snapshot(policy.model)
    rollout = Rollout(policy, config, experience, start)
    return TaskTrainer(rollout, Teachers([], policy, task), config.max_new_tokens)


def _end_replies_at(lengths: list[int], policy: LoraPolicy) -> None:
    """Have a step's replies end at these lengths and nowhere else, whoever draws them."""
    draw, generate = policy.sampler.draw, policy.model.generate

    def limited_draw(requests: Any, sampling: Any, _: Any, *rest: Any, **named: Any) -> Any:
        return draw(requests, replace(sampling, limits=lengths), (), *rest, **named)

    def limited_generate(input_ids: Any, **named: Any) -> Any:
        ends = input_ids.new_tensor(lengths) + input_ids.shape[1] - 1

        def end(so_far: Any, logits: Any) -> Any:
            logits[:, policy.tokenizer.eos_token_id] = (ends == so_far.shape[1]) * 2e9 - 1e9
            return logits

        return generate(input_ids=input_ids, logits_processor=[end], **named)

    policy.sampler.draw, policy.model.generate = limited_draw, limited_generate  # type: ignore[assignment,method-assign]


def _trainer(kind: str, policy: LoraPolicy, config: Config, work: Workload) -> Any:
    from datasets import Dataset

    from kit.bench.stock import rows_that_fit, script_arguments, stock_trainer
    from kit.train.trainer import GRPOTrainer

    task = RandomWords(policy.tokenizer, work, pictures=bool(policy.renderer.vision))
    if kind == "run":
        return _of_run(policy, config, task)
    problems = [task.problem("train", 0, i) for i in range(config.steps * work.prompts)]
    prompts = Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": one.text}], "image": one.image}
            if one.image
            else {"prompt": one.text}
            for one in map(task.start, problems)
        ]
    )
    if kind == "script":  # with a group in each micro-batch
        args = script_arguments(policy, config, work.replies)
        return GRPOTrainer(policy, noise, args, prompts)
    most = 1.5 * policy.budget.tokens if policy.loaded.hardware.gpu else _STOCK_TOKENS
    length = work.prompt_tokens + work.reply_tokens
    at_once = rows_that_fit(work.prompts * work.replies, length, most)
    return stock_trainer(policy, config, prompts, noise, at_once)


def _on_the_general_engine(policy: LoraPolicy) -> LoraPolicy:
    from kit.model.build import budget_for, general_engine

    model, vision = policy.model, policy.renderer.vision
    engine = general_engine(
        model, policy.tokenizer.encode, policy.engine.dtype, vision, policy.engine.merge
    )
    budget = budget_for(model, engine, policy.loaded.hardware)
    return type(policy)(model, policy.renderer, policy.loaded, engine, budget)


def _now() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _flops(policy: LoraPolicy) -> float:
    """Return this machine's best rate on a large product in the model's precision."""
    import torch

    from kit.model.products import linear

    size = 8192 if policy.loaded.hardware.gpu else 1536
    matrix = torch.randn(size, size, dtype=policy.engine.dtype, device=policy.engine.device)
    seconds = []
    for _ in range(6):
        start = _now()
        linear(matrix, matrix)
        seconds.append(_now() - start)
    return 2 * size**3 / min(seconds)


def time_steps(
    kind: str, backend: str, precision: str, model: str, scratch: str, work: list[int], steps: int
) -> dict[str, Any]:
    """Take one step to warm up, then `steps` timed ones."""
    choose(backend)
    import torch
    from transformers import TrainerCallback

    from kit.train.trl import scoring_on

    shape = Workload(*work)
    model = resolve(model, Path(scratch))
    policy = load_model(model, backend=backend, precision=precision, load_in_4bit=False)
    if kind == "general":
        kind, policy = "run", _on_the_general_engine(policy)
    if not policy.renderer.vision:
        policy.tokenizer.chat_template = BARE_TEMPLATE
    config = Config(
        steps=steps + 1,
        groups=shape.prompts,
        group_size=shape.replies,
        max_new_tokens=shape.reply_tokens,
        learning_rate=1e-6,
    )
    ends: list[float] = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(_now())

    _end_replies_at(shape.lengths, policy)
    trainer = _trainer(kind, policy, config, shape)
    trainer.add_callback(Clock())
    with scoring_on(policy.engine.device):
        trainer.train()
    on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if policy.loaded.hardware.gpu else on_cpu
    last = [row for row in trainer.state.log_history if "completions/mean_length" in row][-1]
    counts = {}
    if kind == "run":
        from kit.bench.operations import per_token

        prompts = [tuple(range(300 + i, 308 + i)) for i in range(shape.prompts)]
        counts = per_token(policy, [(p, seed) for p in prompts for seed in range(shape.replies)])
    return counts | {
        "engine": policy.engine.name if kind != "stock" else "its own",
        "fallbacks": policy.loaded.fallbacks,
        "seconds": median(after - before for before, after in pairwise(ends)),
        "peak_gb": peak / 2**30,
        "reply_tokens": last["completions/mean_length"],
        "floor_seconds": shape.floor_flops(policy.model.config.get_text_config()) / _flops(policy),
    }
