"""Proves a machine: each back end and precision loads, samples, trains, saves and reloads."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from kit.bench.models import resolve
from kit.bench.worker import call
from kit.bench.workload import RandomWords, Workload
from kit.hardware import Hardware, default_backend
from kit.model.backend import BACKENDS, choose
from kit.model.load import load_model
from kit.progress import Bar
from kit.restore import at_stage
from kit.rollout import messages_of
from kit.rubric import Rubric
from kit.runs.folder import Run
from kit.runs.register import register
from kit.types import Query, Sampling

CHECKS = ("load", "self-test", "sample", "step", "reload")
_MODELS = {"Llama": "random-small", "Qwen2": "random-small-qwen2"}


def variants(hardware: Hardware) -> list[tuple[str, bool]]:
    """Return each precision that the hardware has, and 4 bits at its usual one."""
    precisions = hardware.precisions[: -1 if hardware.gpu else None]  # fp32 only on a CPU
    return [*((precision, False) for precision in precisions), (hardware.precision, True)]


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise RuntimeError(problem)


def _checks(model: str, backend: str, precision: str, in_4bit: bool, folder: Path) -> Iterator[str]:
    """Yield a short result for each of CHECKS, or raise."""
    from kit.model import adapter
    from kit.train.grpo import grpo
    from kit.train.teachers import Teachers
    from kit.train.warm_start import warm_start

    policy = load_model(model, backend=backend, precision=precision, load_in_4bit=in_4bit)
    yield "ok"
    _require(not policy.loaded.fallbacks, " ".join(policy.loaded.fallbacks))
    yield "ok"  # loading has compared sampling, scoring and a gradient with the model's own

    task = RandomWords(policy.tokenizer, Workload.parse("2,24,4,6"))
    queries = [Query(messages_of(task.start(task.problem("train", 0, i))), i) for i in range(2)]
    replies = [reply for group in policy.sample(queries, 4, Sampling(6)) for reply in group]
    _require(len({reply.ids for reply in replies}) > 1, "every reply is the same")
    yield "ok"

    sizes: dict[str, Any] = {
        "warm_start_steps": 2,
        "warm_start_batch": 2,
        "groups": 2,
        "group_size": 4,
    }
    run = Run(folder, steps=4, learning_rate=1e-3, beta=0.01, validate_every=0, **sizes)
    register(run)
    warm_start(policy, Rubric(task), run, lambda: None)
    before = adapter.snapshot(policy.model)
    grpo(policy, task, run, task.rewards, lambda: None, lambda: None, Teachers([], policy, task))
    after = adapter.snapshot(policy.model)
    _require(
        any(not after[name].equal(before[name]) for name in after), "the adapter didn't change"
    )
    kl = next(row["kl"] for row in run.metrics() if row["stage"] == "grpo")
    _require(float(kl) < 1e-2, f"the first step's KL to the warm start is {kl}")
    yield "ok"

    adapter.assign(policy.model, adapter.fresh(policy.model, 0))
    with at_stage(policy, run, "grpo"):
        reloaded = adapter.snapshot(policy.model)
    _require(all(reloaded[name].equal(after[name]) for name in after), "the saved adapter differs")
    yield "ok"


def try_backend(
    backend: str, models: dict[str, str], scratch: str, kinds: list[Any]
) -> list[dict[str, Any]]:
    choose(backend)
    rows = []
    for (family, model), (precision, in_4bit) in product(models.items(), kinds):
        label, start = "4-bit" if in_4bit else precision, time.monotonic()
        row: dict[str, Any] = {"backend": backend, "model": family, "precision": label}
        row |= {"checks": [], "ok": True}
        try:
            name, folder = resolve(model, Path(scratch)), Path(tempfile.mkdtemp(dir=scratch))
            for result in _checks(name, backend, precision, in_4bit, folder):
                row["checks"].append(result)
        except Exception as error:  # the report is the place for it
            row |= {"ok": False, "error": f"{type(error).__name__}: {error}"}
        rows.append(row | {"seconds": time.monotonic() - start})
    return rows


def prove(hardware: Hardware, model: str | None) -> list[dict[str, Any]]:
    rows = []
    backends = BACKENDS if default_backend() == "unsloth" else ("transformers",)
    failed = {"model": "any", "precision": "any", "checks": [], "ok": False, "seconds": 0}
    with tempfile.TemporaryDirectory() as scratch:
        models = {model: model} if model else _MODELS
        common = {"models": models, "scratch": scratch, "kinds": variants(hardware)}
        for backend in Bar(backends, desc="Checking", unit="back end"):
            found = call("kit.bench.deep:try_backend", backend=backend, **common)
            rows += found if isinstance(found, list) else [{"backend": backend} | failed | found]
    return rows


def table(rows: Sequence[dict[str, Any]]) -> str:
    """Return Markdown, to paste into a bug report."""
    cells = [["back end", "model", "precision", *CHECKS, "seconds"], ["---"] * (len(CHECKS) + 4)]
    for row in rows:
        results = [*row["checks"], "FAILED", *["-"] * len(CHECKS)][: len(CHECKS)]
        cells.append(
            [row["backend"], row["model"], row["precision"], *results, f"{row['seconds']:.0f}"]
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells]
    errors = [
        f"\n{r['backend']}, {r['model']}, {r['precision']}: {r['error']}"
        for r in rows
        if not r["ok"]
    ]
    return "\n".join(lines + errors)
