"""Where ranks meet: a private folder on one machine, and torch's own TCP store between several."""

import socket
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..hardware.devices import RemoteDevice

Rendezvous = str | tuple[str, int, str]  # a path; or an address, a port and a name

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
            "use different protocols. Between those, use CFG parallel."
        )


def serve_rendezvous(address: str) -> Any:
    """Bound here, because the store itself would listen on every interface."""
    listener = socket.create_server((address, 0))
    port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(
        address, port, None, True, wait_for_workers=False, master_listen_fd=descriptor, **_OPTIONS
    )


def open_store(meeting: Rendezvous, size: int, backend: str) -> Any:
    """Keep the result for as long as the groups that have met through it."""
    if isinstance(meeting, str) and "nccl" in backend:
        # NCCL's own threads go on asking the store, and must not wait for Python's lock.
        return dist.FileStore(meeting, size)
    if isinstance(meeting, str):
        from .folder_store import FolderStore  # some builds of torch lack its base class

        return FolderStore(meeting)
    address, port, name = meeting
    return dist.PrefixStore(name, dist.TCPStore(address, port, None, False, **_OPTIONS))
