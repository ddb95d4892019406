"""Makes Unsloth take its GPU code on a CPU. Call `install` before importing it, in a new process.

Unsloth's loader, its patched layers and its Triton kernels (in Triton's interpreter) are real, and
so is fp16. Only Unsloth is told of a T4, and whatever it sends to the card stays on the CPU. This
shows what is computed, and nothing about speed, memory, CUDA's own kernels or compilation.
"""

import os
import sys
from dataclasses import replace
from functools import partial, partialmethod
from types import SimpleNamespace

T4 = SimpleNamespace(
    name="Tesla T4",
    major=7,
    minor=5,
    total_memory=15 * 2**30,
    multi_processor_count=40,
    max_threads_per_multi_processor=1024,
)
CUDA = {
    "current_device": 0,
    "default_stream": SimpleNamespace(cuda_stream=1),
    "device_count": 1,
    "get_device_capability": (T4.major, T4.minor),
    "get_device_name": T4.name,
    "get_device_properties": T4,
    "is_available": True,
    "is_bf16_supported": False,
    "is_current_stream_capturing": False,
    "mem_get_info": (T4.total_memory, T4.total_memory),
    "set_device": None,
    "synchronize": None,
}


def only_to_unsloth(answer, real, *args, **kwargs):
    asker = sys._getframe(1).f_globals.get("__name__", "").lower()
    return answer if asker.startswith("unsloth") else real(*args, **kwargs)


def install():
    os.environ |= {
        "TORCHDYNAMO_DISABLE": "1",
        "TRITON_INTERPRET": "1",
        "UNSLOTH_RMSNORM_MULTIROW": "0",
        "UNSLOTH_TRITON_FAST_LAUNCH": "0",
    }
    import bitsandbytes
    import torch
    from triton.backends.nvidia import driver

    def moved(device):
        named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
        return "cpu" if named or type(device) is int else device

    class StayOnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            kwargs = {k: moved(v) if k == "device" else v for k, v in (kwargs or {}).items()}
            return func(*([*map(moved, args)] if func is torch.Tensor.to else args), **kwargs)

    def autocast(self, real, device_type, *args, **kwargs):
        real(self, moved(device_type), *args, **kwargs)

    StayOnCpu().__enter__()
    for name, answer in CUDA.items():
        setattr(torch.cuda, name, partial(only_to_unsloth, answer, getattr(torch.cuda, name)))
    torch._C._cuda_getCurrentRawStream = lambda *_: 0
    torch.autocast.__init__ = partialmethod(autocast, torch.autocast.__init__)
    torch.set_autocast_dtype("cpu", torch.float16)
    for name in ("custom_fwd", "custom_bwd"):
        on_cpu = getattr(torch.amp, name)(device_type="cpu")
        setattr(torch.amp, name, lambda device_type, on_cpu=on_cpu: on_cpu)

    # Unsloth turns 4 bits off unless it finds the driver and these kernels. None can be called.
    driver.libcuda_dirs = lambda: []
    kernels = [f"cdequantize_blockwise_{x}" for x in ("fp32", "fp32_nf4", "fp16_nf4", "bf16_nf4")]
    for name in (*kernels, "cgemm_4bit_inference_naive_fp16", "cgemm_4bit_inference_naive_bf16"):
        setattr(bitsandbytes.functional.lib, name, SimpleNamespace(restype=None))


def load_as_on_a_t4():
    """Give Unsloth's loader a card's options, less the one that only CUDA can heed."""
    from kit.hardware import Hardware
    from kit.model import backend, load

    t4, loader = Hardware(T4.name, 14.7, (7, 5)), backend.unsloth().FastLanguageModel
    with_unsloth, from_pretrained = load._with_unsloth, loader.from_pretrained

    def on_the_card(source, how, config):
        assert how.precision == "fp16"
        return with_unsloth(source, replace(how, hardware=t4), config)

    load._with_unsloth = load._with_transformers = (
        on_the_card  # a CPU's choice for a model that sees
    )
    loader.from_pretrained = lambda name, device_map, **rest: from_pretrained(name, **rest)
