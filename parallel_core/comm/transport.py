"""The ways in which local workers can be joined, best first."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch.distributed as dist

_LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)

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
        if _LOOPBACK:
            variables |= {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
        if self.shared_card:
            variables |= {**_SHARED_CARD, "NCCL_HOSTID": f"distri-{worker}"}
        return variables


GLOO = Transport("gloo", "gloo")


def transports_for(devices: Sequence[str]) -> list[Transport]:
    if devices[0] == "cpu" or not dist.is_nccl_available():
        return [GLOO]
    if len(set(devices)) < len(devices):
        return [Transport("NCCL on a shared card", "nccl", shared_card=True), GLOO]
    return [
        Transport("NCCL", "nccl"),
        Transport("NCCL without peer access", "nccl", {"NCCL_P2P_DISABLE": "1"}),
        GLOO,
    ]
