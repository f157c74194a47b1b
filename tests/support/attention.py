"""Plain attention and random masks, as the reference for every split of attention."""

import torch
import torch.nn.functional as F


def sdpa(query, key, value, mask, scale=None):
    qkv = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*qkv, mask, scale=scale).transpose(1, 2)


def random_mask(kind, batch, heads, length):
    shape = {"keys": (batch, 1, 1, length), "pairs": (1, 1, length, length)}
    mask = torch.rand(shape.get(kind, (batch, heads, length, length))) > 0.7
    mask[..., 0] = True
    if kind == "additive":
        return torch.randn(mask.shape).masked_fill(~mask, -torch.inf)
    return mask if kind else None
