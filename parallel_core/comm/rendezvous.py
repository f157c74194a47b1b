"""Where ranks find each other: a private folder, or between machines torch's TCP store."""

import socket
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..hardware.devices import RemoteDevice

Rendezvous = str | tuple[str, int, str]  # This is a path, or else an address, a port and a name.

_OPTIONS: dict[str, Any] = {"timeout": timedelta(minutes=5), "use_libuv": sys.platform != "win32"}


def check_rendezvous(devices: Sequence[str], address: str) -> None:
    peers = [device.peer if isinstance(device, RemoteDevice) else None for device in devices]
    for peer in filter(None, peers):
        if peer.address != address:
            raise ValueError(
                f"{peer.name} reaches ComfyUI at {peer.address} and another machine at {address}, "
                "and torch joins them on one network only. Give all workers the same address."
            )
    if len({peer.platform if peer else sys.platform for peer in peers}) > 1:
        raise ValueError(
            f"{', '.join(devices)} are under different operating systems, whose builds of torch "
            "use different protocols. Let Distri Auto Parallel find a plan that needs no link."
        )


def serve_rendezvous(address: str) -> "dist.TCPStore":
    """Start a TCP store. Its socket is bound here, as torch would listen on every interface."""
    listener = socket.create_server((address, 0))
    port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(
        address, port, None, True, wait_for_workers=False, master_listen_fd=descriptor, **_OPTIONS
    )


def open_store(rendezvous: Rendezvous, size: int, backend: str) -> "dist.Store":
    """Connect to a rendezvous. Keep the store for as long as the groups that were made with it."""
    if isinstance(rendezvous, str) and "nccl" in backend:
        # NCCL's own threads go on asking the store, and must not wait for Python's lock.
        return dist.FileStore(rendezvous, size)
    if isinstance(rendezvous, str):
        from .folder_store import FolderStore  # Some builds of torch lack its base class.

        return FolderStore(rendezvous)
    address, port, name = rendezvous
    return dist.PrefixStore(name, dist.TCPStore(address, port, None, False, **_OPTIONS))
