"""Copies between a device and host memory that run beside the computation."""

from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import Tensor

# On the CPU there are no events, as nothing runs in the background.
Event = torch.cuda.Event | None


class Copies(Protocol):
    """A queue of copies beside the computation. Events order the two."""

    def copy(self, target: Tensor, source: Tensor, after: Event) -> Event:
        """Copy once the event `after` is done. Return the event of the copy's end."""

    def is_done(self, event: Event) -> bool: ...

    def wait(self, event: Event) -> None:
        """Hold the computation until the event is done."""

    def mark(self) -> Event:
        """Return an event that is done when all computation so far is."""

    def drain(self) -> None:
        """Hold the CPU until all copies have ended."""


class CudaCopies:
    """Copies on a stream of their own, of the GPU that is current when this is made."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def copy(self, target: Tensor, source: Tensor, after: Event) -> Event:
        assert after is not None
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def is_done(self, event: Event) -> bool:
        return event is None or event.query()

    def wait(self, event: Event) -> None:
        assert event is not None
        torch.cuda.current_stream().wait_event(event)

    def mark(self) -> Event:
        return torch.cuda.current_stream().record_event()

    def drain(self) -> None:
        self._stream.synchronize()


class PlainCopies:
    """On the CPU a copy is done when it returns."""

    def copy(self, target: Tensor, source: Tensor, after: Event) -> Event:
        target.copy_(source)
        return None

    def is_done(self, event: Event) -> bool:
        return True

    def wait(self, event: Event) -> None: ...

    def mark(self) -> Event:
        return None

    def drain(self) -> None: ...


def copies_for(device: torch.device) -> Copies:
    return CudaCopies() if device.type == "cuda" else PlainCopies()


class Pins:
    """Pins host memory, so that the GPU can copy it without holding up the CPU.

    Its owner must call `clear` before that memory is unmapped.
    """

    def __init__(self) -> None:
        self._pinned: dict[int, Tensor] = {}

    def add(self, memory: Tensor, most_bytes: float = float("inf")) -> bool:
        """Pin flat bytes, up to `most_bytes` in all. Return whether they are pinned."""
        if memory.data_ptr() in self._pinned:
            return True
        if sum(map(len, self._pinned.values())) + len(memory) > most_bytes:
            return False
        runtime: Any = torch.cuda.cudart()
        if runtime.cudaHostRegister(memory.data_ptr(), len(memory), 0) != 0:
            with suppress(RuntimeError):  # CUDA reports the failure again at the next launch.
                torch.ones(1, device="cuda").add_(1)
            return False
        self._pinned[memory.data_ptr()] = memory
        return True

    def clear(self) -> None:
        while self._pinned:
            address, _memory = self._pinned.popitem()  # `_memory` must outlive the pin.
            torch.cuda.cudart().cudaHostUnregister(address)
