"""Runs the trainers in turn on each workload, and reports."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

from kit.bench.worker import LATE, call
from kit.bench.workload import FOR_A_CARD, STANDARD, Workload
from kit.hardware import Hardware, default_backend
from kit.progress import Bar

Heat = tuple[str, Workload]  # a model, and its work in a step


def heats(hardware: Hardware, model: str | None, offline: bool = False) -> list[Heat]:
    """Return the standard workloads. Unless a `model` is named, each has its own."""
    small = "random-135m" if offline else hardware.default_model
    for_a_card = [(model or "random-0.5b", FOR_A_CARD)] * hardware.gpu
    return for_a_card + [(model or small, work) for work in STANDARD]


def contenders(hardware: Hardware) -> dict[str, dict[str, str]]:
    """Map each name to how it trains. A script has `kit.GRPOTrainer` in place of TRL's."""
    own = {"backend": default_backend(), "precision": hardware.precision}
    found = {"kit": own | {"kind": "run"}}
    if hardware.gpu and default_backend() == "unsloth":
        found["unsloth"] = own | {"kind": "stock"}
    found["trl"] = own | {"kind": "stock", "backend": "transformers"}
    found["kit.GRPOTrainer"] = own | {"kind": "script"}
    found["kit, general"] = own | {"kind": "general"}
    if hardware.cpu_has_bf16:
        found |= {f"{name}, fp32": found[name] | {"precision": "fp32"} for name in ("kit", "trl")}
    return found


def race(
    hardware: Hardware,
    works: Sequence[Heat],
    steps: int,
    alone: bool = False,
    deadline: float | None = None,
) -> list[dict[str, Any]]:
    """Time each contender on each workload. What isn't done by the `deadline` is left out."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for model, work in Bar(works, desc="Benchmark", unit="workload"):
            common = {"model": model, "scratch": scratch, "work": astuple(work), "steps": steps}
            results = {
                name: call("kit.bench.timing:time_steps", deadline, **how, **common)
                for name, how in contenders(hardware).items()
                if how["kind"] != "stock" or not alone
            }
            for result in (result for result in results.values() if "error" not in result):
                result["tokens_per_second"] = sum(work.lengths) / result["seconds"]
                result["times_floor"] = result["seconds"] / result["floor_seconds"]
                if "seconds" in results["kit"]:
                    result["kit_speedup"] = result["seconds"] / results["kit"]["seconds"]
            rows.append({"model": model, "work": asdict(work), "trainers": results})
    return rows


def failed(rows: Sequence[dict[str, Any]]) -> bool:
    return any(row["trainers"]["kit"].get("error", LATE) != LATE for row in rows)


def table(rows: Sequence[dict[str, Any]]) -> str:
    lines = []
    for row in rows:
        lines += ["", f"{row['model']}: {Workload(**row['work'])}"]
        lines.append(
            f"  {'':18}{'s/step':>8}{'kit is':>9}{'peak GB':>9}{'tokens/s':>10}{'floor':>8}"
        )
        for name, r in row["trainers"].items():
            if "error" in r:
                lines.append(f"  {name:18}failed: {r['error']}")
                continue
            ratio = f"{r['kit_speedup']:.2f}x" if name != "kit" and "kit_speedup" in r else ""
            lines.append(
                f"  {name:18}{r['seconds']:8.2f}{ratio:>9}{r['peak_gb']:9.2f}"
                f"{r['tokens_per_second']:10.1f}{r['times_floor']:7.1f}x"
            )
        if "engine" in (own := row["trainers"]["kit"]):
            lines.append(
                f"  For each token, the kit's {own['engine']} dispatches "
                f"{own['operations_per_token']:.0f} operations. Waits for the device: "
                f"{own['waits_per_token']:g}."
            )
            lines += [f"  {line}" for line in own["fallbacks"]]
    return "\n".join(lines)
