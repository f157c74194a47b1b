"""The ranks of a script: how they meet, and what they take from the first."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import nested
from ..comm.backends import cpu_backend, has_gloo, init_default_group
from ..comm.group import Group
from ..comm.transport import SHM_BACKEND, require_distributed
from ..nested import Inputs
from ..plan import Plan, describe


def join_world(model: nn.Module, plan: Plan) -> None:
    require_distributed()
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", "1"))
    if ranks != plan.world_size:
        raise ValueError(
            f"The plan ({describe(plan)}) takes {plan.world_size} ranks, but there are {ranks}. "
            f"Start the script with: torchrun --nproc-per-node {plan.world_size} SCRIPT"
        )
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
        torch.cuda.set_device(own_gpu)  # so that a later .to("cuda") means this rank's card
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    # The script may use this group too, and shared memory has only some of gloo's collectives.
    is_one_machine = int(os.getenv("LOCAL_WORLD_SIZE", ranks)) == ranks
    init_default_group(SHM_BACKEND if is_one_machine and not has_gloo() else backend)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def share_generators(model: nn.Module) -> None:
    """So that an unseeded script draws the same noise on every rank, and ends with one picture."""
    # On the CPU, since the script's own group may take only tensors on a card not yet chosen.
    world = Group(own := dist.new_group(backend=cpu_backend()))

    def first_ranks(state: Tensor) -> Tensor:
        world.broadcast(state)
        return state

    torch.set_rng_state(first_ranks(torch.get_rng_state()))
    if world.all_true(torch.cuda.is_available()):
        card = device_of(model)
        state = first_ranks(torch.cuda.get_rng_state(card if card.type == "cuda" else "cuda"))
        for index in range(torch.cuda.device_count()):  # wherever the script moves the model
            torch.cuda.set_rng_state(state, index)
    world.all_true(True)  # so that no rank leaves the group while another still reads
    dist.destroy_process_group(own)


def first_ranks_inputs(inputs: Inputs, world: Group, device: torch.device) -> Inputs:
    """Rank 0's tensors and numbers in the place of this rank's."""

    def outline(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return {"shape": leaf.shape, "dtype": str(leaf.dtype).removeprefix("torch.")}
        return leaf if isinstance(leaf, int | float) else None

    own = [outline(leaf) for leaf in nested.leaves(inputs)]
    outlines = world.broadcast_json(own, device)
    if len(outlines) != len(own):
        raise ValueError("The ranks called the model with different arguments. Run one script.")
    remaining = iter(outlines)

    def receive(leaf: Any) -> Any:
        first = next(remaining)
        if not isinstance(first, dict):
            return leaf if first is None else first
        if world.rank == 0:
            tensor = leaf.to(device).contiguous()
        else:
            dtype = getattr(torch, first["dtype"])
            tensor = torch.empty(first["shape"], dtype=dtype, device=device)
        world.broadcast(tensor)
        return tensor

    return nested.map_leaves(receive, inputs)
