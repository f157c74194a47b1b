"""The forms in which attention's queries, keys, values and outputs travel between ranks.

Ulysses, ring and patch parallel send through a `Codec`, and the planner asks the same codec for
its sizes. To add one, subclass `Codec`, return it from `codec_for`, and let `Plan` and the nodes
offer it. Halos, norm statistics and the sums of tensor parallel always travel as they are.

Today's codecs keep nothing between calls. One that does must be chosen for each branch before the
call runs, and be part of the `ExecutionMode`, as the stale history of patch parallel is.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..plan import Plan, compression_of
from .group import Group


class Incoming(Protocol):
    """Values that are on their way to this rank."""

    def wait(self) -> Tensor:
        """Wait for the transfer, once, and return the values as a flat tensor."""


class Codec(ABC):
    """Encodes each head of each token by itself, so a message can be cut between any two heads.

    An encoded size must follow from the shape and dtype alone, because no size is ever sent. To
    run inside a CUDA graph, `encode` and `decode` must not read a value from the device.
    """

    is_lossless = False

    @abstractmethod
    def encode(self, heads: Tensor) -> Tensor:
        """Turn `[..., head_size]` into `[..., n]`, of any dtype. `heads` may be strided."""

    @abstractmethod
    def decode(self, encoded: Tensor, head_size: int, dtype: torch.dtype) -> Tensor:
        """Turn `[..., n]` back into `[..., head_size]` of `dtype`."""

    @abstractmethod
    def wire_bytes(self, values: int, itemsize: int, head_size: int | None = None) -> int:
        """Return the encoded size of so many `values`, of `itemsize` bytes each before encoding.

        The result is exact if `head_size` is given. Without it, the few bytes that a codec adds
        to each head are left out, which is close enough for an estimate.
        """

    def all_to_all(
        self,
        group: Group,
        head_size: int,
        sent: Tensor,
        to: Mapping[int, int],
        due: Mapping[int, int],
    ) -> Incoming:
        """Start `Group.all_to_all` on the encoded heads. `to` and `due` count plain values."""
        encoded = self.encode(sent.view(-1, head_size))

        def encoded_counts(counts: Mapping[int, int]) -> dict[int, int]:
            return {
                peer: self.wire_bytes(count, sent.itemsize, head_size) // encoded.itemsize
                for peer, count in counts.items()
            }

        transfer = group.all_to_all(encoded.view(-1), encoded_counts(to), encoded_counts(due))
        return _Decoding(self, transfer, encoded.shape[-1], head_size, sent.dtype)


@dataclass(frozen=True)
class _Decoding:
    """A transfer of encoded heads, which are decoded when it is waited for."""

    codec: Codec
    transfer: Incoming
    encoded_head_size: int
    head_size: int
    dtype: torch.dtype

    def wait(self) -> Tensor:
        encoded = self.transfer.wait().view(-1, self.encoded_head_size)
        return self.codec.decode(encoded, self.head_size, self.dtype).view(-1)


class IdentityCodec(Codec):
    """Sends values as they are, with no copy. Exact."""

    is_lossless = True

    def encode(self, heads: Tensor) -> Tensor:
        return heads

    def decode(self, encoded: Tensor, head_size: int, dtype: torch.dtype) -> Tensor:
        return encoded

    def wire_bytes(self, values: int, itemsize: int, head_size: int | None = None) -> int:
        return values * itemsize

    def all_to_all(
        self,
        group: Group,
        head_size: int,
        sent: Tensor,
        to: Mapping[int, int],
        due: Mapping[int, int],
    ) -> Incoming:
        return group.all_to_all(sent, to, due)


class EightBitCodec(Codec):
    """Sends each head as int8, followed by its float32 scale as four more bytes. Approximate.

    A NaN or an infinity survives in the scale, so an overflow is not hidden.
    """

    _SCALE_BYTES = 4

    def encode(self, heads: Tensor) -> Tensor:
        scale = heads.abs().amax(-1, keepdim=True).float().div_(127).clamp_(min=1e-30)
        values = (heads / scale).round_().to(torch.int8)
        scale_bytes = scale.flatten().view(torch.int8).view(*heads.shape[:-1], self._SCALE_BYTES)
        return torch.cat([values, scale_bytes], -1)

    def decode(self, encoded: Tensor, head_size: int, dtype: torch.dtype) -> Tensor:
        values, scale_bytes = encoded.split([head_size, self._SCALE_BYTES], -1)
        scale = scale_bytes.clone(memory_format=torch.contiguous_format).view(torch.float32)
        return torch.mul(values, scale, out=torch.empty_like(values, dtype=dtype))

    def wire_bytes(self, values: int, itemsize: int, head_size: int | None = None) -> int:
        if head_size is None:
            return values
        return values + values // head_size * self._SCALE_BYTES


IDENTITY = IdentityCodec()


def codec_for(plan: Plan) -> Codec:
    """Return the codec by which this plan's attention travels."""
    return IDENTITY if compression_of(plan) == "none" else EightBitCodec()
