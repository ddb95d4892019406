"""Measure what mirroring one checkpoint costs the training process.

python -m tests.hub.loopback_cost
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kit.hub.mirror.sync import Mirror
from kit.runs import checkpoints
from kit.runs.files import write_json

ADAPTER_BYTES = 20 * 10**6  # SmolLM2-135M at rank 16; Adam's state is twice that


def measure(run):
    write_json(run / "run.json", {"format": 1, "id": "cost"})
    mirror, blocked, spent = Mirror(run, "cost"), [], []
    for step in range(1, 6):
        sizes = {checkpoints.WEIGHTS: ADAPTER_BYTES, checkpoints.OPTIMIZER: 2 * ADAPTER_BYTES}
        files = {name: os.urandom(size) for name, size in sizes.items()}
        checkpoints.write(checkpoints.folder_of(run, step), files)
        checkpoints.prune(run, 2, None)
        clock, processor = time.perf_counter(), time.process_time()
        mirror.push()
        blocked.append(time.perf_counter() - clock)
        assert mirror.close()
        spent.append(time.process_time() - processor)
    print(
        f"push: {1000 * statistics.median(blocked):.1f} ms; CPU: {statistics.median(spent):.2f} s"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(Path(sys.argv[1]))
    else:
        from tests.hub.loopback import Hub

        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, "-m", __spec__.name, f"{home}/run"]
            subprocess.run(command, env=os.environ | Hub(Path(home), None).env, check=True)
