"""The shared-memory transport on real ranks: long messages, slow copies, faults and leftovers."""

import errno
import gc
import os
import random
import shutil
import sys
import tempfile
import weakref
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import ClassVar
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from environment import ROOT
from parallel_core import Plan
from parallel_core.comm import shm_links
from parallel_core.comm.backends import aux_process_group
from parallel_core.comm.graph_breaks import GraphBreaks
from parallel_core.comm.group import Group, Route, Traffic
from parallel_core.comm.mesh import build_mesh
from parallel_core.comm.rendezvous import open_store
from parallel_core.comm.shm_buffer import SLOTS, buffer_bytes
from parallel_core.comm.transport import SHM_BACKEND
from parallel_core.hardware import shared_memory
from support.long_messages import LONGER_THAN_THE_BUFFER, check_long_messages, open_transfers

pytestmark = pytest.mark.windows
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or needs gloo")

CPU = torch.device("cpu")
THIRD_RANK = """
import datetime, sys, time, torch
from parallel_core.comm import backends, group, rendezvous, transport
store, patience = rendezvous.open_store(sys.argv[1], 3, ""), datetime.timedelta(minutes=1)
own = backends.aux_process_group(transport.SHM_BACKEND, store, 2, 3, patience)
group.Group(own).all_reduce(torch.ones(1))
time.sleep(60)
"""


def test_messages_longer_than_the_buffer_while_others_are_in_flight(ranks):
    ranks(3, check_long_messages)


def check_sums(dtype):
    size = dist.get_world_size()
    for length in (1, 7, 200_001):  # the longest is added up in shares
        parts = torch.randn(size, length, generator=torch.Generator().manual_seed(0)).to(dtype)
        total = Group.of(None).all_reduce(parts[dist.get_rank()].clone())
        assert total.equal(sum(part.float() for part in parts).to(dtype))
    assert Group.of(None).all_reduce_min(dist.get_rank() + 0.5) == 0.5
    names = [None] * size
    dist.all_gather_object(names, "x" * dist.get_rank())
    assert names == ["x" * peer for peer in range(size)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.quick
def test_every_rank_gets_the_same_sum_rounded_once(ranks, size, dtype):
    ranks(size, check_sums, dtype)


class SlowCopies:
    """A copy stream at its worst: a copy runs only once it has been asked about a few times."""

    copied: ClassVar = []  # the length of each copy, on any stream

    def __init__(self, device):
        self._queue = []

    def copy(self, target, source, after):
        self._queue.append(event := {"target": target, "source": source, "asked": 0})
        return event

    def is_done(self, event):
        event["asked"] += 1
        if event["asked"] > 3:
            self.wait(event)
        return all(queued is not event for queued in self._queue)

    def wait(self, event):
        while any(queued is event for queued in self._queue):
            first = self._queue.pop(0)
            first["target"].copy_(first["source"])
            self.copied.append(len(first["source"]))

    def mark(self):
        return None

    def drain(self):
        if self._queue:
            self.wait(self._queue[-1])


@torch.inference_mode()
def check_slow_copies():
    with mock.patch.object(shm_links, "copies_for", SlowCopies):
        check_long_messages()
        group = build_mesh(Plan(ulysses=3)).tokens
    SlowCopies.copied.clear()
    sizes = dict.fromkeys(range(3), 1000)
    group.all_to_all(torch.zeros(3000, dtype=torch.uint8), sizes, sizes).wait()
    traded = sum(SlowCopies.copied)
    group.gather(torch.zeros(1000, dtype=torch.uint8), 0, [1000] * 3)
    return traded, sum(SlowCopies.copied) - traded


def test_flags_follow_slow_copies_and_a_ranks_own_share_is_never_copied_out(ranks):
    # A trade is two shares out and two in. A gather's piece goes out once, for both readers.
    assert ranks(3, check_slow_copies) == [(4000, 3000)] * 3


@torch.inference_mode()
def check_any_order():
    with mock.patch.multiple(shm_links, copies_for=SlowCopies, CHUNK_BYTES=512):
        mesh = build_mesh(Plan(ulysses=dist.get_world_size()), timeout=timedelta(seconds=60))
        for seed in range(4):
            opened = open_transfers([mesh.tokens, mesh.background], 7)
            random.Random(10 * seed + dist.get_rank()).shuffle(opened)
            assert all(handle.wait().equal(expected) for handle, expected in opened)


@pytest.mark.parametrize("size", [2, 3])
def test_each_rank_may_wait_for_long_transfers_in_its_own_order(ranks, size):
    ranks(size, check_any_order)


def check_progress_without_a_wait():
    """The ranks only start transfers in another group, and meet by gloo, which moves nothing."""
    gloo, mesh = dist.new_group(backend="gloo"), build_mesh(Plan(ulysses=2))
    with mock.patch.object(shm_links, "CHUNK_BYTES", 512):
        handle, expected = open_transfers([mesh.tokens], 6)[-1]
        for _ in range(20):
            dist.barrier(gloo)
            open_transfers([mesh.background], 1)
    ((_, _, received),) = handle._in_flight
    has_arrived = received.equal(expected)
    mesh.drain()
    return has_arrived


@on_linux
def test_open_transfers_move_whenever_another_starts(ranks):
    assert ranks(2, check_progress_without_a_wait) == [True] * 2


class HeldCopies(SlowCopies):
    """Copies out of a slot end only after many more rounds than it takes to find every chunk."""

    def is_done(self, event):
        event["asked"] += 1
        return event["asked"] > 2 * SLOTS and super().is_done(event)


def check_a_reader_that_leaves():
    """Rank 1 takes a whole buffer from rank 0 and leaves. Rank 0 then needs a slot for rank 2."""
    gloo, rank = dist.new_group(backend="gloo"), dist.get_rank()
    with mock.patch.object(shm_links, "copies_for", HeldCopies) if rank == 1 else nullcontext():
        links = dist.new_group(timeout=timedelta(seconds=20))._links
    while links._arriving:  # Joining has left a chunk in a slot.
        links._advance()
    message, one = torch.ones(SLOTS * 512, dtype=torch.uint8), torch.ones(1, dtype=torch.uint8)
    with mock.patch.object(shm_links, "CHUNK_BYTES", 512):
        if rank == 0:
            links.start([(message, [1])], {}).wait()
        dist.barrier(gloo)
        if rank == 0:
            links.start([(one, [2])], {}).wait()
        else:
            links.start([], {0: message if rank == 1 else one}).wait()
    dist.barrier(gloo)
    links.barrier().wait()


@on_linux
def test_a_reader_that_has_all_its_chunks_leaves_the_sender_a_slot(ranks):
    ranks(3, check_a_reader_that_leaves)


def check_nothing_is_kept_for_the_replay():
    breaks, actions = GraphBreaks(), []
    breaks.between_graphs = lambda action: (actions.append(action), action())
    group = breaks.group(dist.group.WORLD, Traffic(), None)
    sent, summed, sizes = torch.ones(4), torch.ones(3), {0: 2, 1: 2}
    comm_buffer = group.comm_buffer(Route.ALL, 8, CPU)
    received = group.all_to_all(sent, sizes, sizes).wait()
    group.all_reduce(summed)
    group.transfer_async(comm_buffer).wait()
    storages = [
        weakref.ref(t.untyped_storage()) for t in (sent, summed, received, comm_buffer.sent)
    ]
    assert all(storage() is not None for storage in storages)
    del sent, summed, received, comm_buffer
    return len(actions), [storage() for storage in storages]


def test_a_graphs_collectives_keep_no_message_allocated(ranks):
    assert ranks(2, check_nothing_is_kept_for_the_replay) == [(5, [None] * 4)] * 2


def check_absent_rank(fault):
    """The third rank is a process of its own, so that the shared ones all live on."""
    rank, folder = dist.get_rank(), [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    third = psutil.Popen([sys.executable, "-c", THIRD_RANK, *folder], cwd=ROOT) if rank == 0 else 0
    hang_timeout = timedelta(seconds=600 if fault == "kill" else 3)
    group = aux_process_group(
        SHM_BACKEND, open_store(folder[0], 3, SHM_BACKEND), rank, 3, hang_timeout
    )
    try:
        assert Group(group).all_reduce(torch.ones(1)) == 3
        if third:
            getattr(third, fault)()
        with pytest.raises(RuntimeError) as failure:
            Group(group).all_reduce(torch.ones(LONGER_THAN_THE_BUFFER // 4))
        dist.barrier()
        return str(failure.value)
    finally:
        group.shutdown()
        if third:
            with suppress(psutil.NoSuchProcess):
                third.kill()
            shutil.rmtree(folder[0])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("kill", "Rank 2 ended in the middle"),
        pytest.param("suspend", "Rank 2 did not join a collective in 3 s", marks=pytest.mark.full),
    ],
)
def test_an_absent_rank_ends_the_collective_by_name(ranks, fault, words):
    assert all(words in error for error in ranks(2, check_absent_rank, fault))


def check_mismatch():
    group = Group(dist.new_group())
    with pytest.raises(RuntimeError, match=r"Rank . sent \d+ bytes where \d+ were due"):
        group.all_reduce(torch.ones(3 + group.rank))
    dist.destroy_process_group(group._process_group)


def test_ranks_that_disagree_get_an_error_and_no_values(ranks):
    ranks(2, check_mismatch)


def own_buffers():
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:distri" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def check_leftovers():
    gc.collect()  # The errors that earlier tests have caught hold views of their groups' buffers.
    before, files = own_buffers(), psutil.Process().num_fds()
    group = dist.new_group()
    Group(group).all_reduce(torch.ones(LONGER_THAN_THE_BUFFER // 4))
    assert own_buffers() - before == 3 * buffer_bytes(3)
    dist.destroy_process_group(group)
    assert (own_buffers(), psutil.Process().num_fds()) == (before, files)


@on_linux
def test_buffers_are_bounded_have_no_name_and_go_with_their_group(ranks):
    names = set(os.listdir("/dev/shm"))
    ranks(3, check_leftovers)
    assert set(os.listdir("/dev/shm")) == names


@on_linux
@pytest.mark.parametrize("has_memfd", [True, False])
def test_only_its_user_can_open_it_and_it_has_no_name(monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create")
    ram = shared_memory.SharedRam(8192)
    first, second = (shared_memory.attach(ram.address, 8192) for _ in range(2))
    status = os.stat(ram.address)
    assert (status.st_mode & 0o777, status.st_nlink) == (0o600, 0)
    ram.close()
    first[-1] = 7
    assert second[-1] == 7


@on_linux
def test_too_little_shared_memory_names_the_remedy(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(os, "posix_fallocate", mock.Mock(side_effect=full))
    with pytest.raises(OSError, match=r"too little shared memory .* --shm-size=1g.* page file"):
        shared_memory.SharedRam(8192)


def test_the_tests_ranks_are_on_it(ranks):
    assert ranks(2, dist.get_backend) == [SHM_BACKEND] * 2
