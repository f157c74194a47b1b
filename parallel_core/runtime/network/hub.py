"""The host's side: it lets machines join, and stands in for their worker processes."""

import itertools
import logging
import re
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ...comm.transport import Transport
from ...hardware.devices import RemoteDevice, local_name
from ..messages import Frames
from ..payloads import ReplyKind
from . import wire
from .channel import Channel, Refused
from .identity import Hello

NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,62}")
_GREETINGS_AT_ONCE = 32
_ids = itertools.count()

log = logging.getLogger("distri")


class Hub:
    """Listens for other machines' agents, in the host, from its start until the process ends."""

    def __init__(
        self,
        address: tuple[str, int],
        secret: bytes,
        versions: dict[str, str],
        on_refusal: Callable[[str | None], None],
    ) -> None:
        """`on_refusal` gets each refusal's reason, and None once that machine has joined."""
        self._secret, self._versions, self._on_refusal = secret, versions, on_refusal
        self._refused: str | None = None  # This is the address of the last refusal.
        self._peers: dict[str, Peer] = {}
        self._lock, self._greetings = threading.Lock(), threading.Semaphore(_GREETINGS_AT_ONCE)
        self._listener = socket.create_server(address)
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def devices(self) -> list[RemoteDevice]:
        """The joined devices, sorted by machine, so that one which comes back keeps its place."""
        with self._lock:
            return [device for _, peer in sorted(self._peers.items()) for device in peer.devices]

    def _accept(self) -> None:
        while self._greetings.acquire():
            try:
                connection, (address, _) = self._listener.accept()
            except OSError:  # The caller may have hung up already.
                self._greetings.release()
                continue
            threading.Thread(target=self._serve, args=(connection, address), daemon=True).start()

    def _serve(self, connection: socket.socket, address: str) -> None:
        with connection:
            try:
                peer = self._admit(Channel(connection, self._secret, is_host=True))
            except Refused as error:
                log.warning("Distri: %s", text := f"A machine at {address} was refused: {error}.")
                self._refused = address
                self._on_refusal(text)
                return
            except (OSError, ValueError, LookupError, TypeError):
                return
            finally:
                self._greetings.release()
            log.info("Distri: %s has joined, with %s", peer.name, ", ".join(peer.devices))
            if address == self._refused:
                self._on_refusal(None)
            cause = peer.relay()
            with self._lock:
                del self._peers[peer.name]
            log.warning("Distri: the link to %s is lost: %s", peer.name, cause)

    def _admit(self, channel: Channel) -> "Peer":
        try:
            (hello,) = channel.receive()
            for part, ours in self._versions.items():
                if (theirs := hello["versions"][part]) != ours:
                    text = (
                        f"it has version {theirs} of {part}, and the host has {ours}. Install the "
                        "same on both machines, and restart both"
                    )
                    channel.send("refused", text)
                    raise Refused(text)
            peer = Peer(channel, hello)
            with self._lock:
                is_free = self._peers.setdefault(peer.name, peer) is peer
            if not is_free:  # The name may be held by its own earlier link, about to time out.
                channel.send("busy", f"a machine called {peer.name} has joined already")
                raise ConnectionError
        except BaseException:
            channel.close(after_sending=True)
            raise
        channel.send("welcome", "")
        return peer


class Peer:
    """The host's record of a machine that has joined, until its link is lost."""

    def __init__(self, channel: Channel, hello: Hello) -> None:
        self.name, self.nccl, self.platform = hello["name"], hello["nccl"], hello["platform"]
        self.channel = channel
        if not NAME.fullmatch(self.name):
            raise ValueError(self.name)
        self.address = channel.own_address  # The machine reaches the host at this address.
        self.lost: str | None = None  # Once the link is lost, this says why.
        self.processes: dict[int, RemoteProcess] = {}
        self.devices = []
        for local, name, total, has_bf16 in hello["devices"]:
            self.devices.append(device := RemoteDevice(f"{self.name}/{local}"))
            device.peer, device.name, device.total, device.has_bf16 = self, name, total, has_bf16

    def relay(self) -> str:
        """Hand on its workers' replies until the link is lost, and then return why."""
        try:
            while True:
                number, kind, value = self.channel.receive()
                if process := self.processes.get(number):
                    process.receive(kind, value)
                del value
        except (ConnectionError, ValueError, TypeError) as error:
            self.lost = str(error)
        self.channel.close()
        for process in list(self.processes.values()):
            process.receive("exit", None)
        return self.lost


class RemoteProcess:
    """Stands in for a worker on another machine, in the host, for as long as its pool lives.

    To the pool it is like a `Process`.
    """

    def __init__(
        self,
        device: RemoteDevice,
        transport: Transport,
        rank: int,
        on_message: Callable[[ReplyKind, object], None],
    ) -> None:
        self.pid = 0  # The agent reports the id that the worker has on its own machine.
        self._peer: Peer = device.peer
        self._number, self._on_message = next(_ids), on_message
        self._ended: str | None = None
        self._peer.processes[self._number] = self
        self._tell("spawn", local_name(device), transport.name, rank)

    @property
    def alive(self) -> bool:
        return not (self._ended or self._peer.lost)

    def exit_message(self) -> str:
        name = self._peer.name
        if self._ended and not self._peer.lost:
            return f"died {self._ended}. The console of {name} has its last words"
        return f"is cut off: {self._peer.lost}. Check the network, and `distri worker` on {name}"

    def encode(self, name: str, arguments: Mapping[str, object]) -> Frames:
        return wire.encode((self._number, "request", name, arguments))

    def send(self, frames: Frames) -> None:
        self._peer.channel.send_frames(frames)

    def vote(self, verdict: bool) -> None:
        self._tell("vote", verdict)

    def kill(self) -> None:
        self._ended = self._ended or "as it was stopped"
        self._tell("kill")

    def wait(self) -> None:
        with suppress(KeyError):
            del self._peer.processes[self._number]

    def receive(self, kind: ReplyKind, value: Any) -> None:
        if kind == "pid":
            self.pid = value
            return
        if kind == "exit":
            self._ended = self._ended or value
        self._on_message(kind, value)

    def _tell(self, *message: object) -> None:
        self._peer.channel.send(self._number, *message)
