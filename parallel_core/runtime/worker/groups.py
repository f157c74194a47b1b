"""The process groups that a worker belongs to."""

from datetime import timedelta

import torch
import torch.distributed as dist

from ...comm.backends import NCCL_WITH_GLOO, aux_process_group, breaks_for, init_default_group
from ...comm.group import Group, has_default_group
from ...comm.mesh import Mesh, aux_mesh, build_mesh, check_links
from ...comm.rendezvous import Rendezvous, open_store
from ...comm.transport import allow_eager_collectives_beside_graphs
from ...plan import Plan

# The host notices a hang and knows whose it is, so torch's own timeout must never come first.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


class ProcessGroups:
    """One worker's groups, for as long as that process lives. Each join tests the links.

    A plan's groups divide torch's default group. The auxiliary group lies outside it, so that
    measuring and decoding leave a plan's groups, and the CUDA graphs that hold them, in place.
    """

    def __init__(self, device: torch.device) -> None:
        self.mesh = Mesh()
        self.aux = Group()
        self._device = device
        self._aux_process_group: dist.ProcessGroup | None = None
        # A store must live as long as the groups that were formed through it.
        self._store: dist.Store | None = None
        self._aux_store: dist.Store | None = None

    def join(
        self, plan: Plan, rank: int, rendezvous: Rendezvous, backend: str, cpu_backend: str
    ) -> None:
        size = plan.world_size
        self._store = open_store(rendezvous, size, backend)
        init_default_group(
            backend, store=self._store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT
        )
        breaks = breaks_for(backend, self._device)
        self.mesh = build_mesh(plan, breaks, _COLLECTIVE_TIMEOUT, cpu_backend)
        check_links(self.mesh, self._device)

    def leave(self) -> None:
        self.mesh = Mesh()
        if has_default_group():
            dist.destroy_process_group()

    def join_aux(self, rendezvous: Rendezvous, backend: str, rank: int, size: int) -> None:
        store = self._aux_store = open_store(rendezvous, size, backend)
        self._aux_process_group = aux_process_group(backend, store, rank, size, _COLLECTIVE_TIMEOUT)
        mesh = aux_mesh(self._aux_process_group, breaks_for(backend, self._device))
        self.aux = mesh.tokens
        check_links(mesh, self._device)

    def leave_aux(self) -> None:
        if self._aux_process_group:
            self._aux_process_group.shutdown()  # Otherwise NCCL would abort it, with a warning.
        self.aux, self._aux_process_group = Group(), None

    def join_world(self, rendezvous: Rendezvous, backend: str, rank: int, size: int) -> None:
        """Form a default group as a script expects it: for CPU tensors too, and with timeouts."""
        allow_eager_collectives_beside_graphs()
        backend = NCCL_WITH_GLOO if backend == "nccl" else backend
        self._store = open_store(rendezvous, size, backend)
        init_default_group(backend, store=self._store, rank=rank, world_size=size)
        check_links(Mesh(tokens=Group.of(None)), self._device)
