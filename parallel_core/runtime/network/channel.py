"""A TCP connection on which both ends have shown the secret, and sign every message.

Each direction has its own key, from both ends' nonces, and numbers its messages. So none can be
forged, changed, replayed or reordered. Nothing is encrypted.
"""

import hmac
import queue
import secrets
import socket
import struct
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..messages import Frames
from . import wire

SILENCE_SECONDS = 20  # A link that is silent for this long counts as cut.
GREETING_SECONDS = 5

_MAGIC = b"distri/1"
_KEEP_ALIVE_SECONDS = 2
_TAG_BYTES = 32
_MAX_FRAMES = 1 << 16
_PIECE_BYTES = 1 << 20


class Refused(ConnectionError):
    """Trying again will not help."""


class Channel:
    """One end of the link between the host and an agent, until either closes it.

    One thread receives. Any thread may send, and none waits for that.
    """

    def __init__(self, connection: socket.socket, secret: bytes, is_host: bool) -> None:
        self._socket = connection
        self.own_address, self.other_address = (
            connection.getsockname()[0],
            connection.getpeername()[0],
        )
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(GREETING_SECONDS)
        keys = self._greet(secret, is_host)
        self._sending_key, self._receiving_key = keys if is_host else reversed(keys)
        connection.settimeout(SILENCE_SECONDS)
        self._received = 0
        self._send_queue: queue.SimpleQueue[Frames | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def send(self, *message: object) -> None:
        self.send_frames(wire.encode(message))

    def send_frames(self, frames: Frames) -> None:
        self._send_queue.put(frames)

    def receive(self) -> Any:
        """The next message. Raises ConnectionError, with the cause, once there will be none."""
        try:
            while not (count := struct.unpack("<I", self._signed([4])[0])[0]):
                pass  # A message with no frames only shows that the link is alive.
            if count > _MAX_FRAMES:
                raise ValueError(f"a message has {count} parts")
            sizes = struct.unpack(f"<{count}Q", self._signed([8 * count])[0])
            wire.check_sizes(sizes)
            return wire.decode(self._signed(sizes))
        except TimeoutError:
            raise ConnectionError(f"nothing came for {SILENCE_SECONDS} s") from None
        except (OSError, ValueError) as error:
            raise ConnectionError(str(error)) from None

    def close(self, after_sending: bool = False) -> None:
        self._send_queue.put(None)
        if after_sending:
            self._writer.join(GREETING_SECONDS)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _greet(self, secret: bytes, is_host: bool) -> list[bytes]:
        """Return the host's key and the worker's. The worker must prove the secret first."""
        own = secrets.token_bytes(_TAG_BYTES)
        self._socket.sendall(_MAGIC + own)
        if self._exactly(len(_MAGIC)) != _MAGIC:
            raise Refused("the other end is not this version of Distri. Check the address and port")
        other = bytes(self._exactly(_TAG_BYTES))
        nonces = own + other if is_host else other + own
        hosts, workers, *keys = (
            hmac.digest(secret, purpose + nonces, "sha256")
            for purpose in (b"host's proof", b"worker's proof", b"host's key", b"worker's key")
        )
        if not is_host:
            self._socket.sendall(workers)
        agrees = hmac.compare_digest(self._exactly(_TAG_BYTES), workers if is_host else hosts)
        if is_host:
            self._socket.sendall(hosts if agrees else bytes(_TAG_BYTES))
        if not agrees:
            raise Refused("the secrets differ. Give DISTRI_SECRET the same value on both machines")
        return keys

    def _signed(self, sizes: Iterable[int]) -> list[bytearray]:
        """Read one signed record. Sizes are records too, so a stranger can allocate no memory."""
        parts = [self._exactly(size) for size in sizes]
        expected = _signature(self._receiving_key, self._received, parts)
        self._received += 1
        if not hmac.compare_digest(self._exactly(_TAG_BYTES), expected):
            raise ValueError("a message failed its authentication")
        return parts

    def _exactly(self, size: int) -> bytearray:
        buffer, done = bytearray(size), 0
        while done < size:
            if not (count := self._socket.recv_into(memoryview(buffer)[done:])):
                raise ConnectionError("the other end closed the connection")
            done += count
        return buffer

    def _write(self) -> None:
        number = 0
        with suppress(OSError):  # The receiving thread reports a dead link.
            while (frames := self._next()) is not None:
                sizes = struct.pack(f"<{len(frames)}Q", *map(len, frames))
                records: list[Frames] = [[struct.pack("<I", len(frames))]]
                if frames:
                    records += [[sizes], frames]
                for parts in records:
                    self._put(parts)
                    self._put([_signature(self._sending_key, number, parts)])
                    number += 1
                del frames, records, parts

    def _put(self, parts: Iterable[bytes | bytearray | memoryview]) -> None:
        # The socket's timeout is for each `sendall`, so a large frame goes in pieces.
        for part in parts:
            view = memoryview(part)
            for start in range(0, len(view), _PIECE_BYTES):
                self._socket.sendall(view[start : start + _PIECE_BYTES])

    def _next(self) -> Frames | None:
        try:
            return self._send_queue.get(timeout=_KEEP_ALIVE_SECONDS)
        except queue.Empty:
            return []


def _signature(key: bytes, number: int, parts: Iterable[bytes | bytearray | memoryview]) -> bytes:
    signer = hmac.new(key, struct.pack("<Q", number), "sha256")
    for part in parts:
        signer.update(part)
    return signer.digest()
