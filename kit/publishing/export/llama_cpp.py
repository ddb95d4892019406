"""A GGUF file as a policy, run by llama.cpp's own server."""

from __future__ import annotations

import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import httpx

from kit.seeds import seed_of
from kit.types import KitError, Query, Reply, Sampling

if TYPE_CHECKING:
    from kit.model.renderer import Renderer

SERVER = "llama-server"


@dataclass(frozen=True)
class ServedPolicy:
    """The server tokenises each prompt itself, as it will for anyone who uses the file."""

    client: httpx.Client
    renderer: Renderer

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        return [[self._reply(query, i, sampling) for i in range(n)] for query in queries]

    def _reply(self, query: Query, index: int, sampling: Sampling) -> Reply:
        prompt, begun = self.renderer.begin(query)
        request = {
            "prompt": self.renderer.tokenizer.decode(prompt, clean_up_tokenization_spaces=False),
            "n_predict": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": 0,
            "seed": seed_of(query.seed, index) % 2**31,
            "return_tokens": True,
        }
        try:
            response = self.client.post("/completion", json=request)
            if response.is_error and "Failed to parse" in response.text:
                return Reply("")  # it withholds a reply whose bytes aren't UTF-8
            answer = response.raise_for_status().json()
        except httpx.HTTPError as error:
            raise KitError(f"{SERVER} failed while it ran the GGUF file: {error}") from None
        ids = tuple(answer["tokens"])
        return Reply(
            self.renderer.read(query, ids, begun), ids, prompt, answer["stop_type"] == "limit"
        )


@contextmanager
def serving(file: Path, context: int) -> Iterator[httpx.Client]:
    """Run the server on a socket in a private folder, where no one else can reach it."""
    import torch

    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        socket = f"{folder}/llama.sock"
        options = ["--host", socket, "--ctx-size", str(context), "--parallel", "1"]
        options += ["--cache-ram", "0", "--threads", str(torch.get_num_threads())]
        server = subprocess.Popen([SERVER, "--model", file, *options], stdout=log, stderr=log)
        transport = httpx.HTTPTransport(uds=socket)
        try:
            with httpx.Client(transport=transport, base_url="http://llama", timeout=None) as client:
                while not _is_ready(client):
                    if server.poll() is not None:
                        lines = Path(log.name).read_text("utf-8", "replace").splitlines()
                        said = "\n".join(lines[-6:])
                        raise KitError(f"{SERVER} can't load the GGUF file. It said:\n{said}")
                    time.sleep(0.05)
                yield client
        finally:
            server.kill()
            server.wait()


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
