"""What every codec offers, and how an all-to-all passes through one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..group import Group

_USUAL_HEAD_SIZE = 128


class Incoming(Protocol):
    """Values that are on their way to this rank."""

    def wait(self) -> Tensor:
        """Wait for the transfer, once, and return the values as a flat tensor."""


class Ends(NamedTuple):
    """A cost at each end of a transfer."""

    sender: float
    receiver: float


class Format(ABC):
    """Turns each scale group, which is a run of values that share a scale, into a row of bytes.

    A row's size follows from the width and dtype alone, because no size is ever sent. To run inside
    a CUDA graph, no method may read a value from the device or upload one.
    """

    @abstractmethod
    def row_bytes(self, width: int, itemsize: int) -> int:
        """Return the encoded size of `width` values, of `itemsize` bytes each before encoding."""

    @abstractmethod
    def encode(self, values: Tensor, out: Tensor) -> None:
        """Write `[rows, width]` into `[rows, row_bytes]` of uint8. Both are contiguous."""

    @abstractmethod
    def decode(self, encoded: Tensor, out: Tensor) -> None:
        """Write `[rows, row_bytes]` back into `[rows, width]`."""

    def follow(self, encoded: Tensor) -> None:  # noqa: B027  Only a format with state needs it.
        """Keep in step with the receivers, on a sender that does not decode what it has sent."""


class Part:
    """A flat run of values that is encoded as a whole. One is made for each use.

    Zeros fill up its last scale group. Both ends get the same bytes however they cut a message into
    parts, as long as they cut between scale groups.
    """

    def __init__(self, form: Format, count: int, width: int, itemsize: int) -> None:
        self._format, self.count, self._width = form, count, width
        self._rows = -(-count // width)
        self.nbytes = self._rows * form.row_bytes(width, itemsize)

    def encode(self, values: Tensor, out: Tensor) -> None:
        if self.count % self._width:
            values = F.pad(values, (0, -self.count % self._width))
        self._format.encode(values.view(self._rows, -1), out.view(self._rows, -1))

    def decode(self, encoded: Tensor, out: Tensor) -> None:
        padded = out.new_empty(self._rows * self._width) if self.count % self._width else out
        self._format.decode(encoded.view(self._rows, -1), padded.view(self._rows, -1))
        if padded is not out:
            out.copy_(padded[: self.count])

    def follow(self, encoded: Tensor) -> None:
        self._format.follow(encoded.view(self._rows, -1))


class Codec(ABC):
    """Chooses the format of each message. A rank's split model has one, for as long as it lives."""

    is_lossless = False
    kernels = Ends(0, 0)  # So many are launched for each part.

    def width(self, head_size: int) -> int:
        """Return the number of values in a scale group."""
        return head_size

    @abstractmethod
    def row_bytes(self, width: int, itemsize: int) -> int:
        """Return the encoded size of one scale group, at every step but perhaps the first."""

    @abstractmethod
    def next_format(self, rows: int, width: int, like: Tensor) -> Format:
        """Return the format of the call's next part, which has the dtype and device of `like`."""

    def moved_bytes(self, itemsize: int) -> Ends:
        """Return the bytes of device memory that are read and written for each value, roughly."""
        return Ends(0, 0)

    def wire_bytes(self, values: int, itemsize: int, head_size: int | None = None) -> int:
        """Return the encoded size of so many `values`, of `itemsize` bytes each before encoding.

        The result is exact if `head_size` is given, and otherwise close enough for an estimate.
        """
        width = self.width(head_size or _USUAL_HEAD_SIZE)
        return -(-values // width) * self.row_bytes(width, itemsize)

    def part(self, count: int, head_size: int, like: Tensor) -> Part:
        """Return the call's next part. Every call of a branch must ask for the same, in order."""
        width = self.width(head_size)
        return Part(self.next_format(-(-count // width), width, like), count, width, like.itemsize)

    def all_to_all(
        self,
        group: Group,
        head_size: int,
        sent: Tensor,
        to: Mapping[int, int],
        due: Mapping[int, int],
        relayed: Incoming | None = None,
    ) -> Incoming:
        """Start `Group.all_to_all` on the encoded values. `to` and `due` count plain values.

        What a rank sends to itself is only copied. If `sent` is as long as one peer's count, every
        peer in `to` gets all of it. If `sent` is what an earlier transfer has brought from one
        peer, pass that transfer as `relayed`: its bytes then go on as they are, and lose nothing.
        """
        own, peers = group.rank, sorted(peer for peer in to if peer != group.rank and to[peer])
        is_shared = sum(to.values()) > len(sent)
        outgoing: list[_Span] = []
        if relayed is None:
            once = {peer: to[peer] for peer in peers[:1]} if is_shared else to
            outgoing = list(self._spans(once, own, head_size, sent))
            encoded = sent.new_empty(sum(span.part.nbytes for span in outgoing), dtype=torch.uint8)
            for span in outgoing:
                span.part.encode(sent[span.values], encoded[span.encoded])
        else:
            assert isinstance(relayed, _Decoding) and relayed.encoded is not None
            encoded = relayed.encoded
        if is_shared or relayed:
            bytes_to = dict.fromkeys(peers, len(encoded))
            encoded = encoded.repeat(len(peers)) if len(peers) > 1 else encoded
        else:
            bytes_to = _bytes_by_peer(outgoing)

        incoming = list(self._spans(due, own, head_size, sent))
        transfer = group.all_to_all(encoded, bytes_to, _bytes_by_peer(incoming))
        # What is left does not hold the transfer up.
        for span in outgoing:
            span.part.follow(encoded[span.encoded])
        received = sent.new_empty(sum(due.values()))
        if due.get(own):
            source = sent if is_shared else sent[_values_of(own, to)]
            received[_values_of(own, due)] = source
        return _Decoding(transfer, incoming, received)

    def _spans(
        self, counts: Mapping[int, int], own: int, head_size: int, like: Tensor
    ) -> Iterator["_Span"]:
        """Cut a message into as few parts as can be, so that more peers take no more kernels."""
        runs: list[dict[int, int]] = [{}]
        for peer, count in sorted(counts.items()):
            if count and peer != own:
                runs[-1][peer] = count
            if count and (peer == own or count % self.width(head_size)):
                runs.append({})
        offset = 0
        for run in filter(None, runs):
            part = self.part(sum(run.values()), head_size, like)
            start, width = _values_of(min(run), counts).start, self.width(head_size)
            row_bytes = part.nbytes // -(-part.count // width)
            sizes = {peer: -(-count // width) * row_bytes for peer, count in run.items()}
            values, encoded = slice(start, start + part.count), slice(offset, offset + part.nbytes)
            yield _Span(part, values, encoded, sizes)
            offset += part.nbytes


class _Span(NamedTuple):
    """The part of an all-to-all's message that belongs to some consecutive peers."""

    part: Part
    values: slice  # This is its place in the plain message.
    encoded: slice  # This is its place in the encoded one, which leaves this rank's own values out.
    sizes: dict[int, int]  # These are its bytes, by peer.


def _bytes_by_peer(spans: list[_Span]) -> dict[int, int]:
    return {peer: size for span in spans for peer, size in span.sizes.items()}


def _values_of(rank: int, counts: Mapping[int, int]) -> slice:
    start = sum(count for peer, count in counts.items() if peer < rank)
    return slice(start, start + counts[rank])


@dataclass
class _Decoding:
    """A transfer of encoded values, which are decoded when it is waited for."""

    transfer: Incoming
    spans: list[_Span]
    received: Tensor | None
    encoded: Tensor | None = None  # The bytes stay once they have arrived, for a ring to send on.

    def wait(self) -> Tensor:
        received, self.received, self.encoded = self.received, None, self.transfer.wait()
        assert received is not None
        for span in self.spans:
            span.part.decode(self.encoded[span.encoded], received[span.values])
        return received


class StatelessCodec(Codec, Format):
    """A codec that keeps nothing between calls, and so is its own format."""

    def next_format(self, rows: int, width: int, like: Tensor) -> Format:
        return self


class IdentityCodec(StatelessCodec):
    """Sends values as they are. Exact."""

    is_lossless = True

    def row_bytes(self, width: int, itemsize: int) -> int:
        return width * itemsize

    def width(self, head_size: int) -> int:
        return 1

    def encode(self, values: Tensor, out: Tensor) -> None:
        out.view(values.dtype).copy_(values)

    def decode(self, encoded: Tensor, out: Tensor) -> None:
        out.copy_(encoded.view(out.dtype))

    def all_to_all(
        self,
        group: Group,
        head_size: int,
        sent: Tensor,
        to: Mapping[int, int],
        due: Mapping[int, int],
        relayed: Incoming | None = None,
    ) -> Incoming:
        copies = sum(to.values()) // max(len(sent), 1)
        return group.all_to_all(sent.repeat(copies) if copies > 1 else sent, to, due)


IDENTITY = IdentityCodec()
