"""How much of a block's transfers its compute hides, found by playing through the real schedules.

A rank is one device, which works in order, and one link, which carries messages in the order in
which they start. Every rank is taken to be like this one, so what it is owed arrives when what it
has sent does. Each function here follows one schedule of the layers, with seconds in place
of tensors. A test holds them to the real layers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import zip_longest
from typing import NamedTuple

# Blocks of one kind settle into a rhythm at once, so only this many are played through.
_BLOCKS_PLAYED = 3


class Attend(NamedTuple):
    """One self-attention layer on one rank. The times are in seconds, for all its micro-batches.

    Attributes:
        compute: The attention itself.
        inputs: Ulysses' transfer of queries, keys and values, or 0.
        outputs: Its transfer of the result, or 0.
        keys: The ring's transfer of keys and values at each hop.
        width: The number of ranks that Ulysses trades among.
        hops: The ring's size, less one.
        stages: The ranges of heads that go one after another, if there are no micro-batches.
    """

    compute: float
    inputs: float = 0
    outputs: float = 0
    keys: float = 0
    width: int = 1
    hops: int = 0
    stages: int = 1


class Sum(NamedTuple):
    """A collective of tensor parallel. The times are in seconds, for all micro-batches.

    Attributes:
        overlapping: The part during which a micro-batch gives way. A norm's sum has none.
        blocking: The part after that, which it waits for at once.
    """

    overlapping: float
    blocking: float = 0


# A bare number stands for so many seconds of compute.
Block = tuple[float | Attend | Sum, ...]


@lru_cache(maxsize=256)
def hidden_seconds(
    blocks: tuple[tuple[Block, int], ...], micro_batches: int, latency: float
) -> float:
    """Return for how long the link works while the device does, in these blocks in a row.

    Each block is repeated as often as its count says. Each message holds the link for `latency`
    beyond the time of its bytes.
    """
    play = partial(_play, micro_batches=micro_batches, latency=latency)
    hidden = play(sum((block * min(count, _BLOCKS_PLAYED) for block, count in blocks), ()))
    for block, count in blocks:
        if count > _BLOCKS_PLAYED:
            each = play(block * _BLOCKS_PLAYED) - play(block * (_BLOCKS_PLAYED - 1))
            hidden += each * (count - _BLOCKS_PLAYED)
    return hidden


class _Timeline:
    """The clocks of a rank's device and link, while one schedule is played through."""

    def __init__(self, latency: float) -> None:
        self.hidden = 0.0  # The link has worked this much longer than the device has waited.
        self._now = self._link_free = 0.0
        self._latency = latency

    def compute(self, seconds: float) -> None:
        self._now += seconds

    def send(self, seconds: float) -> float:
        """Start a transfer, and return the time at which it arrives."""
        self._link_free = max(self._link_free, self._now) + seconds + self._latency
        self.hidden += seconds + self._latency
        return self._link_free

    def wait(self, arrival: float) -> None:
        self.hidden -= max(arrival - self._now, 0)
        self._now = max(arrival, self._now)


def _play(work: Block, micro_batches: int, latency: float) -> float:
    time = _Timeline(latency)
    if micro_batches > 1:
        arrivals: dict[int, list[float]] = {}
        parts = (_MicroBatch(time, i, micro_batches, arrivals) for i in range(micro_batches))
        # They take turns, each until it gives way.
        for _ in zip_longest(*(part.run(work) for part in parts)):
            pass
        return time.hidden
    for item in work:
        if isinstance(item, Sum):
            time.wait(time.send(item.overlapping + item.blocking))
        elif not isinstance(item, Attend):
            time.compute(item)
        elif item.width > 1:
            _ulysses(time, item)
        elif item.hops:
            _ring_in_stages(time, item)
        else:
            time.compute(item.compute)
    return time.hidden


def _ulysses(time: _Timeline, layer: Attend) -> None:
    """A stage's inputs leave while the one before attends, and its output while the next does."""
    returning, coming = [], time.send(layer.inputs / layer.stages)
    for stage in range(layer.stages):
        arrival = coming
        if stage + 1 < layer.stages:
            coming = time.send(layer.inputs / layer.stages)
        time.wait(arrival)
        for _ in _ring(time, layer):
            pass
        returning.append(time.send(layer.outputs / layer.stages))
    time.wait(max(returning))


def _ring(time: _Timeline, layer: Attend) -> Iterator[None]:
    """Play one stage's ring. It pauses once its last transfer is under way."""
    for hop in range(layer.hops + 1):
        arrival = time.send(layer.keys / layer.stages) if hop < layer.hops else 0
        if hop == layer.hops - 1:
            yield
        time.compute(layer.compute / layer.stages / (layer.hops + 1))
        time.wait(arrival)


def _ring_in_stages(time: _Timeline, layer: Attend) -> None:
    """Each stage's ring starts before the one before it ends."""
    rings = [_ring(time, layer) for _ in range(layer.stages)]
    next(rings[0])
    for current, following in zip_longest(rings, rings[1:]):
        if following:
            next(following)
        next(current, None)


@dataclass(frozen=True)
class _MicroBatch:
    """One of `count` micro-batches in a schedule. It gives way wherever its methods yield.

    All of them share `arrivals`, which has the times of their keys and values for each layer.
    """

    time: _Timeline
    index: int
    count: int
    arrivals: dict[int, list[float]]

    def run(self, work: Block) -> Iterator[None]:
        for position, item in enumerate(work):
            if isinstance(item, Sum):
                yield from self._sum(item)
            elif not isinstance(item, Attend):
                self.time.compute(item / self.count)
            elif item.width > 1:
                yield from self._ulysses(item, self.arrivals.setdefault(position, []))
            elif item.hops:
                yield from self._ring(item, self.arrivals.setdefault(position, []))
            else:
                yield  # It needs the keys of the other micro-batches.
                self.time.compute(item.compute / self.count)

    def _sum(self, item: Sum) -> Iterator[None]:
        time = self.time
        if item.overlapping:
            arrival = time.send(item.overlapping / self.count)
            yield
            time.wait(arrival)
        if item.blocking or not item.overlapping:
            time.wait(time.send(item.blocking / self.count))

    def _ring(self, layer: Attend, keys: list[float]) -> Iterator[None]:
        """Each attends to all keys but the peers' last ones, and then in its next turn to those."""
        time, own = self.time, layer.compute / self.count
        late = own * layer.hops / (layer.hops + 1) / self.count
        keys.append(time.send(layer.hops * layer.keys / self.count))
        yield
        time.wait(keys[-2])
        time.compute(own - late)
        yield
        time.wait(keys[-1])
        time.compute(late)

    def _ulysses(self, layer: Attend, keys: list[float]) -> Iterator[None]:
        """The peers' queries go first, so that their output travels while our own attend."""
        time, queries = self.time, layer.inputs / 3 / self.count
        keys.append(time.send(2 * queries + layer.hops * layer.keys / self.count))
        arrival = time.send(queries)
        yield
        time.wait(max(arrival, keys[-1]))
        own = layer.compute / self.count / layer.width
        time.compute(own * (layer.width - 1))
        arrival = time.send(layer.outputs / self.count)
        time.compute(own)
        yield
        time.wait(arrival)
