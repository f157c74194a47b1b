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


def encode(message: Any) -> list[Any]:
    frames: list[Any] = []
    # A ControlNet repeats one residual for several blocks. A held tensor keeps its address.
    known: dict[Any, tuple[int, torch.Tensor]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if type(value) not in (torch.Tensor, torch.nn.Parameter):
                return None
            key = (value.device, value.data_ptr(), value.shape, value.stride(), value.dtype)
            if key not in known:
                frames.append(as_bytes(value.detach().cpu()).numpy())  # not a view's whole storage
                known[key] = (len(frames), value)
            return (known[key][0], tuple(value.shape), value.dtype)

    head = io.BytesIO()
    Pickler(head, pickle.HIGHEST_PROTOCOL).dump(message)
    return [head.getvalue(), *frames]


def decode(frames: Sequence[bytearray]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> torch.Tensor:
            index, shape, dtype = reference
            if not frames[index]:
                return torch.empty(shape, dtype=dtype)
            return torch.frombuffer(frames[index], dtype=dtype).view(shape)

    return Unpickler(io.BytesIO(frames[0])).load()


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
