"""A function for the command's launcher, whose ranks import it by name."""

import sys

import torch
import torch.distributed as dist


def add_ranks(device, refusing_rank=None):
    print(f"rank {dist.get_rank()} speaks", file=sys.stderr)
    if dist.get_rank() == refusing_rank:
        raise ValueError("This input will not do. Give another.")
    total = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total)
    return device, float(total), torch.is_inference_mode_enabled()
