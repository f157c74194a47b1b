"""Torch's global switches that choose kernels and their precision, as plain data.

Packs set them in ComfyUI's process, at any time. So the host reads them before each request that
computes, and the workers follow. They are also a part of the keys of CUDA graphs and of proofs.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch

Value = bool | int | str | torch.dtype | tuple[bool, ...]
TorchFlags = dict[str, Value]


class _Flag(NamedTuple):
    read: Callable[[], Value]
    write: Callable[[Any], object]


def _attribute(path: str) -> _Flag:
    """A flag that is set by assignment, at this path within `torch`."""
    owner, _, name = path.rpartition(".")
    return _Flag(
        partial(attrgetter(path), torch),
        lambda value: setattr(attrgetter(owner)(torch), name, value),
    )


def _functions(getter: str, setter: str, *arguments: str) -> _Flag:
    """A flag that is read and set by the functions at these paths within `torch`."""
    return _Flag(
        lambda: attrgetter(getter)(torch)(*arguments),
        lambda value: attrgetter(setter)(torch)(*arguments, value),
    )


def _reduction(kind: str) -> _Flag:
    """A newer torch takes a second value with this flag, which says whether K may be split."""
    matmul, name = torch.backends.cuda.matmul, f"allow_{kind}_reduced_precision_reduction"

    def read() -> Value:
        is_allowed = getattr(matmul, name)
        return is_allowed if getattr(matmul, f"{name}_split_k", True) else (is_allowed, False)

    return _Flag(read, partial(setattr, matmul, name))


_ATTRIBUTES = (
    *("cuda.matmul.allow_fp16_accumulation", "mkldnn.enabled", "mkldnn.deterministic"),
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32"),
    # These come after the older flags for TF32, since setting one of those overwrites them.
    *(f"{path}.fp32_precision" for path in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")),
    *(f"{path}.fp32_precision" for path in ("mkldnn.matmul", "mkldnn.conv")),
)
_CUDA = "backends.cuda"
_FLAGS: dict[str, _Flag] = {
    "float32_matmul_precision": _functions(
        "get_float32_matmul_precision", "set_float32_matmul_precision"
    ),
    **{path: _attribute(f"backends.{path}") for path in _ATTRIBUTES},
    **{f"{kind}_reduced_precision_reduction": _reduction(kind) for kind in ("fp16", "bf16")},
    **{
        f"{kernel}_sdp": _functions(f"{_CUDA}.{kernel}_sdp_enabled", f"{_CUDA}.enable_{kernel}_sdp")
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    "fp16_bf16_reduction_math_sdp": _functions(
        f"{_CUDA}.fp16_bf16_reduction_math_sdp_allowed",
        f"{_CUDA}.allow_fp16_bf16_reduction_math_sdp",
    ),
    "blas_library": _Flag(
        lambda: attrgetter("name")(torch.backends.cuda.preferred_blas_library()).lower(),
        torch.backends.cuda.preferred_blas_library,
    ),
    # `set_deterministic_debug_mode` is the integer form of `use_deterministic_algorithms`.
    "deterministic": _functions("get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    **{
        f"{device}_autocast": _functions("is_autocast_enabled", "set_autocast_enabled", device)
        for device in ("cuda", "cpu")
    },
    **{
        f"{device}_autocast_dtype": _functions("get_autocast_dtype", "set_autocast_dtype", device)
        for device in ("cuda", "cpu")
    },
}


def current() -> TorchFlags:
    """Return the flags that are in force on this thread."""
    return {name: value for name in _FLAGS if (value := _read(name)) is not None}


def use(flags: Mapping[str, object]) -> None:
    """Put `flags` in force. They may come from another machine, with another version of torch."""
    for name, value in flags.items():
        parts = value if isinstance(value, tuple) else (value,)
        if name not in _FLAGS or not all(isinstance(p, int | str | torch.dtype) for p in parts):
            raise ValueError(f"{name!r} is none of the flags that a worker takes, or is not plain.")
    for name, flag in _FLAGS.items():
        if name in flags and flags[name] != _read(name):
            with suppress(AttributeError):  # This torch lacks the flag, and so its kernels too.
                flag.write(flags[name])


def _read(name: str) -> Value | None:
    """An older torch lacks some flags, and an older flag raises if a newer one contradicts it."""
    try:
        value = _FLAGS[name].read()
    except (AttributeError, RuntimeError):
        return None
    return "ieee" if value == "none" else value  # An fp32 precision that is unset means that one.
