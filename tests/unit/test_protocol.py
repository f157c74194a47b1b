"""The table of requests, and the rank layout by which they are addressed."""

import inspect
from unittest import mock

import pytest
import torch

from parallel_core.cli import doctor
from parallel_core.comm import transport
from parallel_core.layout import RankLayout
from parallel_core.runtime.host.worker_group import WorkerGroup
from parallel_core.runtime.network.agent import _RelayedWorker
from parallel_core.runtime.protocol import RULES, Requests
from parallel_core.runtime.worker.worker import Worker


def public_methods(kind):
    functions = {name: value for name, value in vars(kind).items() if inspect.isfunction(value)}
    return {
        name: list(inspect.signature(function).parameters)
        for name, function in functions.items()
        if not name.startswith("_")
    }


def test_a_worker_answers_the_requests_of_the_table_and_no_others():
    assert public_methods(Worker) == public_methods(Requests)
    assert RULES.keys() == public_methods(Requests).keys()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("run_function", {"module": "math", "name": "sqrt", "arguments": {}}),
        ("keep_controlnets", {"model": 0, "configs": {}}),
        ("call", {"model": 0, "inputs": {"patches": {"pickles": {}, "tensors": {}}}}),
        ("replace_code", {"model": 0, "code": None, "names": frozenset()}),
        ("_use_device", {}),
    ],
)
def test_another_machine_takes_no_code_and_nothing_outside_the_table(name, arguments):
    worker = mock.Mock()
    with pytest.raises(ValueError, match=f"takes no such request: {name}"):
        _RelayedWorker._for_this_machine(worker, name, arguments)
    data = {"model": 0, "inputs": {"patches": None}}
    assert _RelayedWorker._for_this_machine(worker, "call", data) == data


def test_the_doctor_does_not_say_that_a_failed_transport_passed(monkeypatch, capsys):
    monkeypatch.setattr(transport, "nccl_version", lambda: "2.27")
    monkeypatch.delenv("DISTRI_TRANSPORT", raising=False)
    devices, workers = ("cuda:0", "cuda:1"), WorkerGroup(mock.Mock(), mock.Mock())
    nccl, without_peer_access, *_ = transport.transports_for(devices)
    workers.give_up(nccl, devices)
    workers.give_up(without_peer_access, ("cuda:0", "attic/cuda:0"))  # That was another link.
    doctor._transports(workers, devices, are_joined=True)
    lines = [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines()]
    assert lines == ["NCCL: FAILED", "NCCL without peer access: passed"]


def test_the_rank_layout_is_a_grid_of_batch_cfg_tokens_and_tp():
    layout, grid = RankLayout(batch=4, cfg=2, tokens=3, tp=5), torch.arange(120).view(4, 2, 3, 5)
    assert [grid[layout.position(rank)] for rank in range(layout.world_size)] == [*range(120)]
    assert list(layout.replica_ranks(layout.replica_at(2, 1))) == grid[2, 1].flatten().tolist()
    assert list(layout.tp_group(1, 2)) == grid[0, 1, 2].tolist()
    for dim, axis in enumerate(["batch", "cfg", "tokens", "tp"]):
        assert layout.groups(axis) == grid.movedim(dim, -1).flatten(0, 2).tolist()
    assert [layout.shard_index(rank) for rank in range(120)] == [*range(5)] * 24
    assert layout.groups("tokens", "tp") == grid.view(8, 15).tolist()
