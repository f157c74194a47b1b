"""Brings a call's tensors from ComfyUI's GPU into RAM, with one wait for the GPU.

ComfyUI joins and casts the conditioning anew at each step, and a node may write into a tensor under
inference mode, where nothing counts versions. So only the values tell what has changed. They are
compared on the device, and the flags come back in the same read as the tensors that changed at the
last step, such as the latent. A second read is needed only when something else has changed.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from .. import nested
from ..comm.downloads import differs, download
from ..nested import Inputs
from .messages import is_plain_tensor

MAX_BRANCHES = 8  # Branches beyond this many share their copies, and send more.
# A tensor of this size is always read, as a timestep may change only at every other call.
_SMALL_BYTES = 1 << 16


@dataclass
class _Snapshot:
    """The values that one argument of a branch had at its last call."""

    on_device: Tensor
    in_ram: Tensor
    is_new: bool = True  # It has changed at that call, and so probably will at the next.


class Snapshots:
    """Keeps each branch's last arguments, in the host, for one run.

    Nothing ever writes into the tensors that it returns, and an argument that has not changed
    comes back as the same tensor. So the input cache can know it by its address.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, int] = {}
        self._last: dict[int, list[_Snapshot]] = {}  # The key is a branch's entry.

    def take(self, branch: Hashable, inputs: Inputs, passing: Inputs) -> tuple[Inputs, Inputs]:
        """Return both in RAM. `passing` is new at every step, so it is not compared, nor kept."""
        entry = self._entries.setdefault(branch, len(self._entries) % MAX_BRANCHES)
        tensors, last = _plain_tensors(inputs), self._last.get(entry, [])
        others, _ = nested.distinct(_plain_tensors(passing))
        flags = [differs(old.on_device, new) for old, new in zip(last, tensors, strict=False)]
        likely = [
            index
            for index, tensor in enumerate(tensors)
            if index >= len(last) or last[index].is_new or tensor.nbytes <= _SMALL_BYTES
        ]
        read = iter(download([*flags, *others, *(tensors[index] for index in likely)]))
        unchanged = {index for index in range(len(flags)) if not next(read)}
        others_in_ram = {id(tensor): next(read) for tensor in others}
        in_ram = dict(zip(likely, read, strict=True))
        missed = sorted(set(range(len(tensors))) - unchanged - in_ram.keys())
        in_ram.update(zip(missed, download([tensors[index] for index in missed]), strict=True))

        def snapshot(index: int) -> _Snapshot:
            if index in unchanged:
                return _Snapshot(last[index].on_device, last[index].in_ram, is_new=False)
            copy = tensors[index].detach().clone()
            return _Snapshot(copy, copy if copy.is_cpu else in_ram[index])

        snapshots = self._last[entry] = list(map(snapshot, range(len(tensors))))
        return (
            _with_tensors(inputs, [snapshot.in_ram for snapshot in snapshots]),
            _with_tensors(passing, [others_in_ram[id(t)] for t in _plain_tensors(passing)]),
        )


def _plain_tensors(inputs: Inputs) -> list[Tensor]:
    return list(filter(is_plain_tensor, nested.leaves(inputs)))


def _with_tensors(inputs: Inputs, tensors: Sequence[Tensor]) -> Inputs:
    """Put `tensors` in the places of those that `_plain_tensors` finds."""
    new = iter(tensors)
    return nested.map_leaves(lambda leaf: next(new) if is_plain_tensor(leaf) else leaf, inputs)
