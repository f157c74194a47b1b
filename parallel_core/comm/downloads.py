"""Reads many tensors from a GPU at once, since every read makes the CPU wait for the GPU."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .group import as_bytes

# Joining takes as much memory again. Beyond this size, a wait is short beside the copy itself.
_JOINED_BYTES = 64 << 20


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors on the CPU, after one read for each device. A CPU's stay as they are."""
    result = list(tensors)
    by_device: defaultdict[torch.device, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            by_device[tensor.device].append(index)
    for indices in by_device.values():
        indices.sort(key=lambda index: tensors[index].nbytes)
        totals = accumulate(tensors[index].nbytes for index in indices)
        count = max(sum(total <= _JOINED_BYTES for total in totals), 1)
        # With the widest dtypes first, every tensor starts at a multiple of its own item size.
        joined = sorted(indices[:count], key=lambda index: -tensors[index].itemsize)
        for group in (joined, *([index] for index in indices[count:])):
            parts = [as_bytes(tensors[index].detach()) for index in group]
            flat = (torch.cat(parts) if len(parts) > 1 else parts[0]).cpu()
            for index, piece in zip(group, flat.split(list(map(len, parts))), strict=True):
                result[index] = piece.view(tensors[index].dtype).view(tensors[index].shape)
    return result


def differs(a: Tensor, b: Tensor) -> Tensor:
    """Whether two tensors differ in any bit, as a flag on their device, so that nothing waits."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return torch.tensor(True, device="cpu")
    # Comparing eight bytes at a time leaves an eighth as many results to reduce.
    x, y = as_bytes(a.detach()), as_bytes(b.detach())
    if not (len(x) % 8 or x.storage_offset() % 8 or y.storage_offset() % 8):
        x, y = x.view(torch.int64), y.view(torch.int64)
    return (x != y).any()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """CUDA has staged pageable memory when the copy returns, so the CPU need not wait for more."""
    return tensor.to(device, non_blocking=device.type == "cuda")
