"""The transports that can join workers, and the order in which they are tried."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import psutil
import torch.cuda.nccl
import torch.distributed as dist

from ..env import chosen_transport
from ..hardware import nvml, shared_memory
from ..hardware.devices import RemoteDevice, is_cpu

LOOPBACK = "127.0.0.1"
SHM_BACKEND = "distri_shm"
# NCCL refuses two ranks on one card, unless they seem to be on different hosts.
_SHARED_CARD = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}


@dataclass(frozen=True)
class Transport:
    """A backend with the environment variables that its workers are started with."""

    name: str
    backend: str
    settings: dict[str, str] = field(default_factory=dict)
    shared_card: bool = False
    address: str = LOOPBACK  # The backend may use only the interface with this address.
    cpu_backend: str = "gloo"  # Votes use this, as they must not depend on the GPU's state.

    def environment(self, worker: int) -> dict[str, str]:
        """Variables that must be set before the worker's process first uses the backend."""
        if self.backend == SHM_BACKEND:
            return {}
        variables = {"NCCL_IB_DISABLE": "1"} if self.address == LOOPBACK else {}
        if self.backend == "nccl":  # The user's own values stand.
            variables |= {n: os.environ.get(n, value) for n, value in _nccl_defaults().items()}
        variables |= self.settings
        variables |= dict.fromkeys(
            ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _interface(self.address)
        )
        if self.shared_card:
            variables |= {**_SHARED_CARD, "NCCL_HOSTID": f"distri-{worker}"}
        return variables

    def explain(self, failure: str) -> str:
        """Add the likely remedy to a failure to connect."""
        if "unsupported gloo device" in failure:
            return (
                f"{failure}. This torch has no working gloo, as 2.8 to 2.10 have none on Windows. "
                "Update it to 2.11 or later, or let Distri Auto Parallel find a plan without it."
            )
        if self.backend == "nccl":
            return f"{failure} (In Docker, NCCL needs a container with --shm-size=1g.)"
        return failure


def prepare_nccl_for_graphs() -> None:
    """Set what CUDA graphs need of NCCL in this process. The user's own values stand."""
    for name, value in _nccl_graph_defaults().items():
        os.environ.setdefault(name, value)


def _nccl_graph_defaults() -> dict[str, str]:
    # NCCL would register a captured call's buffers, and it maps only the first physical piece of
    # those that torch's expandable_segments gives.
    defaults = {"NCCL_GRAPH_REGISTER": "0"}
    if torch.__version__ < "2.8":
        # A capture would keep the messages of all layers allocated. Later versions never do.
        defaults["TORCH_NCCL_AVOID_RECORD_STREAMS"] = "1"
    return defaults


def allow_eager_collectives_beside_graphs() -> None:
    """Go back to NCCL's own default in a worker that will run a script, before NCCL starts.

    A script does not wait for a replay before its next eager collective, as a worker's call does.
    """
    os.environ["NCCL_GRAPH_MIXING_SUPPORT"] = "1"


def _nccl_defaults() -> dict[str, str]:
    defaults = {
        **_nccl_graph_defaults(),
        # A worker waits for each replay before any eager collective, so NCCL need not order them.
        "NCCL_GRAPH_MIXING_SUPPORT": "0",
        # A transfer would otherwise queue behind the attention kernel that is meant to hide it.
        "TORCH_NCCL_HIGH_PRIORITY": "1",
    }
    if nvml.driver_cuda_version() >= 12090 and torch.cuda.nccl.version() >= (2, 27):
        # The stale modes have two communicators in flight, which can deadlock without an order.
        # Older drivers and NCCLs would order them by running one after the other.
        defaults["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
    return defaults


def _interface(address: str) -> str:
    """The name of the interface with that address. On Windows it depends on the language."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            return name
    raise RuntimeError(f"No interface has the address {address}. Bring that one up.")


GLOO = Transport("gloo", "gloo")
SHARED_MEMORY = Transport("shared memory", SHM_BACKEND, cpu_backend=SHM_BACKEND)
_NCCL = Transport("NCCL", "nccl", cpu_backend=SHM_BACKEND)
_ON_ONE_CARD = replace(_NCCL, name="NCCL on a shared card", shared_card=True)
# Without peer access, and in containers, NCCL's cuMem host buffers and NVLS can fail to start too.
_WITHOUT_PEER_ACCESS = replace(
    _NCCL,
    name="NCCL without peer access",
    settings={"NCCL_P2P_DISABLE": "1", "NCCL_CUMEM_HOST_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"},
)


def require_distributed() -> None:
    if not dist.is_available():
        raise ValueError(
            f"This torch ({torch.__version__}) was built without torch.distributed, as AMD's "
            "builds for Windows were until June 2026, so workers cannot exchange data. Update "
            "torch, or let Distri Auto Parallel find a plan that needs none."
        )


def nccl_version() -> str | None:
    has_nccl = dist.is_available() and dist.is_nccl_available()
    return str(torch.cuda.nccl.version()) if has_nccl else None


def transport_named(name: str) -> Transport:
    transports = (_NCCL, _WITHOUT_PEER_ACCESS, _ON_ONE_CARD, SHARED_MEMORY, GLOO)
    return {transport.name: transport for transport in transports}[name]


def transports_for(devices: Sequence[str]) -> list[Transport]:
    """The transports that may work between these devices, the best first."""
    peers = [device.peer for device in devices if isinstance(device, RemoteDevice)]
    transports = []
    version = None if is_cpu(devices[0]) else nccl_version()
    if version and all(peer.nccl == version for peer in peers):
        is_shared = len(set(devices)) < len(devices)
        transports += [_ON_ONE_CARD] if is_shared else [_NCCL, _WITHOUT_PEER_ACCESS]
    if shared_memory.IS_AVAILABLE and not peers:
        transports.append(SHARED_MEMORY)
    transports.append(GLOO)
    if name := chosen_transport():
        chosen = GLOO if name == "gloo" else SHARED_MEMORY
        if chosen not in transports:
            raise ValueError(
                "DISTRI_TRANSPORT is shm, and shared memory joins only the workers of one machine "
                "under Linux or Windows. Unset it."
            )
        transports = [chosen]
    if peers:
        return [
            replace(transport, address=peers[0].address, cpu_backend="gloo")
            for transport in transports
        ]
    return transports
