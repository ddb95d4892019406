"""Counts what decoding asks of the device for each token, which bounds its speed on a GPU.

The counts hardly depend on the device, so a CPU can take them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kit.model.policy import LoraPolicy
from kit.model.sample import Request
from kit.types import Sampling

# The host must wait for the device to read a value, or to learn the size of a result.
_READS = {"tolist", "cpu", "numpy"}
_BLOCKING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2"}


class _Operations(TorchDispatchMode):
    """Counts every operation that torch dispatches, views included."""

    operations = waits = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        self.waits += func.overloadpacket.__name__ in _BLOCKING
        return func(*args, **kwargs or {})


class _Reads(TorchFunctionMode):
    waits = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.waits += func.__name__ in _READS
        return func(*args, **kwargs or {})


def _counted(work: Callable[[], object]) -> torch.Tensor:
    with _Reads() as reads, _Operations() as counted:  # type: ignore[no-untyped-call]
        work()
    return torch.tensor([counted.operations, counted.waits + reads.waits])


def waits_in(work: Callable[[], object]) -> int:
    return int(_counted(work)[1])


def per_token(policy: LoraPolicy, requests: list[Request]) -> dict[str, float]:
    """Return what each further token adds to drawing replies that never stop early."""

    def count(tokens: int) -> torch.Tensor:
        return _counted(
            lambda: policy.engine.generate(requests, Sampling(tokens), (), policy.budget)
        )

    count(1)  # merges the adapter, which is done once
    operations, waits = ((count(33) - count(17)) / 16).tolist()
    return {"operations_per_token": operations, "waits_per_token": waits}
