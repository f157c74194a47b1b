"""The messages between machines, and which devices a plan gets there."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parallel_core import Plan
from parallel_core.comm.rendezvous import check_rendezvous
from parallel_core.comm.transport import nccl_version, transports_for
from parallel_core.env import read_secret
from parallel_core.hardware.devices import RemoteDevice
from parallel_core.hardware.selection import choose_devices, parse_devices
from parallel_core.runtime.network import identity, wire
from parallel_core.runtime.network.channel import Channel, Refused

LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text()),
    st.sampled_from([..., range(2, 9), torch.bfloat16, "tensor"]),
)
DATA = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(LEAVES, inner),
    max_leaves=12,
)


def travelled(message):
    return wire.decode([bytearray(frame) for frame in wire.encode(message)])


@given(DATA)
def test_data_comes_back_as_it_was(message):
    assert travelled(message) == message


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64])
def test_tensors_come_back_as_they_were(dtype):
    whole = (torch.randn(3, 5) * 3).to(dtype)
    for tensor in (whole, whole.T, whole[:0], whole[1, 1]):
        back = travelled({"x": tensor})["x"]
        assert (back.dtype, back.float().tolist()) == (dtype, tensor.float().tolist())


def test_code_and_large_messages_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="travelled is code or an object"):
        wire.encode({"patch": [travelled]})
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 1 << 20)
    with pytest.raises(ValueError, match=r"4 MiB is too large.*limit is 1 MiB"):
        wire.encode(torch.zeros(1 << 20))


@pytest.mark.parametrize(
    "text",
    [
        *('{"pickle": "x"}', '{"dtype": "torch.load"}', "{}", '{"dict": [[[], 1]]}', "[" * 10**5),
        *('{"tensor": [1, "torch.float32", [3]]}', '{"tensor": [7, "torch.uint8", [8]]}'),
    ],
    ids=lambda text: text[:20],
)
def test_malformed_messages_are_one_kind_of_error(text):
    with pytest.raises(ValueError):
        wire.decode([bytearray(text.encode()), bytearray(8)])


@pytest.fixture
def pair():
    """`pair(change)` gives both ends. `change` may alter the worker's bytes after the greeting."""
    opened = []

    def connected():
        with socket.create_server(("127.0.0.1", 0)) as server:
            ends = socket.create_connection(server.getsockname()), server.accept()[0]
        opened.extend(ends)
        return ends

    def make(change=lambda data: data, secrets=(b"one", b"one")):
        (host, to_host), (worker, to_worker), greeted = connected(), connected(), threading.Event()

        def relay(source, target, change):
            try:
                while data := source.recv(1 << 16):
                    target.sendall(change(data) if greeted.is_set() else data)
            except OSError:
                pass

        for way in ((to_worker, to_host, change), (to_host, to_worker, bytes)):
            threading.Thread(target=relay, args=way, daemon=True).start()
        with ThreadPoolExecutor() as threads:
            ends = list(threads.map(Channel, (host, worker), secrets, (True, False)))
        greeted.set()
        return ends

    yield make
    for end in opened:
        end.close()


def test_both_ends_need_the_secret(pair):
    host, worker = pair()
    worker.send("ping", torch.arange(10**6))
    assert torch.equal(host.receive()[1], torch.arange(10**6))
    host.send("pong")
    assert worker.receive() == ("pong",)
    with pytest.raises(Refused, match="the secrets differ"):
        pair(secrets=(b"one", b"two"))


def test_a_changed_message_ends_the_link(pair):
    host, worker = pair(lambda data: data.replace(b"ping", b"pong"))
    worker.send("ping")
    with pytest.raises(ConnectionError, match="failed its authentication"):
        host.receive()


def test_a_repeated_message_ends_the_link(pair):
    seen = bytearray()
    host, worker = pair(lambda data: (seen.extend(data), data)[1])
    worker.send("once")
    assert host.receive() == ("once",)
    worker._socket.sendall(bytes(seen))
    with pytest.raises(ConnectionError, match="failed its authentication"):
        host.receive()


def joined(name, count, nccl=True):
    found = [RemoteDevice(f"{name}/cuda:{index}") for index in range(count)]
    for device in found:
        device.peer = SimpleNamespace(
            nccl=nccl and nccl_version(), address="192.0.2.1", name=name, platform="other"
        )
    return found


def test_the_layout_over_machines_with_three_and_two_cards():
    def chosen(**degrees):
        found = choose_devices(
            (), Plan(**degrees), torch.device("cuda:0"), ["a"] * 3, joined("b", 2)
        )
        return " ".join(found).replace("cuda:", "")

    assert chosen(ulysses=3) == "0 1 2"
    assert (
        chosen(tp=2, cfg=2) == chosen(ring=2, cfg=2) == chosen(ulysses=2, ring=2) == "0 1 b/0 b/1"
    )
    assert chosen(ring=5) == "0 1 2 b/0 b/1"
    with pytest.raises(ValueError, match="each 4 workers in a row must be on one machine"):
        chosen(ulysses=4)
    assert parse_devices("0, B/1; b/cuda:0") == ("cuda:0", "b/cuda:1", "b/cuda:0")


def test_all_machines_must_have_nccl_for_it_to_be_used(monkeypatch):
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: True)
    assert transports_for(["cuda:0", *joined("b", 1)])[0].backend == "nccl"
    (way,) = transports_for(["cuda:0", *joined("windows", 1, nccl=False)])
    assert (way.backend, way.address) == ("gloo", "192.0.2.1")


def test_ranks_meet_only_on_one_network_and_one_system():
    check_rendezvous(joined("b", 2), "192.0.2.1")
    with pytest.raises(ValueError, match="b reaches ComfyUI at 192"):
        check_rendezvous(joined("b", 2), "192.0.2.9")
    with pytest.raises(ValueError, match="different operating systems"):
        check_rendezvous(["cuda:0", *joined("b", 1)], "192.0.2.1")


def test_the_operators_settings(monkeypatch):
    monkeypatch.setenv("DISTRI_SECRET", "short")
    with pytest.raises(ValueError, match="at least 16 characters"):
        read_secret()
    assert identity.parse_address(" server.lan:29600 ") == ("server.lan", 29600)
    for text in ("29600", "server", "http://server:1", "server:0", "server:70000", ":1"):
        with pytest.raises(ValueError, match="Write HOST:PORT"):
            identity.parse_address(text)
