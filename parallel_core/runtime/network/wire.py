"""Messages as JSON and raw tensors. Decoding builds only the plain types that are listed here."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..messages import Frames, frame_tensor, is_plain_tensor, tensor_frame

MAX_MESSAGE_BYTES = 2 << 30
MAX_JSON_BYTES = 16 << 20

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def encode(message: object) -> Frames:
    """Return the JSON, and then each tensor's bytes. Raises for anything but data."""
    frames: Frames = [b""]
    known: dict[int, object] = {}  # A ControlNet repeats one residual for several blocks.

    def plain(value: object) -> object:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if is_plain_tensor(value):
            if id(value) not in known:
                frames.append(tensor_frame(value))
                known[id(value)] = {"tensor": [len(frames) - 1, str(value.dtype), [*value.shape]]}
            return known[id(value)]
        if isinstance(value, list):
            return list(map(plain, value))
        if isinstance(value, tuple):
            return {"tuple": list(map(plain, value))}
        if isinstance(value, dict):
            return {"dict": [[plain(key), plain(item)] for key, item in value.items()]}
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if value is ...:
            return {"gap": None}
        raise ValueError(
            f"{getattr(value, '__qualname__', type(value).__qualname__)} is code or an object, and "
            "only data travels between machines. Bypass the node that adds it, or keep to this "
            "machine's devices with Set Devices."
        )

    frames[0] = json.dumps(plain(message)).encode()
    check_sizes(list(map(len, frames)))
    return frames


def check_sizes(sizes: Sequence[int]) -> None:
    if sizes[0] > MAX_JSON_BYTES or sum(sizes) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"A message of {sum(sizes) / 2**20:.0f} MiB is too large to travel between machines: "
            f"the limit is {MAX_MESSAGE_BYTES >> 20} MiB, with {MAX_JSON_BYTES >> 20} MiB of JSON. "
            "Use a smaller batch or latent, or keep to this machine's devices with Set Devices."
        )


def decode(frames: Sequence[bytearray]) -> Any:
    """Raises ValueError for whatever `encode` could not have made."""

    def tensor(index: int, name: str, shape: list[int]) -> torch.Tensor:
        dtype = _DTYPES[name]
        if index < 1 or math.prod(shape) * dtype.itemsize != len(frames[index]):
            raise ValueError("a tensor's bytes do not match its shape")
        return frame_tensor(frames[index], shape, dtype)

    builders: dict[str, Callable[..., object]] = {
        "tensor": lambda fields: tensor(*fields),
        "tuple": tuple,
        "dict": dict,
        "range": lambda fields: range(*fields),
        "dtype": _DTYPES.__getitem__,
        "gap": lambda _: ...,
    }

    def rebuilt(tagged: dict[str, object]) -> object:
        ((tag, fields),) = tagged.items()
        return builders[tag](fields)

    try:
        return json.loads(frames[0], object_hook=rebuilt)
    except (LookupError, TypeError, RuntimeError) as error:
        raise ValueError(f"a message is malformed ({error!r})") from None
