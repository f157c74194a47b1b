"""Another machine's side: it joins a host, and runs ordinary workers for it.

The agent relays each request to a worker process, so a worker knows nothing of networks. It takes
only what `protocol.RULES` allows, and puts in its own paths, addresses and shared memory.
"""

import logging
import queue
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from ...comm.transport import nccl_version, transport_named
from ...hardware.gpus import worker_view
from ...hardware.memory import is_out_of_memory, total_bytes
from ...hardware.selection import name_of
from ...hardware.shared_memory import SharedMemory, fits_in_ram
from ...offload.residency import OffloadBuffer
from ..payloads import Failure, ModelId, Progress, ReplyKind
from ..process import Process, threads_for
from ..protocol import RULES, Requests
from .channel import GREETING_SECONDS, Channel, Refused
from .files import ModelFolders
from .identity import Hello, model_digest, versions

_RETRY_SECONDS = 2

log = logging.getLogger("distri")


@dataclass(frozen=True)
class Offer:
    """What this machine lets a host use."""

    name: str
    devices: Sequence[str]
    comfyui: Path
    models: ModelFolders


def work_for(address: tuple[str, int], secret: bytes, offer: Offer) -> NoReturn:
    """Join, and join again whenever the link is lost. Raises `Refused` if that cannot help."""
    hello = Hello(
        name=offer.name,
        versions=versions(offer.comfyui),
        nccl=nccl_version(),
        platform=sys.platform,
        devices=[(d, name_of(d), total_bytes(d), _has_bf16(d)) for d in offer.devices],
    )
    last_warning = ""
    while True:
        try:
            with socket.socket() as connection:
                connection.settimeout(GREETING_SECONDS)
                connection.connect(address)
                channel = Channel(connection, secret, is_host=False)
                with _HostLink(channel, offer) as link:
                    channel.send(hello)
                    answer, reason = channel.receive()
                    if answer != "welcome":
                        raise (Refused if answer == "refused" else ConnectionError)(reason)
                    log.info("Joined %s:%d with %s", *address, ", ".join(offer.devices))
                    last_warning = ""
                    link.serve()
        except Refused:
            raise
        except OSError as error:
            if last_warning != str(error):
                last_warning = str(error)
                log.warning("No link to %s:%d: %s. Trying again.", *address, last_warning)
        time.sleep(_RETRY_SECONDS)


def _has_bf16(device: str) -> bool:
    return device == "cpu" or torch.cuda.get_device_capability(device)[0] >= 8


@dataclass
class _SharedBuffer:
    """An offload buffer that the agent keeps until the last of its `users` leaves it."""

    memory: SharedMemory
    users: set["_RelayedWorker"] = field(default_factory=set)


class _HostLink:
    """The workers and offload buffers that one connection has asked for. They end with it."""

    def __init__(self, channel: Channel, offer: Offer) -> None:
        self.channel, self.offer = channel, offer
        self.workers: dict[int, _RelayedWorker] = {}  # The host gives each its number.
        self._folder = tempfile.TemporaryDirectory(prefix="distri-", ignore_cleanup_errors=True)
        self._buffers: dict[tuple[ModelId, str], _SharedBuffer] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> "_HostLink":
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()
        while self.workers:
            self.workers.popitem()[1].end()
        self._folder.cleanup()

    def serve(self) -> NoReturn:
        """Carry out the orders of `hub.RemoteProcess`: spawn, kill, request and vote."""
        while True:
            number, order, *details = self.channel.receive()
            if order == "spawn":
                self.workers[number] = _RelayedWorker(self, number, *details)
            elif number in self.workers and order == "kill":
                self.workers.pop(number).end()
            elif number in self.workers:
                self.workers[number].orders.put((order, *details))
            del details  # Its tensors must not stay in memory while this thread waits.

    def buffer_for(
        self, worker: "_RelayedWorker", model: ModelId, named: OffloadBuffer
    ) -> OffloadBuffer:
        """The host only names a buffer. This machine's workers that get one name share one."""
        key, size = (model, named["address"]), named["size"]
        with self._lock:
            if key not in self._buffers:
                in_ram = fits_in_ram(size * named["count"])
                memory = SharedMemory(size, in_ram, Path(self._folder.name))
                self._buffers[key] = _SharedBuffer(memory)
            shared = self._buffers[key]
            shared.users.add(worker)
            return named | {"address": shared.memory.address, "in_ram": shared.memory.in_ram}

    def other_models_bytes(self, model: ModelId) -> int:
        with self._lock:
            buffers = self._buffers.items()
            return sum(shared.memory.size for (owner, _), shared in buffers if owner != model)

    def leave_buffers(self, worker: "_RelayedWorker", model: ModelId | None = None) -> None:
        """End a worker's use of one model's buffer, or of all. An unused buffer is freed."""
        with self._lock:
            for key, shared in list(self._buffers.items()):
                if model is None or model == key[0]:
                    shared.users.discard(worker)
                if not shared.users:
                    del self._buffers[key]
                    shared.memory.close()


class _RelayedWorker:
    """The agent's handle on one worker process, until the host kills it or the link is lost.

    A thread passes the host's requests on, in order.
    """

    def __init__(
        self, link: _HostLink, number: int, device: str, transport_name: str, rank: int
    ) -> None:
        if device not in link.offer.devices:
            raise ConnectionError(f"the host asked for {device!r}, which is not on offer")
        self.orders: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._link, self._number, self._device = link, number, device
        self._files: dict[ModelId, tuple[Path, str]] = {}  # Each open file comes with its digest.
        self._progress_count, self._has_process = 0, threading.Event()
        transport = replace(transport_named(transport_name), address=link.channel.own_address)
        self._process = Process(device, transport.environment(rank), self._reply)
        self._has_process.set()
        self._reply("pid", self._process.pid)
        threading.Thread(target=self._pass_on, daemon=True).start()

    def end(self) -> None:
        self.orders.put(None)
        self._process.kill()
        self._process.wait()
        self._link.leave_buffers(self)

    def _reply(self, kind: ReplyKind, value: object) -> None:
        if kind == "exit":
            self._has_process.wait()  # The process may end before the constructor has stored it.
            self._process.wait()
            value = self._process.cause_of_death()
        try:
            self._link.channel.send(self._number, kind, value)
        except ValueError as error:
            self._fail(error, fatal=True)

    def _fail(self, error: Exception, fatal: bool) -> None:
        log.warning("%s", error)
        failure = Failure(
            summary=str(error),
            refusal=str(error),
            traceback="",
            out_of_memory=is_out_of_memory(error),
            broke_capture=False,
            fatal=fatal,
        )
        self._reply("error", failure)

    def _pass_on(self) -> None:
        while order := self.orders.get():
            self._carry_out(*order)
            del order

    def _carry_out(self, order: str, subject: Any, arguments: Any = None) -> None:
        """`subject` is a vote's verdict, or a request's name."""
        try:
            if order == "vote":
                self._process.vote(subject)
            else:
                local = self._for_this_machine(subject, arguments)
                self._process.send(self._process.encode(subject, local))
        except Exception as error:  # The host must get an answer, whatever went wrong.
            # A missing or different file is found at `open`, where no other rank waits yet.
            self._fail(error, fatal=subject != Requests.open.__name__)

    def _for_this_machine(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Check a request, and replace what only this machine can know."""
        link, offer, method = self._link, self._link.offer, getattr(Requests, name, None)
        has_code = method is Requests.call and arguments["inputs"]["patches"]
        if name not in RULES or RULES[name].local_only or has_code:
            raise ValueError(f"This machine takes no such request: {name}.")
        local, model = dict(arguments), arguments.get("model")
        if "threads" in local:
            local["threads"] = threads_for(len(link.workers))
        if local.get("rendezvous"):
            _, port, group_name = local["rendezvous"]
            local["rendezvous"] = (link.channel.other_address, port, group_name)
        if method is Requests.start:
            local["device"] = worker_view(self._device)[0]
            if local["host"]:
                local["host"] |= {"root": str(offer.comfyui)}
        if method is Requests.open:
            file_name, digest = local["source"]["path"]
            path = offer.models.find(local["source"]["kind"], file_name, digest, self._advance)
            self._files[model] = (path, digest)
            local["source"] |= {"path": str(path), "stamp": None}  # The digest stands for that.
        if method in (Requests.limit_memory, Requests.place):  # Every run sends the first.
            self._check_unchanged(model)
        if method is Requests.place and local["buffer"]:
            local["buffer"] = link.buffer_for(self, model, local["buffer"])
            local["pinned_bytes"] = link.other_models_bytes(model)
        if method in (Requests.drop_offload_buffer, Requests.close):
            link.leave_buffers(self, model)
        return local

    def _check_unchanged(self, model: ModelId) -> None:
        """The worker's weights are views of the file, so they would change with it."""
        path, digest = self._files[model]
        if model_digest(path, self._advance) != digest:
            raise ValueError(f"{path} has changed on this worker's machine. Copy ComfyUI's there.")

    def _advance(self) -> None:
        """Hashing a large file takes long, and the host's watchdog must see it get on."""
        self._progress_count += 1
        where = "the check of the model file"
        self._reply(
            "heartbeat", Progress(count=self._progress_count, where=where, is_waiting=False)
        )
