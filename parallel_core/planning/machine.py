"""What the cost model knows of the hardware."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..comm.transport import Transport
from ..hardware.devices import spans_machines
from ..plan import Plan, layout_of


@dataclass(frozen=True)
class Speed:
    """How fast one worker computes in one dtype. `measured.json` stores these field names."""

    matmul: float  # FLOP/s
    convolution: float  # FLOP/s
    attention: float  # FLOP/s
    memory: float  # Norms, activation functions and sums read and write this many bytes/s.
    upload: float  # Offloaded weights come from RAM at this many bytes/s.
    kernel: float  # Even the smallest operator takes this many seconds on the device.
    launch: float  # Outside a CUDA graph, each operator holds up the CPU for this many seconds.


@dataclass(frozen=True)
class Device:
    """The device of one worker. Several workers may have the same `name`."""

    name: str
    speed: Speed
    free_bytes: float = float("inf")  # The worker may allocate this much.


@dataclass(frozen=True)
class Link:
    """How fast ranks communicate. `measured.json` stores these field names."""

    rate: float  # A rank receives this many bytes/s while all ranks send.
    latency: float  # An empty collective takes this many seconds.


@dataclass(frozen=True)
class Machine:
    """The devices that a plan may use, in the order of its ranks, and the links between them.

    `link` is None if there is one device, or if no transport works. Where several workers share
    the first device, `alone` is the speed of one that has it to itself. Where the devices are in
    several computers, `inner` is the link within a computer. The links were measured over
    `transport`, and a machine that is only supposed has none.
    """

    devices: tuple[Device, ...]
    link: Link | None = None
    alone: Speed | None = None
    inner: Link | None = None
    transport: Transport | None = None

    def only(self, indices: Sequence[int]) -> "Machine":
        """Return the machine that has just these devices, in this order."""
        devices = [self.devices[index] for index in indices]
        if len(devices) == 1 and self.alone and devices[0].name == self.devices[0].name:
            devices = [replace(devices[0], speed=self.alone)]
        return replace(self, devices=tuple(devices), alone=None)

    def with_names(self, names: Sequence[str]) -> "Machine | None":
        """As `only`, by the devices' names. Return None if this machine has too few of them."""
        unused: list[str | None] = list(self.names)
        indices = []
        for name in names:
            if name not in unused:
                return None
            indices.append(unused.index(name))
            unused[indices[-1]] = None
        return self.only(indices)

    def link_for(self, plan: Plan) -> Link | None:
        """Return the slowest link within a replica. Replicas send each other nothing."""
        spans = spans_machines(self.names, layout_of(plan).replica_size)
        return self.link if spans else self.inner or self.link

    @property
    def has_nccl(self) -> bool:
        """If not, the CPU drives each collective, between two CUDA graphs."""
        return self.transport is None or self.transport.backend == "nccl"

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(device.name for device in self.devices)

    @property
    def is_even(self) -> bool:
        """Whether the devices are equally fast, and have about as much memory free."""
        free = [device.free_bytes for device in self.devices]
        is_one_speed = len({device.speed for device in self.devices}) == 1
        return is_one_speed and min(free) >= 0.8 * max(free)
