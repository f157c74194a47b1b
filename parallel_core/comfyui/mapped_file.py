"""Opens a safetensors file as read-only views, which take no memory until they are read.

safetensors' own reader maps the file copy-on-write. Windows charges all of such a mapping to its
commit limit, in each process that opens the file.
"""

import json
import math
import mmap
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # The format itself sets this limit.
# This maps the format's names for dtypes to torch's. An older torch lacks some of them.
_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
}
_WRITING_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_LEAVE_VALUES_ALONE = {"requires_grad_", "detach_"}


class DamagedFile(ValueError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(
            f"{path.name} cannot be read: it is truncated, damaged or not a model file ({reason}). "
            "Download or copy it again."
        )


@dataclass(frozen=True)
class _Entry:
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int  # This many bytes of the file come before the tensor.

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


class MappedFile:
    """A safetensors file whose header has been read, and checked against the file's length.

    It is needed only while a model is opened. The views that it makes outlive it.
    """

    def __init__(self, path: Path) -> None:
        self._path, size = path, path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if length > min(size - _LENGTH_BYTES, _LONGEST_HEADER):
                raise DamagedFile(path, "it does not start with a safetensors header")
            text = file.read(length)
        try:
            header = {**json.loads(text)}
            self.metadata: dict[str, str] | None = header.pop("__metadata__", None)
            start = _LENGTH_BYTES + length
            self._entries = {name: self._entry(header[name], start) for name in sorted(header)}
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise DamagedFile(path, f"its header is not valid: {error}") from error
        if (end := max((entry.end for entry in self._entries.values()), default=0)) > size:
            raise DamagedFile(path, f"it has {size} bytes, and its header describes {end}")

    def tensors(self) -> dict[str, torch.Tensor]:
        """Map the file, for as long as any of the returned views lives.

        Outside `CopyOnWrite`, a write to one of them crashes the process.
        """
        with self._path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return {name: _view(mapping, entry) for name, entry in self._entries.items()}

    def _entry(self, described: dict[str, Any], data_start: int) -> _Entry:
        dtype = getattr(torch, _DTYPES.get(described["dtype"], ""), None)
        if dtype is None:
            raise NotImplementedError(
                f"{self._path.name} has weights of the type {described['dtype']}, which this pack "
                "or this torch does not know. Update both, or use an fp8 or 16-bit file."
            )
        (first, last), shape = described["data_offsets"], tuple(described["shape"])
        entry = _Entry(dtype, shape, data_start + first)
        is_counted = all(type(number) is int and number >= 0 for number in (first, *shape))
        if not is_counted or entry.end != data_start + last:
            raise ValueError("a tensor's shape does not match its bytes")
        return entry


class CopyOnWrite(TorchFunctionMode):
    """While this mode is on, a read-only view that is written to becomes a private copy first.

    ComfyUI's loader rearranges a few weights in place, as those saved under diffusers' names.
    """

    def __init__(self, views: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._views = {view.data_ptr(): view for view in views if view.numel()}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if writes_in_place(func) and args and isinstance(target := args[0], torch.Tensor):
            self._make_writable(target)
        return func(*args, **kwargs or {})

    def _make_writable(self, target: torch.Tensor) -> None:
        if type(target) not in (torch.Tensor, torch.nn.Parameter):
            return  # A subclass, such as a quantised weight, may have no storage to look at.
        view = self._views.get(target.untyped_storage().data_ptr())
        if view is target:
            target.data = target.clone()
        elif view is not None:
            raise NotImplementedError(
                "ComfyUI changes part of a weight as it opens this file, which is mapped "
                "read-only. Start ComfyUI with --disable-mmap."
            )


def writes_in_place(func: Callable[..., object]) -> bool:
    """Whether this function of torch's changes the values of its first argument."""
    name = getattr(func, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__")
    return name in _WRITING_OPERATORS or (is_in_place and name not in _LEAVE_VALUES_ALONE)


def _view(mapping: mmap.mmap, entry: _Entry) -> torch.Tensor:
    if entry.end == entry.start:
        return torch.empty(entry.shape, dtype=entry.dtype)
    count = math.prod(entry.shape)
    flat = torch.frombuffer(mapping, dtype=entry.dtype, count=count, offset=entry.start)
    return flat.view(entry.shape)
