"""Another machine's side: it joins a host, and runs ordinary workers for it."""

import logging
import queue
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from ...comm.transport import nccl_version, transport_named
from ...hardware.gpus import worker_view
from ...hardware.memory import is_out_of_memory, total_bytes
from ...hardware.selection import name_of
from ...hardware.shared_memory import SharedMemory, fits_in_ram
from ..process import Process, threads_for
from .channel import GREETING_SECONDS, Channel, Refused
from .files import ModelFolders
from .identity import model_digest, versions

_RETRY_SECONDS = 2
_REQUESTS = {
    *("start", "leave", "join", "leave_apart", "join_apart", "errand", "open", "survey", "cap"),
    *("drop_streamed", "place", "patch", "call", "finish", "memory", "trim", "release", "close"),
    "evict",
}

log = logging.getLogger("distri")


@dataclass(frozen=True)
class Offer:
    name: str
    devices: Sequence[str]
    comfyui: Path
    models: ModelFolders


def work_for(address: tuple[str, int], secret: bytes, offer: Offer) -> NoReturn:
    """Joins, and joins again whenever the link is lost. Raises `Refused` if that cannot help."""
    hello = {
        "name": offer.name,
        "versions": versions(offer.comfyui),
        "nccl": nccl_version(),
        "platform": sys.platform,
        "devices": [(d, name_of(d), total_bytes(d), _has_bf16(d)) for d in offer.devices],
    }
    said = ""
    while True:
        try:
            with socket.socket() as connection:
                connection.settimeout(GREETING_SECONDS)
                connection.connect(address)
                channel = Channel(connection, secret, is_host=False)
                with _Link(channel, offer) as link:
                    channel.send(hello)
                    answer, reason = channel.receive()
                    if answer != "welcome":
                        raise (Refused if answer == "refused" else ConnectionError)(reason)
                    log.info("Joined %s:%d with %s", *address, ", ".join(offer.devices))
                    said = ""
                    link.serve()
        except Refused:
            raise
        except OSError as error:
            if said != str(error):
                log.warning("No link to %s:%d: %s. Trying again.", *address, said := str(error))
        time.sleep(_RETRY_SECONDS)


def _has_bf16(device: str) -> bool:
    return device == "cpu" or torch.cuda.get_device_capability(device)[0] >= 8


class _Link:
    """The workers and the memory that one connection has asked for. They end with it."""

    def __init__(self, channel: Channel, offer: Offer) -> None:
        self.channel, self.offer = channel, offer
        self.workers: dict[int, _Worker] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="distri-", ignore_cleanup_errors=True)
        self._stores: dict[
            tuple[Hashable, str], tuple[SharedMemory, set[_Worker]]
        ] = {}  # with their users
        self._lock = threading.Lock()

    def __enter__(self) -> "_Link":
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()
        while self.workers:
            self.workers.popitem()[1].end()
        self._folder.cleanup()

    def serve(self) -> NoReturn:
        while True:
            number, order, *details = self.channel.receive()
            if order == "spawn":
                self.workers[number] = _Worker(self, number, *details)
            elif number in self.workers and order == "kill":
                self.workers.pop(number).end()
            elif number in self.workers:
                self.workers[number].orders.put((order, *details))
            del details

    def store_for(
        self, worker: "_Worker", model: Hashable, name: str, size: int, pieces: int
    ) -> SharedMemory:
        """The host names each store, and this machine's workers with that name share it."""
        with self._lock:
            if (model, name) not in self._stores:
                memory = SharedMemory(size, fits_in_ram(size * pieces), Path(self._folder.name))
                self._stores[model, name] = (memory, set())
            memory, users = self._stores[model, name]
            users.add(worker)
            return memory

    def stored_beside(self, model: Hashable) -> int:
        with self._lock:
            return sum(memory.size for key, (memory, _) in self._stores.items() if key[0] != model)

    def let_go(self, worker: "_Worker", model: Hashable = ...) -> None:
        """Of one model's store, or of all."""
        with self._lock:
            for key, (memory, users) in list(self._stores.items()):
                if model in (..., key[0]):
                    users.discard(worker)
                if not users:
                    del self._stores[key]
                    memory.close()


class _Worker:
    """Passes requests on in their order, with this machine's paths and addresses put in."""

    def __init__(self, link: _Link, number: int, device: str, transport: str, rank: int) -> None:
        if device not in link.offer.devices:
            raise ConnectionError(f"the host asked for {device!r}, which is not on offer")
        self._link, self._number, self._device = link, number, device
        self.orders: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._opened: dict[Hashable, tuple[Path, str]] = {}  # by model, with the digest
        self._beats, self._started = 0, threading.Event()
        way = replace(transport_named(transport), address=link.channel.own_address)
        self._process = Process(device, way.environment(rank), self._answer)
        self._started.set()
        self._answer("pid", self._process.pid)
        threading.Thread(target=self._pass_on, daemon=True).start()

    def end(self) -> None:
        self.orders.put(None)
        self._process.kill()
        self._process.wait()
        self._link.let_go(self)

    def _answer(self, kind: str, value: Any) -> None:
        if kind == "exit":
            self._started.wait()
            self._process.wait()
            value = self._process.cause_of_death()
        try:
            self._link.channel.send(self._number, kind, value)
        except ValueError as error:
            self._fail(error, fatal=True)

    def _fail(self, error: Exception, fatal: bool) -> None:
        log.warning("%s", error)
        short = is_out_of_memory(error)
        failure = {"summary": str(error), "traceback": "", "out_of_memory": short, "fatal": fatal}
        self._answer("error", failure)

    def _pass_on(self) -> None:
        while order := self.orders.get():
            try:
                if order[0] == "vote":
                    self._process.vote(order[1])
                else:
                    self._process.send(self._process.encode(order[1], self._local(*order[1:])))
            except Exception as error:  # the host must get an answer, whatever went wrong
                self._fail(error, fatal=order[1] != "open")
            del order

    def _local(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        link, offer = self._link, self._link.offer
        if method not in _REQUESTS or arguments.get("functions"):
            raise ValueError(f"This machine takes no such request: {method}.")
        if "threads" in arguments:
            arguments["threads"] = threads_for(len(link.workers))
        if method == "start":
            host = arguments["host"] and arguments["host"] | {"root": str(offer.comfyui)}
            return {"device": worker_view(self._device)[0], "host": host}
        if method in ("join", "join_apart") and arguments["store"]:
            _, port, name = arguments["store"]
            return arguments | {"store": (link.channel.other_address, port, name)}
        if method == "open":
            source = arguments["source"]
            name, digest = source["path"]
            path = offer.models.find(source["kind"], name, digest, self._beat)
            self._opened[arguments["model"]] = (path, digest)
            return arguments | {"source": source | {"path": str(path)}}
        if method in ("cap", "place"):  # at each run. The weights are views of the file
            path, digest = self._opened[arguments["model"]]
            if model_digest(path, self._beat) != digest:
                raise ValueError(
                    f"{path} has changed on this worker's machine. Copy ComfyUI's there."
                )
        if method == "place" and arguments["store"]:
            name, size, _, count = arguments["store"]
            memory = link.store_for(self, arguments["model"], name, size, count)
            store = (memory.address, size, memory.in_ram, count)
            return arguments | {"store": store, "pinned": link.stored_beside(arguments["model"])}
        if method in ("drop_streamed", "close"):
            link.let_go(self, arguments["model"])
        return arguments

    def _beat(self) -> None:
        self._beats += 1
        self._answer("pulse", (self._beats, "the check of the model file", False))
