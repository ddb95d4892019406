"""How to start a vLLM server that the kit can train with."""

from __future__ import annotations

import shlex

REQUIREMENT = "vllm==0.30.0"
VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that --max-lora-rank takes


def words(model: str, lora_rank: int, max_length: int) -> list[str]:
    rank = next((rank for rank in _RANKS if rank >= lora_rank), lora_rank)
    return [
        *("vllm", "serve", model, "--host", "127.0.0.1", "--max-model-len", str(max_length)),
        *("--enable-lora", "--max-lora-rank", str(rank)),
        *("--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"),
    ]


def line(model: str, lora_rank: int, max_length: int) -> str:
    return f"{VARIABLE}=1 {shlex.join(words(model, lora_rank, max_length))}"
