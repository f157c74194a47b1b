"""The ranks of a script: how they join, and what they take from rank 0."""

import hashlib
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import nested
from ..comm.backends import cpu_backend, has_gloo, init_default_group, torch_backend
from ..comm.group import Group, as_bytes
from ..comm.mesh import Mesh
from ..comm.transport import SHM_BACKEND, prepare_nccl_for_graphs, require_distributed
from ..env import chosen_transport
from ..hardware import shared_memory
from ..nested import Inputs
from ..plan import Plan, describe

# This holds the default group, if `join_world` has made it on gloo only for the script's sake.
_slower_than_shared_memory: "weakref.WeakSet[object]" = weakref.WeakSet()


def join_world(model: nn.Module, plan: Plan) -> None:
    """Check the number of ranks, and make the default process group unless the script has."""
    require_distributed()
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", "1"))
    if ranks != plan.world_size:
        raise ValueError(
            f"The plan ({describe(plan)}) takes {plan.world_size} ranks, but there are {ranks}. "
            f"Start the script with: torchrun --nproc-per-node {plan.world_size} SCRIPT"
        )
    if torch.cuda.is_available():
        prepare_nccl_for_graphs()
    if dist.is_initialized():
        return
    device, own_gpu = device_of(model), int(os.getenv("LOCAL_RANK", "0"))
    if device.type == "cuda" and device.index == 0 and own_gpu > 0:
        raise ValueError(
            f"Local rank {own_gpu} has its model on cuda:0, which is rank 0's. Move it to "
            f"cuda:{own_gpu}, or call parallelize before .to('cuda')."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif own_gpu < torch.cuda.device_count():
        torch.cuda.set_device(own_gpu)  # A later .to("cuda") then means this rank's GPU.
    # The script may use this group too, and shared memory has only some of gloo's collectives.
    is_one_machine = int(os.getenv("LOCAL_WORLD_SIZE", ranks)) == ranks
    init_default_group(SHM_BACKEND if is_one_machine and not has_gloo() else torch_backend())
    # Only `torchrun`'s variable tells for certain that all ranks can map the same memory.
    can_share = os.getenv("LOCAL_WORLD_SIZE") == str(ranks) and shared_memory.IS_AVAILABLE
    if can_share and dist.get_backend() == "gloo" and chosen_transport() != "gloo":
        _slower_than_shared_memory.add(dist.group.WORLD)


def mesh_backend() -> str | None:
    """The backend for a model's own groups, or None for that of the default group."""
    return SHM_BACKEND if dist.group.WORLD in _slower_than_shared_memory else None


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


@contextmanager
def cpu_world() -> Iterator[Group]:
    """All ranks, on the CPU. The script's own group may need a GPU that it has not yet chosen."""
    process_group = dist.new_group(backend=cpu_backend())
    world = Group(process_group)
    yield world
    world.all_true(True)  # No rank may leave the group while another still reads.
    dist.destroy_process_group(process_group)


def share_generators(model: nn.Module, world: Group) -> None:
    """Give all ranks rank 0's generators, so that an unseeded script ends with one picture."""

    def first_ranks(state: Tensor) -> Tensor:
        world.broadcast(state)
        return state

    torch.set_rng_state(first_ranks(torch.get_rng_state()))
    if world.all_true(torch.cuda.is_available()):
        device = device_of(model)
        state = first_ranks(torch.cuda.get_rng_state(device if device.type == "cuda" else "cuda"))
        for index in range(torch.cuda.device_count()):  # The script may move the model to any.
            torch.cuda.set_rng_state(state, index)


def first_ranks_inputs(inputs: Inputs, mesh: Mesh, device: torch.device) -> Inputs:
    """Return the inputs with rank 0's tensors and numbers in the place of this rank's.

    The ranks of a script nearly always have the same inputs already. CPU ranks find that out by
    digests, and then send no tensor. A GPU always sends, as a digest would have to wait for it.
    """
    world = mesh.world
    # What the CPU must read travels between the CPUs, if a group can carry that.
    cpus = mesh.cpu_group if mesh.cpu_group.size == world.size else world

    def outline(leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf if isinstance(leaf, int | float) else None
        dtype = str(leaf.dtype).removeprefix("torch.")
        return {"shape": list(leaf.shape), "dtype": dtype, "digest": _digest(leaf, device)}

    own = [outline(leaf) for leaf in nested.leaves(inputs)]
    outlines = cpus.broadcast_json(own, cpus.device)
    has_digests = all(first["digest"] for first in outlines if isinstance(first, dict))
    is_shared = has_digests and cpus.all_true(own == outlines)
    if len(outlines) != len(own):
        raise ValueError("The ranks called the model with different arguments. Run one script.")
    remaining = iter(outlines)

    def receive(leaf: object) -> object:
        first = next(remaining)
        if not isinstance(first, dict):
            return leaf if first is None else first
        if world.rank == 0 or is_shared:
            assert isinstance(leaf, Tensor)
            tensor = leaf.to(device).contiguous()
        else:
            dtype = getattr(torch, first["dtype"])
            tensor = torch.empty(first["shape"], dtype=dtype, device=device)
        if not is_shared:
            world.broadcast(tensor)
        return tensor

    return nested.map_leaves(receive, inputs)


def _digest(tensor: Tensor, device: torch.device) -> str | None:
    if device.type != "cpu" or not tensor.is_cpu:
        return None
    return hashlib.sha256(as_bytes(tensor.detach()).numpy().data).hexdigest()
