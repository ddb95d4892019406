"""Runs the trainers in turn on each workload, and reports."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

from kit.bench.worker import call
from kit.bench.workload import Workload
from kit.hardware import Hardware, default_backend
from kit.progress import Bar


def contenders(hardware: Hardware) -> dict[str, tuple[str, str]]:
    """Map each name to its trainer and back end. A script has `kit.GRPOTrainer` for TRL's."""
    found = {
        "kit": ("run", default_backend()),
        "kit.GRPOTrainer": ("script", default_backend()),
        "trl": ("stock", "transformers"),
    }
    if hardware.gpu and default_backend() == "unsloth":
        found["unsloth"] = ("stock", "unsloth")
    return found


def race(
    hardware: Hardware, model: str, works: Sequence[Workload], steps: int, alone: bool
) -> list[dict[str, Any]]:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for work in Bar(works, desc="Benchmark", unit="workload"):
            common = {"model": model, "scratch": scratch, "work": astuple(work), "steps": steps}
            results = {
                name: call("kit.bench.timing:time_steps", kind=kind, backend=backend, **common)
                for name, (kind, backend) in contenders(hardware).items()
                if kind != "stock" or not alone
            }
            timed = [result for result in results.values() if "error" not in result]
            floor = min((result.pop("floor_seconds") for result in timed), default=None)
            for result in timed:
                result["tokens_per_second"] = work.generated / result["seconds"]
                result["times_floor"] = result["seconds"] / floor
                if "seconds" in results["kit"]:
                    result["kit_speedup"] = result["seconds"] / results["kit"]["seconds"]
            rows.append({"work": asdict(work), "floor_seconds": floor, "trainers": results})
    return rows


def table(rows: Sequence[dict[str, Any]]) -> str:
    lines = []
    for row in rows:
        lines += ["", str(Workload(**row["work"]))]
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
    return "\n".join(lines)
