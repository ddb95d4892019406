"""What a job with `server=True` runs: vLLM on its last cards, and the worker on the others.

python -m kit.hub.jobs.with_server WORKER'S ARGUMENTS
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from kit.hub.jobs import archive
from kit.model import own_adapter
from kit.model.load import MAX_LENGTH, RANK
from kit.model.server import command
from kit.model.server.client import Client, Trouble

_SECONDS_TO_START = 20 * 60


def _on_cards(cards: range) -> dict[str, str]:
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(map(str, cards))}


def _vllm(loading: dict[str, Any], cards: int, port: int) -> list[str]:
    """vLLM gets packages of its own, because it needs other versions than training does."""
    base, own = own_adapter.with_base(loading["model"], "")
    rank = own_adapter.config_of(own_adapter.folder_of(own)).r if own else 0
    limits = rank or loading.get("lora_rank", RANK), loading.get("max_length", MAX_LENGTH)
    return [
        *("uv", "tool", "run", "--from", command.REQUIREMENT, *command.words(base, *limits)),
        *("--tensor-parallel-size", str(cards), "--port", str(port)),
        "--disable-uvicorn-access-log",
    ]


def _has_started(server: subprocess.Popen[bytes], client: Client) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_START
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(Trouble):
            return bool(client.models())
        time.sleep(1)
    return False


def main(arguments: list[str]) -> int | str:
    job = archive.read_job(Path(arguments[-1]))
    training, serving = job["gpus"], job["server_gpus"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = Client(f"http://127.0.0.1:{port}")
    variables = _on_cards(range(training, training + serving)) | {command.VARIABLE: "1"}
    server = subprocess.Popen(_vllm(job["loading"], serving, port), env=variables)
    try:
        if not _has_started(server, client):
            return "Error: vLLM didn't start, so the job stops now. Its messages are above."
        variables = _on_cards(range(training)) | {archive.SERVER: client.url}
        return subprocess.call([sys.executable, *arguments], env=variables)
    finally:
        server.terminate()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
