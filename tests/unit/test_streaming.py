"""Offload's order of copies, its slots and its shared memory, on the CPU."""

import itertools
import os
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from parallel_core import Plan
from parallel_core.comm.mesh import Mesh
from parallel_core.engine.split_model import SplitModel
from parallel_core.hardware import memory as host_memory
from parallel_core.hardware import shared_memory
from parallel_core.hardware.copies import PlainCopies
from parallel_core.hardware.shared_memory import SharedMemory, attach
from parallel_core.offload.packing import Packing, bind
from parallel_core.offload.residency import WeightSizes, eviction_order
from parallel_core.offload.streaming import Streamed, Streamer
from parallel_core.selftest.models import seeded


class TwoStreams:
    """A GPU at its worst: copies run as early as their events allow, or as late."""

    def __init__(self, late):
        self.late, self.log = late, []
        self._queue, self._serials = [], itertools.count()
        self.marks = 0
        self.last_use = {}  # by slot: the mark that follows its last computation

    def copy(self, target, source, after):
        # The computation lags behind Python, so a copy must wait for the slot's last user.
        assert after >= self.last_use.get(target.data_ptr(), 0)
        self.log.append(("copy", source.data_ptr(), target.data_ptr()))
        self._queue.append((event := next(self._serials), target, source))
        if not self.late:
            self.drain()
        return event

    def wait(self, event):
        while self._queue and self._queue[0][0] <= event:
            _, target, source = self._queue.pop(0)
            target.copy_(source)

    def mark(self):
        self.marks += 1
        return self.marks

    def drain(self):
        self.wait(float("inf"))


class Block(nn.Linear):
    def forward(self, x, copies=None):
        if copies:
            copies.log.append(("run", self))
            copies.last_use[self.weight.data_ptr()] = copies.marks + 1
        return super().forward(x).tanh()


def streamed(count, copies):
    torch.manual_seed(0)
    modules, blocks = [Block(40, 40) for _ in range(count)], []
    plain = [(m.weight.detach(), m.bias.detach()) for m in modules]
    for module in modules:
        weights = {(module, name): weight.detach() for name, weight in module.named_parameters()}
        packing = Packing({slot: weight.to("meta") for slot, weight in weights.items()})
        blocks.append(Streamed(module, packing, torch.zeros(packing.nbytes, dtype=torch.uint8)))
        for slot, weight in weights.items():
            packing.write(slot, weight, blocks[-1].host_buffer)
        bind(blocks[-1].host_weights)

    def call(order):
        x = expected = torch.ones(40)
        for index in order:
            x = modules[index](x, copies)
            expected = nn.functional.linear(expected, *plain[index]).tanh()
        assert torch.equal(x, expected)

    return Streamer(blocks, torch.device("cpu"), copies), blocks, call


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("count", [3, 4, 5])
def test_the_next_block_is_copied_before_this_one_runs(count, late):
    copies = TwoStreams(late)
    streamer, blocks, call = streamed(count, copies)
    homes = {block.host_buffer.data_ptr(): index for index, block in enumerate(blocks)}
    modules = {block.module: index for index, block in enumerate(blocks)}
    before = [block.host_buffer.clone() for block in blocks]
    call(range(count))
    call(range(count))

    events = [(kind, (homes if kind == "copy" else modules)[what]) for kind, what, *_ in copies.log]
    one_call = [e for i in range(count) for e in (("copy", (i + 1) % count), ("run", i))]
    assert events == [("copy", 0), *one_call, *one_call]
    targets = [entry[2] for entry in copies.log if entry[0] == "copy"]
    assert len(set(targets)) == 2
    assert all(a != b for a, b in itertools.pairwise(targets))
    assert all(
        torch.equal(block.host_buffer, old) for block, old in zip(blocks, before, strict=True)
    )
    assert streamer.copied_bytes == (2 * count + 1) * len(blocks[0].host_buffer)


@pytest.mark.parametrize("late", [False, True])
@given(st.integers(1, 6), st.data())
def test_any_order_is_right_and_a_steady_one_is_learned(late, count, data):
    streamer, blocks, call = streamed(count, TwoStreams(late))
    call(data.draw(st.lists(st.integers(0, count - 1), max_size=9)))
    order = data.draw(st.permutations(range(count)))
    for _ in range(3):
        streamer.copied_bytes = 0
        call(order)
    assert streamer.copied_bytes == (count if count > 2 else 0) * len(blocks[0].host_buffer)


def test_outside_its_forward_a_block_has_its_own_weights():
    streamer, blocks, call = streamed(4, TwoStreams(late=False))
    weights = [block.module.weight.clone() for block in blocks]
    call(range(4))
    with pytest.raises(RuntimeError):
        blocks[2].module(torch.ones(3))
    assert all(torch.equal(b.module.weight, w) for b, w in zip(blocks, weights, strict=True))
    call(range(4))
    streamer.close()
    assert "forward" not in vars(blocks[0].module)


@given(st.integers(2, 80), st.data())
def test_streamed_blocks_lie_evenly_among_the_others(total, data):
    count = data.draw(st.integers(1, total))
    chosen = sorted(eviction_order(total)[:count])
    gaps = [b - a for a, b in itertools.pairwise([-1, *chosen, total])]
    assert max(gaps) <= 2 * total / count + 1


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(0, 1500))
def test_as_many_blocks_stay_as_fit(blocks, room):
    weights = WeightSizes(sum(blocks) + 7, blocks)
    count = weights.count_to_fit(room)
    assert all(weights.on_device(fewer) > room for fewer in range(count))
    assert weights.on_device(count) <= max(room, weights.on_device(len(blocks)))
    assert [weights.count_for(percent) for percent in (0, 100)] == [len(blocks), 0]


@pytest.mark.parametrize("ram", [1e12, 1e9], ids=["in RAM", "on disk"])
@pytest.mark.windows
def test_shared_memory_is_one_copy_and_leaves_nothing(ram, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "available_ram", lambda: ram)
    memory = SharedMemory(8192, shared_memory.fits_in_ram(8192), tmp_path)
    first, second = attach(memory.address, 8192), attach(memory.address, 8192)
    first[5000] = 7
    assert (second[5000], memory.in_ram) == (7, ram > 1e9)
    del first, second
    memory.close()
    assert not os.path.exists(memory.address)
    assert not list(Path(tmp_path).iterdir())


def test_weights_that_fit_neither_ram_nor_disk(tmp_path):
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"needs 1e\+06 GB .* Free some"):
        SharedMemory(10**15, False, tmp_path)


def test_a_containers_limit_counts_but_not_its_cache_of_files(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert host_memory.available_ram() == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert host_memory.available_ram() > 1e6


def test_streaming_in_the_wrong_order_raises():
    model = seeded("transformer")
    module = model.blocks[0]
    packing = Packing({(module.up, "weight"): module.up.weight.to("meta")})
    block = Streamed(module, packing, torch.zeros(packing.nbytes, dtype=torch.uint8))

    def stream():
        return Streamer([block], torch.device("cpu"), PlainCopies())

    split = SplitModel(model, Plan(ulysses=2), Mesh())
    with pytest.raises(RuntimeError, match="Streaming must start before"):
        stream()
    split.remove()

    streamer = stream()
    split = SplitModel(model, Plan(ulysses=2), Mesh())
    with pytest.raises(RuntimeError, match="Close the engine first"):
        streamer.close()
    split.remove()
    streamer.close()
    assert "forward" not in vars(module)
