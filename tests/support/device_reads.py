"""Counts on the CPU how often code would wait for a GPU to read values from it."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parallel_core import nested

_READS = {"item", "tolist", "equal", "allclose", "nonzero", "is_nonzero", "numpy"}
_READS |= {"__bool__", "__int__", "__float__", "__index__"}


class DeviceReads(TorchFunctionMode):
    """Within this, the tensors given to `place`, and all that is made of them, pose as a GPU's."""

    def __init__(self):
        super().__init__()
        self.reads = []
        self._storages = {}  # Holding a storage keeps its address from being used again.

    def place(self, value):
        for tensor in nested.tensors(value):
            self._storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return value

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, output = func.__name__, func(*args, **kwargs or {})
        given = nested.tensors([args, kwargs])
        if not any(tensor.untyped_storage().data_ptr() in self._storages for tensor in given):
            return output
        if func == Tensor.is_cpu.__get__:
            return False
        is_download = name == "cpu" or (name == "to" and "cpu" in args[1:])
        if is_download or name in _READS:
            self.reads.append(name)
        return torch.clone(output) if is_download else self.place(output)
