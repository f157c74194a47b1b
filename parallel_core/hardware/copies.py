"""Copies between a device and host memory that run beside the computation."""

from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import Tensor


class Copies(Protocol):
    """A queue of copies beside the computation. Events order the two."""

    def copy(self, target: Tensor, source: Tensor, after: Any) -> Any:
        """Copy once the event `after` has come. Returns the event of its end."""

    def has_come(self, event: Any) -> bool: ...

    def wait(self, event: Any) -> None:
        """Hold the computation until then."""

    def mark(self) -> Any:
        """The event that all computation so far is done."""

    def drain(self) -> None: ...


class CudaCopies:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def copy(self, target: Tensor, source: Tensor, after: Any) -> Any:
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def has_come(self, event: Any) -> bool:
        return event.query()

    def wait(self, event: Any) -> None:
        torch.cuda.current_stream().wait_event(event)

    def mark(self) -> Any:
        return torch.cuda.current_stream().record_event()

    def drain(self) -> None:
        self._stream.synchronize()


class PlainCopies:
    """On the CPU a copy is done when it returns."""

    def copy(self, target: Tensor, source: Tensor, after: Any) -> Any:
        target.copy_(source)

    def has_come(self, event: Any) -> bool:
        return True

    def wait(self, event: Any) -> None: ...

    def mark(self) -> Any: ...

    def drain(self) -> None: ...


def copies_for(device: torch.device) -> Copies:
    return CudaCopies() if device.type == "cuda" else PlainCopies()


class Pins:
    """Host memory that the GPU may read by itself. From any other, a copy holds up the CPU."""

    def __init__(self) -> None:
        self._pinned: dict[int, Tensor] = {}

    def add(self, memory: Tensor, most_bytes: float = float("inf")) -> bool:
        """Pin flat bytes, unless that makes more than `most_bytes`. Returns whether they are."""
        if memory.data_ptr() in self._pinned:
            return True
        if sum(map(len, self._pinned.values())) + len(memory) > most_bytes:
            return False
        runtime: Any = torch.cuda.cudart()
        if runtime.cudaHostRegister(memory.data_ptr(), len(memory), 0) != 0:
            with suppress(RuntimeError):  # CUDA reports a failure again at the next launch
                torch.ones(1, device="cuda").add_(1)
            return False
        self._pinned[memory.data_ptr()] = memory
        return True

    def clear(self) -> None:
        while self._pinned:
            address, _memory = self._pinned.popitem()  # alive until it is unpinned
            torch.cuda.cudart().cudaHostUnregister(address)
