"""`python -m kit check`."""

from __future__ import annotations

import json
import time
from dataclasses import asdict
from typing import Annotated, Any

from typer import Exit, Option

from kit import hardware


def check(
    deep: Annotated[bool, Option(help="Also train with each back end and precision.")] = False,
    bench: Annotated[
        bool, Option(help="Also run the speed benchmark, offline, and end within ten minutes.")
    ] = False,
    model: Annotated[
        str | None, Option(help="For --deep and --bench. Default: random ones, offline.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Report the GPU, memory, precision, versions and back end."""
    deadline, failed = time.monotonic() + 9.5 * 60, False
    found = hardware.detect() if as_json else hardware.check_gpu()
    report: dict[str, Any] = asdict(found) | {
        "gpu": found.gpu,
        "precision": found.precision,
        "backend": hardware.default_backend(),
        "versions": hardware.versions(),
    }
    if not as_json:
        print("Versions:  " + ", ".join(f"{k} {v}" for k, v in report["versions"].items()))
    if deep:
        from kit.bench.deep import prove, table

        report["deep"] = prove(found, model)
        if not as_json:
            print(f"\n{table(report['deep'])}")
    if bench:
        from kit.bench import compare

        works = compare.heats(found, model, offline=True)
        report["bench"] = compare.race(found, works, steps=2, deadline=deadline)
        failed = compare.failed(report["bench"])
        if not as_json:
            print(compare.table(report["bench"]))
    if as_json:
        print(json.dumps(report))
    if failed or any(not row["ok"] for row in report.get("deep", ())):
        raise Exit(1)
