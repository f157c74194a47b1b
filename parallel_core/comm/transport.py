"""The ways in which local workers can be joined, best first."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch.distributed as dist

# NCCL refuses two ranks on one card, unless they seem to be on different hosts.
_SHARED_CARD = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}


@dataclass(frozen=True)
class Transport:
    name: str
    backend: str
    settings: dict[str, str] = field(default_factory=dict)
    shared_card: bool = False

    def environment(self, worker: int) -> dict[str, str]:
        """Variables that must be set before the worker's process first uses the backend."""
        variables = {"NCCL_IB_DISABLE": "1", **self.settings}
        variables |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _loopback())
        if self.shared_card:
            variables |= {**_SHARED_CARD, "NCCL_HOSTID": f"distri-{worker}"}
        return variables


def _loopback() -> str:
    """The interface's name, which on Windows depends on the language."""
    import psutil  # ComfyUI brings it

    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == "127.0.0.1" for entry in addresses):
            return name
    raise RuntimeError("No interface has the address 127.0.0.1. Bring the loopback one up.")


GLOO = Transport("gloo", "gloo")


def transports_for(devices: Sequence[str]) -> list[Transport]:
    chosen = os.environ.get("DISTRI_TRANSPORT", "").strip().lower()
    if chosen not in ("", "gloo"):
        raise ValueError(f"DISTRI_TRANSPORT is {chosen!r}. Use gloo, or unset it.")
    if chosen or devices[0] == "cpu" or not dist.is_nccl_available():
        return [GLOO]
    if len(set(devices)) < len(devices):
        return [Transport("NCCL on a shared card", "nccl", shared_card=True), GLOO]
    return [
        Transport("NCCL", "nccl"),
        Transport("NCCL without peer access", "nccl", {"NCCL_P2P_DISABLE": "1"}),
        GLOO,
    ]
