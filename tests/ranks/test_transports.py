"""The order of transports, their settings, the test of the links, and what their errors say."""

import os
import subprocess
import sys
import threading
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from environment import ROOT
from parallel_core import Plan
from parallel_core.comm import transport
from parallel_core.comm.backends import aux_process_group
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import build_mesh, check_links
from parallel_core.comm.rendezvous import open_store
from parallel_core.comm.transport import GLOO, SHARED_MEMORY, SHM_BACKEND, transports_for
from parallel_core.hardware import nvml
from parallel_core.runtime.heartbeat import Heartbeat, Watchdog
from parallel_core.runtime.process import Process
from parallel_core.runtime.worker.worker import Worker

CARDS = ["cuda:0", "cuda:1"]


@pytest.fixture
def nccl(monkeypatch):
    monkeypatch.setattr(transport.dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 28, 0), raising=False)


def test_the_order_of_trial(nccl, monkeypatch):
    ways = transports_for(CARDS)
    assert [way.backend for way in ways] == ["nccl", "nccl", SHM_BACKEND, "gloo"]
    assert [way.cpu_backend for way in ways] == [SHM_BACKEND] * 3 + ["gloo"]
    assert transports_for(["cpu", "cpu"]) == [SHARED_MEMORY, GLOO]
    shared = transports_for(["cuda:0", "cuda:0"])[0]
    assert shared.environment(0)["NCCL_HOSTID"] != shared.environment(1)["NCCL_HOSTID"]
    monkeypatch.setattr(transport.dist, "is_nccl_available", lambda: False)
    assert transports_for(CARDS) == [SHARED_MEMORY, GLOO]


@pytest.mark.parametrize(
    ("text", "way"),
    [
        (" Gloo", GLOO),
        ("SHM", SHARED_MEMORY),
        ('"shm"', SHARED_MEMORY),
        ("shared memory", SHARED_MEMORY),
    ],
)
def test_a_chosen_transport_is_the_only_one(nccl, monkeypatch, text, way):
    monkeypatch.setenv("DISTRI_TRANSPORT", text)
    assert transports_for(CARDS) == [way]


def test_an_unknown_transport(monkeypatch):
    monkeypatch.setenv("DISTRI_TRANSPORT", "mpi")
    with pytest.raises(ValueError, match=r"is 'mpi'\. Use shm or gloo"):
        transports_for(CARDS)


def test_nccls_settings(nccl, monkeypatch):
    first, second = (way.environment(0) for way in transports_for(CARDS)[:2])
    assert (first["NCCL_GRAPH_REGISTER"], first["TORCH_NCCL_HIGH_PRIORITY"]) == ("0", "1")
    assert first["NCCL_GRAPH_MIXING_SUPPORT"] == "0"
    assert dict(second.items() - first.items()) == {
        "NCCL_P2P_DISABLE": "1",
        "NCCL_CUMEM_HOST_ENABLE": "0",
        "NCCL_NVLS_ENABLE": "0",
    }
    monkeypatch.setenv("TORCH_NCCL_HIGH_PRIORITY", "0")
    assert transports_for(CARDS)[0].environment(0)["TORCH_NCCL_HIGH_PRIORITY"] == "0"
    assert "--shm-size=1g" in transports_for(CARDS)[0].explain("unhandled system error")


@pytest.mark.parametrize(("version", "is_set"), [("2.7.1+cu128", True), ("2.10.0+cu130", False)])
def test_only_an_old_torch_is_told_to_record_no_streams(nccl, monkeypatch, version, is_set):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    variables = transports_for(CARDS)[0].environment(0)
    assert ("TORCH_NCCL_AVOID_RECORD_STREAMS" in variables) == is_set


@pytest.mark.parametrize(
    ("driver", "version", "is_set"),
    [(12090, (2, 27, 3), True), (12080, (2, 28, 0), False), (13000, (2, 26, 2), False)],
)
def test_communicators_are_ordered_where_they_still_overlap(
    nccl, monkeypatch, driver, version, is_set
):
    monkeypatch.setattr(nvml, "driver_cuda_version", lambda: driver)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: version)
    assert ("NCCL_LAUNCH_ORDER_IMPLICIT" in transports_for(CARDS)[0].environment(0)) == is_set


def check_timeouts():
    day = timedelta(days=1)
    mesh = build_mesh(Plan(ring=2, tp=2), timeout=day)
    groups = (mesh.tokens, mesh.background, mesh.tp, mesh.cpu_group)
    return {group._process_group._links._seconds for group in groups}


def test_every_group_gets_the_timeout(ranks):
    assert ranks(4, check_timeouts) == [{24 * 3600}] * 4


def check_distant_pair():
    """What the first rank sends straight to the last is garbled, past its first megabyte."""
    group = (mesh := build_mesh(Plan(ulysses=4))).tokens
    stock = group._all_to_all

    def garbled(received, sent, incoming, outgoing):
        if group.rank == 0:
            sent[-1] += 1
        return stock(received, sent, incoming, outgoing)

    group._all_to_all = garbled
    try:
        return check_links(mesh, torch.device("cpu"))
    except RuntimeError as error:
        return str(error)


def test_the_test_of_the_links_covers_ranks_that_are_no_neighbours(ranks):
    wrong = "The link from rank 0 delivered wrong values."
    assert ranks(4, check_distant_pair) == [None, None, None, wrong]


def check_meeting_and_error(path, backend):
    """The group is apart from the default one, as for a VAE's decode."""
    store = open_store(path, 2, backend)
    own = aux_process_group(backend, store, dist.get_rank(), 2, timedelta(minutes=1))
    assert Group(own).all_reduce(torch.ones(1)) == 2
    failing = mock.Mock(**{"rank.return_value": 0, "size.return_value": 2})
    failing.allreduce.side_effect = RuntimeError("CUDA out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        Group(failing).all_reduce(torch.ones(1))
    dist.barrier()
    own.shutdown()


@pytest.mark.parametrize("backend", [pytest.param(SHM_BACKEND, marks=pytest.mark.windows), "gloo"])
def test_ranks_meet_under_any_letters_and_their_errors_stay_their_own(ranks, tmp_path, backend):
    (folder := tmp_path / "José 测试").mkdir()
    ranks(2, check_meeting_and_error, str(folder / "meeting"), backend)


def test_the_auxiliary_group_is_shut_down_as_it_is_left():
    worker = Worker(bool, lambda: None)
    worker._groups._aux_process_group = group = mock.Mock()
    worker.leave_aux()
    group.shutdown.assert_called_once_with()


def test_a_rank_that_waits_for_its_gpu_is_not_the_one_that_hangs():
    beats, leave = {}, threading.Event()

    def synchronize(rank):
        heartbeat = Heartbeat(lambda beat: beats.setdefault(rank, beat))
        heartbeat.working.set()
        leave.wait()
        heartbeat.working.clear()

    def compute(rank):
        heartbeat = Heartbeat(lambda beat: beats.setdefault(rank, beat))
        heartbeat.working.set()
        leave.wait()
        heartbeat.working.clear()

    for rank, function in enumerate([synchronize, compute]):
        threading.Thread(target=function, args=(rank,)).start()
    while len(beats) < 2:
        time.sleep(0.05)
    leave.set()
    watch = Watchdog()
    for rank, beat in beats.items():
        watch.note(rank, beat)
    assert list(watch.suspects([0, 1])) == [1]
    watch.note(2, beats[1])
    assert list(watch.suspects([0, 1, 2])) == [1, 2]  # neither stands out


def test_windows_exit_codes_for_memory_name_the_page_file():
    dead = SimpleNamespace(_process=SimpleNamespace(poll=lambda: 3221225477))
    assert "Enlarge the page file" in Process.cause_of_death(dead)


SCRIPT = """
import torch, torch.distributed as dist
from parallel_core import Plan, parallelize
from parallel_core.selftest.models import seeded

x = torch.randn(1, 4, 7, 3, generator=torch.Generator().manual_seed(0))
split = parallelize(seeded("transformer"), Plan(ulysses=2))
tokens = []
split.blocks[0].up.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1]))
torch.testing.assert_close(split(x), seeded("transformer")(x), atol=1e-4, rtol=0)
assert tokens[-1] == (11, 10)[dist.get_rank()], tokens
# The ranks share one pipe, so each prints its text in a single write.
own = split.forward._mesh.tokens._process_group
print(f"equal over {dist.get_backend(own)}, beside {dist.get_backend()}")
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("setting", "own", "default"),
    [
        ({"GLOO_DEVICE_TRANSPORT": "none"}, SHM_BACKEND, SHM_BACKEND),
        ({}, SHM_BACKEND, "gloo"),
        ({"DISTRI_TRANSPORT": "gloo"}, "gloo", "gloo"),
    ],
)
def test_a_script_under_torchrun_takes_shared_memory(tmp_path, setting, own, default):
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, "--nproc-per-node=2", tmp_path / "script.py"]
    variables = os.environ | setting | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert run.stdout.count(f"equal over {own}, beside {default}") == 2, run.stderr
