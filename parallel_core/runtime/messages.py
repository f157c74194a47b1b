"""Messages between the host and its own child processes, over their pipes.

A message is a list of frames: a pickle, then the raw bytes of each tensor in it. It holds no class
of this package, because ComfyUI imports the package under another name than the workers do.
"""

import io
import pickle
import struct
from collections.abc import Hashable, Sequence
from typing import IO, Any, TypeGuard, cast

import torch

from ..comm.downloads import download
from ..comm.group import as_bytes

# A message's first frame is its structure, and each further one the bytes of a tensor.
Frames = list[bytes | memoryview]

# Python's start-up may print before the worker has the pipe to itself. Messages follow this line.
GREETING = b"distri worker\n"
# The host's answer to a vote. No pickle is this short, so a worker can tell it from a request.
VERDICTS: tuple[Frames, Frames] = ([b"n"], [b"y"])

_LENGTH = struct.Struct("<Q")
_Reference = tuple[int, tuple[int, ...], torch.dtype]  # A frame's index, a shape and a dtype.


class _Pickler(pickle.Pickler):
    """Pickles one message, and collects its plain `tensors`. Both ends use it."""

    def __init__(self, head: IO[bytes]) -> None:
        super().__init__(head, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        # A ControlNet repeats one residual for several blocks, so a tensor is known by its address.
        # Holding the tensor keeps that address from being used again.
        self._known: dict[Hashable, int] = {}

    def persistent_id(self, value: object) -> _Reference | None:
        if not is_plain_tensor(value):
            return None
        key = (value.device, value.data_ptr(), value.shape, value.stride(), value.dtype)
        if key not in self._known:
            self.tensors.append(value)
            self._known[key] = len(self.tensors)
        return (self._known[key], tuple(value.shape), value.dtype)


class _Unpickler(pickle.Unpickler):
    """Rebuilds one message, with tensors that share the memory of its frames."""

    def __init__(self, frames: Sequence[bytearray]) -> None:
        super().__init__(io.BytesIO(frames[0]))
        self._frames = frames
        self._tensors: dict[int, torch.Tensor] = {}  # A repeated tensor stays one tensor.

    def persistent_load(self, reference: _Reference) -> torch.Tensor:
        index, shape, dtype = reference
        if index not in self._tensors:
            self._tensors[index] = frame_tensor(self._frames[index], shape, dtype)
        return self._tensors[index]


def is_plain_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """A subclass, such as a quantised tensor, is more than its bytes, unless it says otherwise."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) or hasattr(type(value), "is_plain")


def tensor_frame(tensor: torch.Tensor) -> memoryview:
    """The bytes of the tensor's own values. A view does not take its whole storage along."""
    return as_bytes(tensor.detach().cpu()).numpy().data


def frame_tensor(frame: bytearray, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `tensor_frame`. The tensor shares the frame's memory."""
    if not frame:  # `frombuffer` refuses an empty buffer.
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(frame, dtype=dtype).view(shape)


def encode(message: object) -> Frames:
    head = io.BytesIO()
    pickler = _Pickler(head)
    pickler.dump(message)
    return [head.getvalue(), *map(tensor_frame, download(pickler.tensors))]


def decode(frames: Sequence[bytearray]) -> Any:
    return _Unpickler(frames).load()


def write(stream: IO[bytes], frames: Frames) -> None:
    stream.write(b"".join(map(_LENGTH.pack, [len(frames), *map(len, frames)])))
    for frame in frames:
        stream.write(frame)
    stream.flush()


def read(stream: IO[bytes]) -> list[bytearray]:
    """The next message's frames. Raises EOFError once the other process is gone."""

    def exactly(size: int) -> bytearray:
        buffer = bytearray(size)
        if cast(io.BufferedIOBase, stream).readinto(buffer) != size:
            raise EOFError
        return buffer

    (count,) = _LENGTH.unpack(exactly(_LENGTH.size))
    return [exactly(size) for (size,) in _LENGTH.iter_unpack(exactly(count * _LENGTH.size))]
