"""Measures a device and its links, in a second or two, on work like a denoiser's."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from ..comm.group import Group
from .machine import Link, Speed

_ROUNDS = 5
# A round lasts at least this long, which exceeds a time slice. So another process that shares the
# device lowers the measured speed, as it would slow a run.
_ROUND_SECONDS = 0.025
_TINY_OPERATORS = 96
# A real model is estimated to run this many times as much Python per operator as bare layers do.
_PYTHON_FACTOR = 3


def measure_speed(device: torch.device, dtype: torch.dtype, together: Group) -> Speed:
    """Time this device. The ranks of `together` run each test at once, as they do in a call."""
    on_gpu = device.type == "cuda"
    tokens, width, side = (4096, 3072, 128) if on_gpu else (1024, 512, 32)
    random = partial(torch.randn, device=device, dtype=dtype)

    def seconds(call: Callable[[], object]) -> float:
        together.all_reduce(torch.zeros(1, device=device))
        return _seconds(call, device)

    x, weight = random(tokens, width), random(2 * width, width)
    image, kernel = random(1, 320, side, side), random(320, 320, 3, 3)
    heads = random(1, width // 128, tokens, 128)
    large = random(4 * tokens, width)
    in_ram = torch.empty_like(large, device="cpu", pin_memory=on_gpu)

    def elementwise() -> None:  # It reads or writes the size of `large` nine times.
        torch.add(F.gelu(F.layer_norm(large, (width,)) * large[0], approximate="tanh"), large)

    tiny = nn.Sequential(
        *(layer for _ in range(_TINY_OPERATORS // 2) for layer in (nn.Linear(64, 64), nn.SiLU()))
    )
    run_tiny = partial(tiny.to(device, dtype), random(8, 64))
    eager = seconds(run_tiny) / _TINY_OPERATORS * _PYTHON_FACTOR
    convolve = partial(F.conv2d, image, kernel, padding=1)
    attend = partial(F.scaled_dot_product_attention, heads, heads, heads)
    return Speed(
        matmul=2 * tokens * weight.numel() / seconds(partial(F.linear, x, weight)),
        convolution=2 * side**2 * kernel.numel() / seconds(convolve),
        attention=4 * tokens * heads.numel() / seconds(attend),
        memory=9 * large.nbytes / seconds(elementwise),
        upload=large.nbytes / seconds(partial(torch.empty_like(large).copy_, in_ram)),
        kernel=_on_the_device(run_tiny, large) / _TINY_OPERATORS if on_gpu else eager,
        launch=eager,
    )


def measure_link(device: torch.device, group: Group) -> Link:
    """Time a tiny all-reduce for the latency, and a large all-to-all for the rate."""

    def seconds(call: Callable[[], object], repeats: int) -> float:
        """The number of repeats is fixed, because every rank must make as many calls."""
        call()
        return statistics.median(_timed(call, device, repeats) for _ in range(_ROUNDS))

    small = torch.zeros(64, device=device)
    each = (32 if device.type == "cuda" else 4) * 2**20 // group.size
    sizes = dict.fromkeys(range(group.size), each)
    large = torch.zeros(each * group.size, dtype=torch.uint8, device=device)
    latency = seconds(lambda: group.all_reduce(small), 8)
    transfer = seconds(lambda: group.all_to_all(large, sizes, sizes).wait(), 2)
    return Link(each * (group.size - 1) / max(transfer - latency, transfer / 2), latency)


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    call()  # In the first call, libraries choose their kernels.
    repeats = int(_ROUND_SECONDS / _timed(call, device, 1)) + 1
    return statistics.median(_timed(call, device, repeats) for _ in range(_ROUNDS))


def _timed(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - started) / repeats


def _on_the_device(call: Callable[[], object], large: torch.Tensor) -> float:
    """Return the GPU's own seconds. The launches queue behind long work, and so cost nothing."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(200):
        large.neg_()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000
