"""A stand-in for `vllm serve`, on loopback. It really runs the model, by default in bf16.

python -m tests.vllm_stand_in serve MODEL --port 8000 --enable-lora ...

It has the routes, flags, defaults and errors of vLLM 0.30 that the kit meets. Like vLLM, it reads
adapters from a path, and never forgets what it has computed under an adapter's name.
"""

import argparse
import json
import os
import queue
import socket
import threading
from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}


def _flags(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host", choices=["127.0.0.1"], default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tokenizer")
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--enable-lora", action="store_true")
    parser.add_argument("--max-lora-rank", type=int, default=16)
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    parser.add_argument("--generation-config", default="auto")
    parser.add_argument("--tensor-parallel-size", type=int)
    parser.add_argument("--data-parallel-size", type=int, default=1)
    parser.add_argument("--disable-uvicorn-access-log", action="store_true")
    return parser.parse_args(words)


class Refusal(Exception):
    pass


class Server:
    """`before` is called with each request's path and body, and is where a test makes trouble."""

    def __init__(self, words, updates_adapters=True):
        import torch
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from kit.model.general import GeneralEngine

        self.flags = flags = _flags(words)
        self.updates_adapters, dtype = updates_adapters, getattr(torch, flags.dtype)
        model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=dtype)
        self.model = get_peft_model(model, LoraConfig(r=1, target_modules="all-linear"))  # zero
        self.engine = GeneralEngine(self.model, dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(flags.tokenizer or flags.model)
        self.longest = flags.max_model_len or model.config.max_position_embeddings
        self.adapters, self.weights, self.requests, self.tokens = {}, {}, [], 0
        self.before, self._lock = lambda path, body: None, threading.Lock()
        self._waiting, self._port = queue.Queue(), flags.port
        threading.Thread(target=self._generate, daemon=True).start()
        self.start()

    def start(self):
        self.adapters, self.weights, self._open = {}, {}, set()
        self._http = _Http(("127.0.0.1", self._port), _Handler)
        self._http.stand_in, self._port = self, self._http.server_port
        self.url = f"http://127.0.0.1:{self._port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()
        for connection in [*self._open]:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def answer(self, path, body, key):
        self.requests.append((path, body))
        self.before(path, body)
        if path.startswith("/v1") and self.flags.api_key and key != f"Bearer {self.flags.api_key}":
            raise Refusal(401, "Unauthorized")
        routes = {"/v1/models": self._models, "/v1/completions": self._complete}
        routes |= {"/tokenize": self._tokenize, "/metrics": self._metrics}
        if self.updates_adapters:
            routes |= {"/v1/load_lora_adapter": self._load, "/v1/unload_lora_adapter": self._unload}
        if path not in routes:
            raise Refusal(404, "Not Found")
        return routes[path](**body)

    def _models(self):
        model = self.flags.model
        cards = [{"id": model, "root": model, "parent": None, "max_model_len": self.longest}]
        cards += [{"id": n, "root": root, "parent": model} for n, root in [*self.adapters.items()]]
        return {"object": "list", "data": cards}

    def _metrics(self):
        return f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}.0\n'

    def _tokenize(self, prompt, add_special_tokens=True):
        return {"tokens": self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)}

    def _load(self, lora_name, lora_path):
        with self._lock:
            if lora_name in self.adapters:
                raise Refusal(400, f"The lora adapter '{lora_name}' has already been loaded.")
            if not self.flags.enable_lora:
                raise Refusal(500, "LoRA is not enabled.")
            if not (config := Path(lora_path, "adapter_config.json")).exists():
                raise Refusal(404, f"Loading lora failed: No adapter found for {lora_path}")
            if (rank := json.loads(config.read_text())["r"]) > self.flags.max_lora_rank:
                raise Refusal(500, f"LoRA rank {rank} is greater than max_lora_rank.")
            if lora_name not in self.weights:
                self.weights[lora_name] = own = f"adapter{len(self.requests)}"
                self.model.load_adapter(lora_path, own)
            self.adapters[lora_name] = lora_path
        return "Success"

    def _unload(self, lora_name):
        with self._lock:
            if not self.adapters.pop(lora_name, None):
                raise Refusal(404, f"The lora adapter '{lora_name}' cannot be found.")
        return "Success"

    def _complete(self, model, prompt, max_tokens=16, **body):
        if model != self.flags.model and model not in self.adapters:
            raise Refusal(404, f"The model `{model}` does not exist.")
        if len(prompt) + max_tokens > self.longest:
            raise Refusal(400, f"This model's maximum context length is {self.longest} tokens.")
        own = self.model.generation_config.to_diff_dict()
        own = own if self.flags.generation_config == "auto" else {}
        max_tokens = min(max_tokens, own.get("max_new_tokens", max_tokens))
        shape = [max((_SAMPLING | own | body)[name], 0) for name in _SAMPLING]
        stop = {*body.get("stop_token_ids", ())}
        stop |= set() if body.get("ignore_eos") else {self.tokenizer.eos_token_id}
        seed = body.get("seed", len(self.requests))
        reaches_it = seed % self.flags.data_parallel_size == 0  # a load reaches only one replica
        weights = self.weights.get(model if reaches_it else None, "default")
        kind, reply = (weights, frozenset(stop), max_tokens, *shape), Future()
        self._waiting.put((kind, (tuple(prompt), seed), reply))
        ids, log_probs = reply.result()
        choice = {"finish_reason": "stop" if ids[-1] in stop else "length"}
        choice["token_ids"] = ids if body.get("return_token_ids") else None
        choice["logprobs"] = {"token_logprobs": log_probs} if "logprobs" in body else None
        return {"model": model, "choices": [choice]}

    def _generate(self):
        while True:
            batches, wait = defaultdict(list), None
            with suppress(queue.Empty):
                while True:
                    kind, *rest = self._waiting.get(timeout=wait)
                    batches[kind].append(rest)
                    wait = 0.02
            for kind, batch in batches.items():
                with self._lock:
                    replies = self._replies(kind, [request for request, _ in batch])
                for (_, future), reply in zip(batch, replies, strict=True):
                    self.tokens += len(reply[0])
                    future.set_result(reply)

    def _replies(self, kind, requests):
        import torch

        from kit.model.batching import Budget
        from kit.types import Sampling

        weights, stop, *shape = kind
        self.model.set_adapter(weights)
        how, budget = Sampling(*shape), Budget(4096, 4096, 200_000)
        with torch.no_grad():
            replies = self.engine.generate(requests, how, stop, budget)[0]
            if self.flags.logprobs_mode == "processed_logprobs":
                return [(reply.ids, reply.log_probs) for reply in replies]
            pairs = [(p, reply.ids) for (p, _), reply in zip(requests, replies, strict=True)]
            raw = self.engine.scores(pairs)[..., 0].tolist()
        return [(ids, row[: len(ids)]) for (_, ids), row in zip(pairs, raw, strict=True)]


class _Http(ThreadingHTTPServer):
    request_queue_size, block_on_close = 1024, False

    def handle_error(self, request, address):
        """A client may hang up."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server.stand_in
        server._open.add(self.connection)
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        try:
            status, answer = 200, server.answer(self.path, body, self.headers["Authorization"])
        except Refusal as refusal:
            status, answer = refusal.args[0], {"error": {"message": refusal.args[1]}}
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
        server._open.discard(self.connection)

    do_POST = do_GET

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    import sys

    Server(sys.argv[1:], os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1")
    threading.Event().wait()
