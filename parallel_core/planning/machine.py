"""What the cost model knows of the hardware."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..hardware.devices import spans_machines
from ..plan import Plan


@dataclass(frozen=True)
class Speed:
    """One worker's, in one dtype."""

    matmul: float  # these three in FLOP/s
    convolution: float
    attention: float
    memory: float  # bytes/s that norms, activations and sums read and write
    upload: float  # bytes/s from RAM, for streamed weights
    kernel: float  # seconds that even the smallest operator takes
    launch: float  # seconds for which it holds up the CPU, outside a CUDA graph


@dataclass(frozen=True)
class Device:
    device: str
    speed: Speed
    room: float = float("inf")  # bytes that a worker may have there


@dataclass(frozen=True)
class Link:
    rate: float  # bytes/s that a rank receives, while all ranks send
    latency: float  # seconds for a collective of no size


@dataclass(frozen=True)
class Machine:
    cards: tuple[Device, ...]
    link: Link | None = None  # None if there is one card, or if no transport works
    alone: Speed | None = None  # of a single worker, where several share a device
    inner: Link | None = None  # within a machine, where the cards are in several

    def only(self, indices: Sequence[int]) -> "Machine":
        cards = [self.cards[index] for index in indices]
        if len(cards) == 1 and self.alone and cards[0].device == self.cards[0].device:
            cards = [replace(cards[0], speed=self.alone)]
        return Machine(tuple(cards), self.link, inner=self.inner)

    def link_for(self, plan: Plan) -> Link | None:
        """The halves of a batch never talk to each other."""
        spans = spans_machines(self.devices, plan.world_size // plan.cfg)
        return self.link if spans else self.inner or self.link

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(card.device for card in self.cards)

    @property
    def is_even(self) -> bool:
        """Whether the cards are equally fast, and have about as much room."""
        rooms = [card.room for card in self.cards]
        return len({card.speed for card in self.cards}) == 1 and min(rooms) >= 0.8 * max(rooms)
