"""A stand-in for a card, whose tensors can't be mixed with the CPU's. Their values are on the CPU.

python -m tests.second_device MODEL FOLDER [plant] trains, resumes and evaluates a run on it.
It says nothing of CUDA's kernels, Unsloth or 4 bits.
"""

import sys

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("second")
DEVICE = torch.device("second", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        made = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        made.held = values
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    def _assign(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    data = property(torch.Tensor.detach, _assign)

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.held})"


def _dispatch(func, args, kwargs):
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    there = {id(one.held): one for one in given if isinstance(one, OnDevice)}
    stays = bool(there)
    if func.overloadpacket is aten.copy_:
        stays = isinstance(args[0], OnDevice)
    elif there:  # as on CUDA, only a scalar or an index may be the CPU's
        indexes = func.overloadpacket in (aten.index, aten.index_put, aten.index_put_)
        indexes |= func.overloadpacket is aten._index_put_impl_
        operands = [args[0], *args[2:3]] if indexes else given
        if not all(isinstance(one, OnDevice) or one.ndim == 0 for one in operands):
            raise RuntimeError(f"{func} got tensors on two devices")
    if target := kwargs.get("device"):
        stays = target.type == DEVICE.type
        kwargs = kwargs | {"device": torch.device("cpu") if stays else target}
    if stays and kwargs.get("generator"):
        raise RuntimeError(f"{func} got the CPU's generator")
    args, kwargs = tree_map_only(OnDevice, lambda one: one.held, (args, kwargs))
    result, changed = func(*args, **kwargs), there if func._schema.is_mutable else {}

    def placed(values):
        return changed[id(values)] if id(values) in changed else OnDevice(values)

    return tree_map_only(torch.Tensor, placed, result) if stays else result


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


class Lists(TorchFunctionMode):
    """torch turns a Python list into a tensor below the dispatcher, so that is done here."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.new_tensor:
            like = {"dtype": args[0].dtype, "device": args[0].device}
            func, args, kwargs = torch.tensor, args[1:], like | kwargs
        if func in (torch.tensor, torch.as_tensor) and DEVICE.type in str(kwargs.get("device")):
            return func(*args, **kwargs | {"device": None}).to(DEVICE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and type(args[1]) is list:
            args = args[0], torch.tensor(args[1]), *args[2:]
        return func(*args, **kwargs)


def _moved(model):
    new = {p: torch.nn.Parameter(p.to(DEVICE), p.requires_grad) for p in model.parameters()}
    for module in model.modules():
        module._parameters = {name: new.get(p) for name, p in module._parameters.items()}
        module._buffers = tree_map_only(torch.Tensor, lambda b: b.to(DEVICE), module._buffers)
    return model


def install():
    """Have the kit load models onto the device, and Accelerate train there."""
    from accelerate import PartialState
    from transformers import TrainingArguments

    from kit.model import build

    for name in ("empty_cache", "manual_seed_all", "synchronize"):
        setattr(torch.second, name, lambda *_: None)
    torch.accelerator.empty_cache = lambda: None
    torch.second.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.second.get_rng_state = lambda *_: torch.get_rng_state()
    torch.second.set_rng_state = lambda *_: None
    autocast, start, build_policy = (
        torch.autocast.__init__,
        PartialState.__init__,
        build.build_policy,
    )

    def without_autocast(self, device_type, *args, **kwargs):
        autocast(self, "cpu", enabled=False)

    def on_device(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.device = DEVICE

    def backward(*args, **kwargs):  # torch leaves a mode while it handles `backward` itself
        with Lists():
            return torch.autograd.graph._engine_run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = backward
    torch.autocast.__init__, PartialState.__init__ = without_autocast, on_device
    TrainingArguments.device = property(lambda self: self._setup_devices and DEVICE)
    build.build_policy = lambda model, *rest: build_policy(_moved(model), *rest)


def main(model, folder, plant=False):
    import kit
    from kit.bench.workload import noise
    from kit.model import decode
    from kit.train import arguments

    install()
    common = arguments.common
    arguments.common = lambda *args: common(*args) | {"optim": "adamw_torch"}  # not the fused one
    task = kit.load_task("lookup")
    sizes = {
        "groups": 2,
        "group_size": 4,
        "max_new_tokens": 10,
        "eval_episodes": 4,
        "validation_episodes": 2,
    }
    for steps in (2, 3):
        policy = kit.load_model(model, backend="transformers", precision="fp16", lora_rank=4)
        assert policy.engine.device == DEVICE and policy.engine.pace == decode.Pace(8)
        if plant:
            policy.engine.decoder._final_gain = policy.engine.decoder._final_gain.cpu()
        run = kit.Run(folder, warm_start_steps=2, steps=steps, beta=0.1, **sizes)
        kit.warm_start(policy, task, run)
        kit.grpo(policy, task, run, rewards=[noise], teachers=[model])
    kit.evaluate(policy, task, run)
    print(policy.engine.name, [row["step"] for row in run.metrics() if row["stage"] == "grpo"])


if __name__ == "__main__":
    with Lists(), Operations():
        main(*sys.argv[1:])
