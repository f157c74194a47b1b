"""Finds the most memory that ComfyUI's process and each worker hold during some steps.

On a card that is what torch has reserved. What it has allocated would leave out the activations of
a CUDA graph, which lie in the graph's own pool. On the CPU it is the process's resident size.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import psutil
import torch

from ...parallel_core.hardware.devices import is_cpu, machine_of
from ...parallel_core.hardware.memory import take_peak_reserved
from ...parallel_core.hardware.selection import name_of
from ...parallel_core.runtime.host.session import Session
from .keys import PeakMemory

_SECONDS_BETWEEN_SAMPLES = 0.02


@dataclass
class Peaks:
    """Bytes by the rank of a worker. ComfyUI's own process has the key None."""

    by_process: dict[int | None, int] = field(default_factory=dict)

    def note(self, rank: int | None, nbytes: int | None) -> None:
        if nbytes is not None:
            self.by_process[rank] = max(nbytes, self.by_process.get(rank, 0))


@contextmanager
def watching(peaks: Peaks, session: Session, host: torch.device, ranks: int) -> Iterator[None]:
    """Add to `peaks` what ComfyUI and the first `ranks` workers hold within this."""

    def take_from_cards() -> list[tuple[int | None, int | None]]:
        return [(None, take_peak_reserved(host)), *session.take_peak_memory(ranks).items()]

    on_cpu: dict[int | None, psutil.Process] = {}
    if host.type == "cpu":
        on_cpu[None] = psutil.Process()
    for rank, device in enumerate(session.devices[:ranks]):
        if is_cpu(device) and not machine_of(device):
            on_cpu[rank] = psutil.Process(session.pids[rank])
    take_from_cards()  # This starts their counts afresh.
    with _sampling_resident_sizes(peaks, on_cpu):
        yield
    for process, nbytes in take_from_cards():
        peaks.note(process, nbytes)


def by_card(devices: Sequence[str], host: str, plan: Peaks, stock: Peaks) -> list[PeakMemory]:
    """Add up the processes on each card. On the CPU each worker counts as a card of its own."""
    cards = [(device, rank if is_cpu(device) else 0) for rank, device in enumerate(devices)]
    hosts_card = next((card for card in cards if card[0] == host), (host, 0))
    with_plan: Counter[tuple[str, int]] = Counter()
    for rank, nbytes in plan.by_process.items():
        if rank is not None:
            with_plan[cards[rank]] += nbytes
        elif not is_cpu(host):
            with_plan[hosts_card] += nbytes
    return [
        PeakMemory(
            device=card[0],
            name=name_of(card[0]),
            plan=with_plan.get(card),
            stock=stock.by_process.get(None) if card == hosts_card else None,
        )
        for card in dict.fromkeys([*cards, hosts_card])
    ]


@contextmanager
def _sampling_resident_sizes(
    peaks: Peaks, processes: dict[int | None, psutil.Process]
) -> Iterator[None]:
    """The system's own peak of a process covers all its life, and not every system can reset it."""
    has_ended = threading.Event()

    def sample() -> None:
        while processes:
            for rank, process in processes.items():
                with suppress(psutil.Error):  # The step itself tells of a worker that has died.
                    peaks.note(rank, process.memory_info().rss)
            if has_ended.wait(_SECONDS_BETWEEN_SAMPLES):
                return

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
