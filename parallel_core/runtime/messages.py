"""Messages between the host and its own child processes, over their pipes.

A message is a list of frames: a pickle, then the raw bytes of each tensor in it. It holds no class
of this package, because ComfyUI imports the package under another name than the workers do.
"""

import io
import pickle
import struct
from collections.abc import Sequence
from typing import IO, Any

import torch

from ..comm.group import as_bytes

# Python's start-up may print before the worker has the pipe to itself. Messages follow this line.
GREETING = b"distri worker\n"
# The host's answer to a vote. No pickle is this short, so a worker can tell it from a request.
VERDICTS: tuple[list[Any], list[Any]] = ([b"n"], [b"y"])

_LENGTH = struct.Struct("<Q")


class _Pickler(pickle.Pickler):
    def __init__(self, head: IO[bytes]) -> None:
        super().__init__(head, pickle.HIGHEST_PROTOCOL)
        self.frames: list[Any] = []
        # A ControlNet repeats one residual for several blocks. A held tensor keeps its address.
        self._known: dict[Any, tuple[int, torch.Tensor]] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None
        key = (value.device, value.data_ptr(), value.shape, value.stride(), value.dtype)
        if key not in self._known:
            self.frames.append(as_bytes(value.detach().cpu()).numpy())  # not a view's whole storage
            self._known[key] = (len(self.frames), value)
        return (self._known[key][0], tuple(value.shape), value.dtype)


class _Unpickler(pickle.Unpickler):
    def __init__(self, frames: Sequence[bytearray]) -> None:
        super().__init__(io.BytesIO(frames[0]))
        self._frames = frames
        self._tensors: dict[int, torch.Tensor] = {}  # by frame, so that a repeat stays one tensor

    def persistent_load(self, reference: Any) -> torch.Tensor:
        index, shape, dtype = reference
        if not self._frames[index]:
            return torch.empty(shape, dtype=dtype)
        if index not in self._tensors:
            self._tensors[index] = torch.frombuffer(self._frames[index], dtype=dtype).view(shape)
        return self._tensors[index]


def encode(message: Any) -> list[Any]:
    head = io.BytesIO()
    pickler = _Pickler(head)
    pickler.dump(message)
    return [head.getvalue(), *pickler.frames]


def decode(frames: Sequence[bytearray]) -> Any:
    return _Unpickler(frames).load()


def write(stream: IO[bytes], frames: Sequence[Any]) -> None:
    stream.write(b"".join(map(_LENGTH.pack, [len(frames), *map(len, frames)])))
    for frame in frames:
        stream.write(frame)
    stream.flush()


def read(stream: Any) -> list[bytearray]:
    """The next message's frames. Raises EOFError once the other process is gone."""

    def exactly(size: int) -> bytearray:
        buffer = bytearray(size)
        if stream.readinto(buffer) != size:
            raise EOFError
        return buffer

    (count,) = _LENGTH.unpack(exactly(_LENGTH.size))
    return [exactly(size) for (size,) in _LENGTH.iter_unpack(exactly(count * _LENGTH.size))]
