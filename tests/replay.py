"""What a CUDA graph does, on a CPU: a step's operations are recorded once, and then run again.

A replay sees the tensors that the recording saw, and none of the Python that chose them.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kit.bench.operations import waits_in


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_data = func is torch.ops.aten.lift_fresh.default and args[0].ndim
        assert not is_data, "a step sends data from the host"
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result


def recorded(step):
    recorder = _Recorder()

    def record():
        with recorder:
            step()

    assert waits_in(record) == 0, "a step waits for the device"

    def replay():
        for func, args, kwargs, result in recorder.calls:
            pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
            for old, new in pairs:
                assert old.shape == new.shape, f"the shape of {func} depends on the data"
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    return replay
