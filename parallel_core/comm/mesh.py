"""The groups that one rank belongs to under a plan."""

from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from ..layout import Axis
from ..plan import Plan, layout_of
from .backends import cpu_backend
from .graph_breaks import GraphBreaks
from .group import Group, Route, Stopwatch, Traffic

_TESTED_VALUES = 1 << 16
_PAIR_VALUES = 3 << 18  # Each pair sends 3 MB, since a link may garble only long messages.


@dataclass(frozen=True)
class Mesh:
    """One rank's group along each axis of `RankLayout`. By default the rank is alone.

    It lives in a worker or a script's rank until the layout changes, and may serve several models.
    """

    world: Group = field(default_factory=Group)
    batch: Group = field(default_factory=Group)
    cfg: Group = field(default_factory=Group)
    tokens: Group = field(default_factory=Group)  # Patch and sequence parallel both use this one.
    # This has the ranks of `tokens`. On one communicator a halo would queue behind stale keys.
    background: Group = field(default_factory=Group)
    tp: Group = field(default_factory=Group)
    # This is the rank's replica on the CPU, for votes, which must not depend on the GPU's state.
    cpu_group: Group = field(default_factory=Group)
    traffic: Traffic = field(default_factory=Traffic)  # All groups add to this one.
    waits: Stopwatch = field(default_factory=Stopwatch)
    breaks: GraphBreaks | None = None  # This is set if no CUDA graph can hold the collectives.

    def drain(self) -> None:
        """Wait for the transfers that a call has started and then abandoned."""
        for group in (self.tokens, self.background, self.tp):
            group.drain()


def build_mesh(
    plan: Plan,
    breaks: GraphBreaks | None = None,
    timeout: timedelta | None = None,
    cpu_backend_name: str | None = None,
    backend: str | None = None,
) -> Mesh:
    """Divide the default process group. Every rank of it must call this.

    torch gives a subgroup its own default `timeout`, and not that of the default group. With a
    `backend`, all of the mesh's groups use that one, and not the default group's.
    """
    if plan.world_size == 1:
        return Mesh()
    layout, traffic, waits = layout_of(plan), Traffic(), Stopwatch()

    def group_along(*axes: Axis, on_cpu: str | None = None) -> Group:
        members = layout.groups(*axes)
        if len(members[0]) == 1:
            return Group(None, traffic)
        own = dist.new_subgroups_by_enumeration(members, timeout, on_cpu or backend)[0]
        assert isinstance(own, dist.ProcessGroup)
        if breaks and not on_cpu:
            return breaks.group(own, traffic, waits)
        return Group(own, traffic, waits)

    world = dist.new_group(timeout=timeout, backend=backend) if backend else dist.group.WORLD
    return Mesh(
        world=Group(world, traffic),
        batch=group_along("batch"),
        cfg=group_along("cfg"),
        tokens=group_along("tokens"),
        background=group_along("tokens"),
        tp=group_along("tp"),
        cpu_group=group_along("tokens", "tp", on_cpu=cpu_backend_name or backend or cpu_backend()),
        traffic=traffic,
        waits=waits,
        breaks=breaks,
    )


def aux_mesh(process_group: "dist.ProcessGroup", breaks: GraphBreaks | None) -> Mesh:
    """A mesh for auxiliary tasks. It leaves the default group alone, so graphs stay valid."""
    group = breaks.group(process_group, Traffic(), None) if breaks else Group(process_group)
    return Mesh(tokens=group, breaks=breaks)


def check_links(mesh: Mesh, device: torch.device) -> None:
    """Send known values over every route. Broken peer access can deliver garbage with no error."""
    ramp = torch.arange(_TESTED_VALUES, dtype=torch.int32, device=device)
    for group in (mesh.tokens, mesh.background, mesh.tp):
        if group.size == 1:
            continue
        if not torch.equal(group.all_reduce(ramp.clone()), ramp * group.size):
            raise RuntimeError("A sum over the ranks came out with wrong values.")
        for route in Route:
            comm_buffer = group.comm_buffer(route, ramp.nbytes, device)
            typed = comm_buffer.view(ramp.shape, ramp.dtype)
            typed.sent.copy_(ramp + group.rank)
            group.transfer_async(comm_buffer).wait()
            senders = range(group.size) if route is Route.ALL else (group.rank - 1, group.rank + 1)
            for slot, sender in zip(typed.received, senders, strict=True):
                if 0 <= sender < group.size:
                    _check_values(slot, ramp + sender, sender)
    # The collectives above may use only links between neighbours. An all-to-all uses every pair.
    if mesh.tokens.size > 1:
        _check_all_pairs(mesh.tokens, device)


def _check_all_pairs(group: Group, device: torch.device) -> None:
    ramp, peers = torch.arange(_PAIR_VALUES, dtype=torch.int32, device=device), range(group.size)
    sizes = dict.fromkeys(peers, len(ramp))
    sent = torch.cat([ramp + group.rank * group.size + reader for reader in peers])
    for sender, slot in enumerate(group.all_to_all(sent, sizes, sizes).wait().split(len(ramp))):
        _check_values(slot, ramp + sender * group.size + group.rank, sender)


def _check_values(received: torch.Tensor, expected: torch.Tensor, sender: int) -> None:
    if not torch.equal(received, expected):
        raise RuntimeError(f"The link from rank {sender} delivered wrong values.")
