"""A group of ranks, and the collectives that everything else is built from."""

import json
import math
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Json = TypeVar("Json")


class Work(Protocol):
    """A collective that has been started. Wait for it exactly once."""

    def wait(self) -> object: ...


class Route(Enum):
    """Between which ranks a `CommBuffer` travels."""

    ALL = auto()  # A rank sends one slot, and receives one from each rank.
    NEIGHBOURS = auto()  # Two slots are sent, and two received: [the rank before, the rank after].


@dataclass(frozen=True)
class CommBuffer:
    """The two ends of one transfer, each `[slots, ...]`.

    Transfers move bytes, so one buffer can hold several dtypes, and gloo takes them all.
    """

    route: Route
    sent: Tensor
    received: Tensor

    @property
    def slot_bytes(self) -> int:
        return self.sent[0].nbytes

    def view(self, shape: Sequence[int], dtype: torch.dtype, offset: int = 0) -> "CommBuffer":
        """View the bytes from `offset` on, in every slot, as a tensor of `shape`."""
        size = math.prod(shape) * dtype.itemsize

        def typed(slots: Tensor) -> Tensor:
            return slots.narrow(1, offset, size).view(dtype).view(len(slots), *shape)

        return CommBuffer(self.route, typed(self.sent), typed(self.received))


class TransferHandle:
    """A transfer in flight. It keeps both ends alive until it is waited for, and no longer."""

    def __init__(self, work: Work, sent: Tensor, received: Tensor) -> None:
        self._in_flight = [(work, sent, received)]

    def wait(self) -> Tensor:
        """Return what was received. Call this once. With NCCL only the stream waits."""
        work, _, received = self._in_flight.pop()
        work.wait()
        return received


@dataclass
class Traffic:
    """Counts what a rank has received from others. All groups of one mesh add to one object."""

    blocking_bytes: int = 0
    blocking_collectives: int = 0
    background_bytes: int = 0
    background_collectives: int = 0
    all_reduces: int = 0  # These count among the blocking collectives too.

    def snapshot(self) -> "Traffic":
        return replace(self)

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(*map(operator.sub, astuple(self), astuple(earlier)))


class Stopwatch:
    """Adds up the time for which a rank's CPU has waited for other ranks.

    A rank's mesh has one, for as long as it lives. Under NCCL the GPU waits instead, and that time
    is not counted.
    """

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started


@dataclass(frozen=True)
class _Timed:
    """A transfer whose wait is added to a stopwatch."""

    work: Work
    stopwatch: Stopwatch

    def wait(self) -> None:
        with self.stopwatch.running():
            self.work.wait()


class _Open:
    """A transfer that its group lists among `unfinished` until it has been waited for."""

    def __init__(self, work: Work, unfinished: list["_Open"]) -> None:
        self._work, self._unfinished = work, unfinished
        unfinished.append(self)

    def wait(self) -> None:
        self._unfinished.remove(self)
        self._work.wait()


class Group:
    """One rank's view of some ranks that communicate. A group of one needs no process group.

    It lives as long as its process group. Subclasses change how bytes move, by overriding `_sum`,
    `_start_sum`, `_all_to_all` and `_transfer`.
    """

    def __init__(
        self,
        process_group: Any = None,  # torch types its groups as a union with a number.
        traffic: Traffic | None = None,
        waits: Stopwatch | None = None,
    ) -> None:
        self._process_group = process_group
        self.rank: int = process_group.rank() if process_group else 0
        self.size: int = process_group.size() if process_group else 1
        self.traffic, self.waits = traffic or Traffic(), waits or Stopwatch()
        self._unfinished: list[_Open] = []

    @staticmethod
    def of(process_group: "dist.ProcessGroup | None") -> "Group":
        """Wrap a user's process group. None means the default one, or else this process alone."""
        return Group(process_group or (dist.group.WORLD if has_default_group() else None))

    @property
    def device(self) -> torch.device:
        """A device whose tensors this group takes."""
        only_gpu = self._process_group and "cpu" not in dist.get_backend_config(self._process_group)
        return torch.device("cuda" if only_gpu else "cpu")

    def comm_buffer(self, route: Route, slot_bytes: int, device: torch.device) -> CommBuffer:
        if route is Route.ALL:
            # The all-gather is in place: this rank's slot of the result is also what it sends.
            slots = torch.empty(self.size, slot_bytes, dtype=torch.uint8, device=device)
            return CommBuffer(route, slots[self.rank : self.rank + 1], slots)
        # The first and last rank read these zeros from the neighbour that they lack.
        slots = torch.zeros(4, slot_bytes, dtype=torch.uint8, device=device)
        return CommBuffer(route, slots[:2], slots[2:])

    def transfer(self, comm_buffer: CommBuffer) -> None:
        """Transfer a buffer before anything later runs."""
        self.traffic.blocking_bytes += self._incoming_bytes(comm_buffer)
        self.traffic.blocking_collectives += 1
        self._transfer(comm_buffer, background=False)

    def transfer_async(self, comm_buffer: CommBuffer) -> Work:
        """Start a transfer. Call `wait()` on the result before touching the buffer again."""
        self.traffic.background_bytes += self._incoming_bytes(comm_buffer)
        self.traffic.background_collectives += 1
        work = self._transfer(comm_buffer, background=True)
        assert work is not None
        return _Open(work, self._unfinished)

    def all_to_all(
        self, sent: Tensor, to: Mapping[int, int], due: Mapping[int, int]
    ) -> TransferHandle:
        """Start an uneven all-to-all. `to` and `due` count the values for and from each rank.

        Both ends are flat. Every rank must call this, whoever its peers are. It counts as blocking:
        the layer that starts it also needs it, though it may compute in between.
        """
        received = sent.new_empty(sum(due.values()))
        self.traffic.blocking_bytes += (len(received) - due.get(self.rank, 0)) * sent.itemsize
        self.traffic.blocking_collectives += 1
        outgoing, incoming = ([sizes.get(r, 0) for r in range(self.size)] for sizes in (to, due))
        work = self._all_to_all(received, sent, incoming, outgoing)
        return TransferHandle(_Open(work, self._unfinished), sent, received)

    def drain(self) -> None:
        """Wait for the transfers that were started, and that no one has waited for."""
        while self._unfinished:
            self._unfinished[0].wait()

    def all_reduce(self, part: Tensor) -> Tensor:
        """Return the sum over the ranks. `part` may be overwritten with it."""
        part = part.contiguous()  # gloo sums other tensors wrongly, with no error.
        if self.size > 1:
            self._count_sum(part)
            self._sum(part)
        return part

    def start_all_reduce(self, part: Tensor) -> TransferHandle:
        """Start `all_reduce` in a group of several. It counts as blocking, as `all_to_all` does."""
        part = part.contiguous()
        self._count_sum(part)
        return TransferHandle(_Open(self._start_sum(part), self._unfinished), part, part)

    def gather(self, piece: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Join every rank's piece along `dim`, where rank r's has length `sizes[r]`."""
        if self.size == 1:
            return piece
        shape = list(piece.shape)
        shape[dim] = max(sizes)
        comm_buffer = self.comm_buffer(
            Route.ALL, math.prod(shape) * piece.element_size(), piece.device
        )
        typed = comm_buffer.view(shape, piece.dtype)
        typed.sent[0].narrow(dim, 0, sizes[self.rank]).copy_(piece)
        self.transfer(comm_buffer)
        return join_slots(typed.received, dim, sizes)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a contiguous tensor with the first rank's."""
        if self.size > 1 and tensor.numel():
            source = dist.get_global_rank(self._process_group, 0)
            dist.broadcast(as_bytes(tensor), source, self._process_group)

    def broadcast_json(self, value: Json, device: torch.device) -> Json:
        """Return the first rank's `value`."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        length = torch.tensor([len(text)], device=device)
        self.broadcast(length)
        text = text.to(device) if self.rank == 0 else text.new_empty(int(length), device=device)
        self.broadcast(text)
        return json.loads(bytes(text.tolist()))

    def all_true(self, verdict: bool) -> bool:
        """Whether `verdict` holds on every rank."""
        return bool(self.all_reduce_min(verdict))

    def all_reduce_min(self, value: float) -> float:
        """The smallest of the ranks' values."""
        values = torch.tensor([value], dtype=torch.float64, device=self.device)
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MIN, self._process_group)
        return float(values)

    def _neighbour_slots(self) -> slice:
        """Of [the rank before, the rank after], select the neighbours that this rank has."""
        return slice(1 if self.rank == 0 else 0, 1 if self.rank == self.size - 1 else 2)

    def _incoming_bytes(self, comm_buffer: CommBuffer) -> int:
        if comm_buffer.route is Route.ALL:
            return comm_buffer.slot_bytes * (self.size - 1)
        return comm_buffer.received[self._neighbour_slots()].nbytes

    def _count_sum(self, part: Tensor) -> None:
        self.traffic.blocking_bytes += 2 * part.nbytes * (self.size - 1) // self.size
        self.traffic.blocking_collectives += 1
        self.traffic.all_reduces += 1

    def _start_sum(self, part: Tensor) -> Work:
        work = dist.all_reduce(part, dist.ReduceOp.SUM, self._process_group, True)
        assert work is not None
        return _Timed(work, self.waits)

    def _sum(self, part: Tensor) -> None:
        with self.waits.running():
            # The group is passed by position. After an error torch looks up one that was given as a
            # keyword, and if it does not know that group, its own error hides the real one.
            dist.all_reduce(part, dist.ReduceOp.SUM, self._process_group)

    def _all_to_all(
        self, received: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int]
    ) -> Work:
        work = dist.all_to_all_single(received, sent, incoming, outgoing, self._process_group, True)
        assert work is not None
        return _Timed(work, self.waits)

    def _transfer(self, comm_buffer: CommBuffer, background: bool) -> Work | None:
        """Only a transfer in the `background` returns something to wait for."""
        with self.waits.running():
            work = self._start(comm_buffer, background)
        return _Timed(work, self.waits) if background and work is not None else None

    def _start(self, comm_buffer: CommBuffer, background: bool) -> Work | None:
        group = self._process_group
        if comm_buffer.route is Route.ALL:
            # torch 2.14 has renamed it. The tensors are flat, as gloo rejects a stacked output.
            all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return all_gather(
                comm_buffer.received.view(-1), comm_buffer.sent.view(-1), group, background
            )
        # gloo cannot send and receive CUDA tensors, so this is an all-to-all with empty parts.
        slots = self._neighbour_slots()
        counts = [int(abs(peer - self.rank) == 1) for peer in range(self.size)]
        return dist.all_to_all_single(
            comm_buffer.received[slots], comm_buffer.sent[slots], counts, counts, group, background
        )


def has_default_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def as_bytes(tensor: Tensor) -> Tensor:
    """The values as flat bytes: a view if `tensor` is contiguous, and a copy otherwise."""
    # `view(-1)` would fail: a single value counts as contiguous at any stride, and would keep it.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def join_slots(slots: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Concatenate `[ranks, ...]` along each slot's `dim`, less the padding of shorter pieces."""
    pieces = [slot.narrow(dim, 0, size) for slot, size in zip(slots, sizes, strict=True)]
    return torch.cat(pieces, dim)


def rounded_up(nbytes: int, unit: int = 256) -> int:
    """Round a size up, by default to an offset that suits any dtype and vectorised copies."""
    return -(-nbytes // unit) * unit
