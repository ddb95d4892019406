"""A model's frozen weights, split among the processes by PyTorch's FSDP2.

A unit, which is a layer or the embedding, is whole only while it is in use. FSDP's own hooks expect
every process to make the same passes, but ours differ: batches are sized by tokens, tied groups are
skipped, and one process evaluates. So before each gather the processes say which unit they need,
and one that has finished takes part until all have. The adapter is small, and each has all of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import count
from typing import Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from kit import ranks
from kit.model import adapter

P = ParamSpec("P")
T = TypeVar("T")

_NONE = -1  # what a process that has finished asks for


class _Unit(nn.Module):
    """Holds some modules for FSDP. It is never called, so FSDP's own hooks never run."""

    def __init__(self, parts: list[Any]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def frozen(self) -> set[nn.Parameter]:
        return {p for name, p in self.named_parameters() if p.ndim > 1 and ".lora_" not in name}


class _Exchange:
    """The units of every sharded model, which all processes number alike."""

    def __init__(self) -> None:
        self.group: Any = distributed.new_group(backend="gloo", timeout=ranks.LONGEST_WAIT)
        self.units: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.numbers, self.whole = count(), _NONE
        ranks.before_meeting.append(self.serve)

    def bring(self, number: int) -> None:
        if number != self.whole:
            self._round(number)

    def serve(self) -> None:
        while self._round(_NONE):
            pass

    def _round(self, own: int) -> bool:
        """Gather each unit that some process needs, and keep this one's. Say if there were any."""
        if self.whole in self.units:
            self.units[self.whole].reshard()
        self.whole, wishes = own, torch.empty(ranks.count(), 1, dtype=torch.long)
        distributed.all_gather([*wishes], torch.tensor([own]), self.group)
        for number in (asked := sorted({*wishes.flatten().tolist()} - {_NONE})):
            try:
                self.units[number].unshard()
            except torch.OutOfMemoryError:  # the others are in this gather, so it can't be retried
                raise SystemExit("Memory ran out gathering a layer. Lower batch_tokens.") from None
            if number != own:
                self.units[number].reshard()
        return bool(asked)


_exchange = functools.cache(_Exchange)


def _units_of(model: Any) -> list[_Unit]:
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    layers = (m for m in model.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer))
    parts = [[*ends]] if ends[0].weight is ends[1].weight else [[end] for end in ends]
    return [*map(_Unit, [*parts, *([layer] for layer in layers)])]


def split(model: Any, on_gpu: bool) -> None:
    """Leave this process with its share of a model that is on the CPU, and move it to its card."""
    adapter.assign(model, ranks.on_first(lambda: adapter.snapshot(model)))
    exchange, device = _exchange(), "cuda" if on_gpu else "cpu"
    mesh = init_device_mesh(device, (ranks.count(),))
    for unit in _units_of(model):
        frozen, number = unit.frozen(), next(exchange.numbers)
        owners = (m for m in unit.modules() if frozen & {*m.parameters(recurse=False)})
        for module in {*unit.parts, *owners}:
            _gather_for(module, unit, number)
        fully_shard(unit, mesh=mesh, ignored_params={*unit.parameters()} - frozen)
        exchange.units[number] = unit
    model.to(device)
    model._is_accelerate_prepared = True  # or Accelerate would wrap it for DDP, which can't be


def _gather_for(module: Any, unit: _Unit, number: int) -> None:
    def bring(*_: object, keeps_alive: object = unit) -> None:
        _exchange().bring(number)

    def bring_for_backward(module: Any, inputs: Any, outputs: Any) -> None:
        for output in tree_leaves(outputs):
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(bring)

    module.bring = bring
    module.register_forward_pre_hook(bring)
    module.register_forward_hook(bring_for_backward)


def is_sharded(module: Any) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in module.parameters())


def jointly(work: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that runs a model. If any is sharded, it returns once all processes have."""

    @functools.wraps(work)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        own = functools.partial(work, *args, **kwargs)
        return ranks.together(own) if ranks.before_meeting else own()

    return run


def bytes_saved(model: Any, processes: int) -> int:
    """Return what sharding saves each process, which holds up to two units and a copy of one."""
    sizes = [sum(p.numel() * p.element_size() for p in u.frozen()) for u in _units_of(model)]
    return sum(sizes) - sum(sizes) // processes - 3 * max(sizes)
