"""One measurement in a process of its own: a back end is chosen once, and so is peak memory."""

from __future__ import annotations

import importlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

LATE = "there was no time left"


def call(function: str, deadline: float | None = None, /, **arguments: Any) -> Any:
    """Run "module:function" in a new process. A failure comes back as {"error": its last line}.

    The `deadline` is by `time.monotonic`.
    """
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        command = [sys.executable, "-m", __name__, function, json.dumps(arguments), str(answer)]
        left = deadline and deadline - time.monotonic()
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=left, check=False
            )
        except subprocess.TimeoutExpired:
            return {"error": LATE}
        if answer.exists():
            return json.loads(answer.read_text())
    lines = done.stderr.strip().splitlines()
    killed = f"killed by signal {-done.returncode}, perhaps for memory"
    return {"error": killed if done.returncode < 0 or not lines else lines[-1]}


if __name__ == "__main__":
    module, _, name = sys.argv[1].partition(":")
    result = getattr(importlib.import_module(module), name)(**json.loads(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps(result))
