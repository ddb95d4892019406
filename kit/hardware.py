"""What this machine is, and the choices that follow from it."""

from __future__ import annotations

import os
import platform
import sys
from dataclasses import dataclass
from importlib import metadata
from typing import ClassVar, Literal

import psutil

from kit.display import waiting

Precision = Literal["fp32", "fp16", "bf16"]

GIB = 2**30
LIBRARIES = (
    "torch",
    "unsloth",
    "unsloth_zoo",
    "accelerate",
    "trl",
    "transformers",
    "peft",
    "bitsandbytes",
    "datasets",
    "huggingface_hub",
)
NO_GPU_IN_COLAB = (
    "This notebook has no GPU. To turn one on, choose Runtime > Change runtime type > T4 GPU, "
    "then Run all again. Carrying on with the CPU, which is slower."
)


@dataclass(frozen=True)
class Hardware:
    """A card, or the CPU when `capability` is None."""

    name: str
    memory_gb: float
    capability: tuple[int, int] | None = None
    cpu_has_bf16: bool = False
    default_model: ClassVar[str] = "HuggingFaceTB/SmolLM2-135M-Instruct"  # seen to learn
    default_vision_model: ClassVar[str] = "HuggingFaceTB/SmolVLM-256M-Instruct"

    @property
    def gpu(self) -> bool:
        return self.capability is not None

    @property
    def precision(self) -> Precision:
        if self.capability is None:
            return "bf16" if self.cpu_has_bf16 else "fp32"
        # torch.cuda.is_bf16_supported() says yes on a T4, which only emulates it.
        return "bf16" if self.capability >= (8, 0) else "fp16"

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """Every precision that the machine computes in at full speed, its usual one first."""
        if self.cpu_has_bf16:
            return "bf16", "fp32"
        usual_first: tuple[Precision, ...] = ("bf16", "fp16", "fp32")
        return usual_first[usual_first.index(self.precision) :]

    def can_spare(self, size: int) -> bool:
        """Whether this many bytes can go to speed, and leave enough to train in."""
        return size <= 0.3 * self.memory_gb * GIB

    def needs_4bit(self, parameters: int, precision: str) -> bool:
        """Whether whole weights would leave too little memory to train in."""
        return parameters * (4 if precision == "fp32" else 2) > 0.55 * self.memory_gb * GIB

    def batch_tokens(self, weight_bytes: int, token_bytes: int) -> int:
        """Return how many tokens one backward pass may hold."""
        room = (self.memory_gb * GIB - weight_bytes) / 2
        if not self.gpu:
            room = min(room, 3.25 * GIB)  # a CPU gains nothing from larger batches
        return min(max(int(room / token_bytes) // 256 * 256, 256), 32_768)

    def cached_tokens(self, weight_bytes: int, token_bytes: int) -> int:
        """Return how many tokens' keys and values sampling may hold. Training waits meanwhile."""
        room = (self.memory_gb * GIB - weight_bytes) * 0.75
        return max(int((room if self.gpu else min(room, 3.25 * GIB)) / token_bytes), 256)

    def __str__(self) -> str:
        return f"{self.name}, {self.memory_gb:.1f} GB, {self.precision}"


def detect(cpu: bool = False) -> Hardware:
    import torch

    if torch.cuda.is_available() and not cpu:
        card = torch.cuda.get_device_properties(int(os.environ.get("LOCAL_RANK", 0)))
        return Hardware(card.name, round(card.total_memory / GIB, 1), (card.major, card.minor))
    name = f"CPU ({platform.machine()}, threads: {torch.get_num_threads()})"
    # All with AMX have these instructions too. ATEN_CPU_CAPABILITY may keep torch from using them.
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    has_bf16 &= torch.backends.cpu.get_cpu_capability() == "AVX512"
    return Hardware(name, round(psutil.virtual_memory().total / GIB, 1), cpu_has_bf16=has_bf16)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in LIBRARIES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found


def on_apple_silicon() -> bool:
    """There, Unsloth loads models for MLX, which aren't torch's."""
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")


def default_backend() -> str:
    lacks_unsloth = versions()["unsloth"] == "not installed" or on_apple_silicon()
    return "transformers" if lacks_unsloth else "unsloth"


def check_gpu() -> Hardware:
    """Print the card, its memory, and the precision and back end that the kit will use."""
    with waiting("Loading PyTorch", seconds=10):
        hardware = detect()
    print(f"Device:    {hardware.name}")
    print(f"Memory:    {hardware.memory_gb:.1f} GB")
    print(f"Precision: {hardware.precision}" + ", with fp32 adapters" * hardware.gpu)
    print(f"Back end:  {default_backend()}")
    if not hardware.gpu and "google.colab" in sys.modules:
        print(NO_GPU_IN_COLAB)
    return hardware
