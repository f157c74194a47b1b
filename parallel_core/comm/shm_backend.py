"""A `torch.distributed` backend over shared memory, for CPU and CUDA ranks on one machine.

Importing this module registers it. It has all-to-all, all-gather, all-reduce, broadcast and
barrier. A rank's own part never leaves its device, and sums are made on the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..plan import split
from .group import as_bytes
from .shm_links import Links, Transfer
from .transport import SHM_BACKEND

# Below this, a second round of messages costs more than sending all values to all ranks.
_TWO_ROUNDS_FROM_BYTES = 1 << 18

Operator = Callable[..., Tensor]
_ProcessGroup: Any = dist.ProcessGroup  # The overrides below match only the overloads in use.


@dataclass(frozen=True)
class _Reduction:
    """An all-reduce whose first round is under way. A second round begins only in `wait`."""

    first_round: Transfer
    finish: Callable[[], object]

    def wait(self) -> bool:
        self.first_round.wait()
        self.finish()
        return True


class SharedMemoryGroup(_ProcessGroup):
    """One rank's process group, with the methods that `torch.distributed`'s functions call.

    Its buffers stay mapped until `shutdown`, or until the process ends.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        name = f"Rank {dist.get_rank() if dist.is_initialized() else rank}"
        self._links = Links(store, rank, size, timeout.total_seconds(), name)
        self._rank, self._size = rank, size
        self._others = [peer for peer in range(size) if peer != rank]

    def all_to_all_single(
        self, received: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int], _: object
    ) -> Transfer:
        return self._all_to_all(self._parts(received, incoming), self._parts(sent, outgoing))

    def all_gather_single(self, received: Tensor, sent: Tensor, _: object) -> Transfer:
        return self._gather(received.view(self._size, -1).unbind(), sent)

    # These were their names before torch 2.14.
    alltoall_base, _allgather_base = all_to_all_single, all_gather_single

    def allgather(self, received: list[list[Tensor]], sent: list[Tensor], *_: object) -> Transfer:
        return self._gather(received[0], sent[0])

    def allreduce(self, tensors: list[Tensor], options: dist.AllreduceOptions) -> "_Reduction":
        """All ranks end with the same bits, as each value is added up in the order of the ranks."""
        (tensor,), operator = tensors, _operator_of(options.reduceOp)
        _check_contiguous(tensor)
        values = tensor.detach().view(-1)
        if self._size == 2:
            theirs = torch.empty_like(values)
            transfer = self._links.start(
                [(as_bytes(values), self._others)], {self._others[0]: as_bytes(theirs)}
            )
            return _Reduction(transfer, partial(operator, values, theirs, out=values))
        if values.nbytes < _TWO_ROUNDS_FROM_BYTES:
            slots = values.new_empty(self._size, len(values)).unbind()
            return _Reduction(
                self._gather(slots, values), partial(_reduce, operator, slots, values)
            )
        # Each rank adds up one part of the values, and then all gather the parts.
        parts = values.split([len(part) for part in split(len(values), self._size)])
        own = parts[self._rank]
        slots = own.new_empty(self._size, len(own)).unbind()

        def second_round() -> None:
            _reduce(operator, slots, own)
            self._gather(parts, own).wait()

        return _Reduction(self._all_to_all(slots, parts), second_round)

    def broadcast(self, tensors: list[Tensor], options: dist.BroadcastOptions) -> Transfer:
        if options.rootRank == self._rank:
            return self._links.start([(as_bytes(tensors[0].detach()), self._others)], {})
        return self._links.start([], {options.rootRank: _writable_bytes(tensors[0])})

    def barrier(self, opts: object = None) -> Transfer:
        return self._links.barrier()

    def shutdown(self) -> None:
        self._links.close()

    def getBackendName(self) -> str:
        return SHM_BACKEND

    def _set_group_name(self, name: str) -> None:
        """torch would keep the name in a backend of C++, and this group has none."""
        self._name = name

    @property
    def group_name(self) -> str:
        return self._name

    def _parts(self, tensor: Tensor, lengths: list[int]) -> Sequence[Tensor]:
        return tensor.split(lengths or [len(tensor) // self._size] * self._size)

    def _all_to_all(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> Transfer:
        messages = [(as_bytes(sent[peer].detach()), (peer,)) for peer in self._others]
        return self._start(messages, received, sent[self._rank])

    def _gather(self, received: Sequence[Tensor], sent: Tensor) -> Transfer:
        """What a rank sends crosses its link once, however many read it."""
        return self._start([(as_bytes(sent.detach()), self._others)], received, sent)

    def _start(
        self,
        messages: Sequence[tuple[Tensor, Sequence[int]]],
        received: Sequence[Tensor],
        own: Tensor,
    ) -> Transfer:
        targets = {peer: _writable_bytes(received[peer]) for peer in self._others}
        transfer = self._links.start(messages, targets)
        if received[self._rank].data_ptr() != own.data_ptr():
            _writable_bytes(received[self._rank]).copy_(as_bytes(own.detach()))
        return transfer


def _reduce(operator: Operator, slots: Sequence[Tensor], result: Tensor) -> None:
    """16-bit values are added up in fp32, and so rounded once."""
    is_narrow = result.is_floating_point() and result.itemsize < 4
    total = slots[0].float() if is_narrow else slots[0]
    for slot in slots[1:]:
        operator(total, slot, out=total)
    result.copy_(total)


def _operator_of(reduction: object) -> Operator:
    known = dist.ReduceOp
    operators = ((known.SUM, torch.add), (known.MIN, torch.minimum), (known.MAX, torch.maximum))
    for kind, operator in operators:
        if reduction == kind:
            return operator
    raise ValueError("An all-reduce over shared memory takes SUM, MIN or MAX.")


def _writable_bytes(tensor: Tensor) -> Tensor:
    _check_contiguous(tensor)
    return as_bytes(tensor.detach())


def _check_contiguous(tensor: Tensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError("A collective over shared memory writes only to contiguous tensors.")


dist.Backend.register_backend(SHM_BACKEND, SharedMemoryGroup, devices=["cpu", "cuda"])
