"""A small transformer and a small UNet, with the kinds of layer that the splits act on."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHANNELS = 4
_WIDTH, _HEADS = 384, 6


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.heads = _HEADS
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(
            F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        )


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = Attention()
        self.up, self.down = nn.Linear(_WIDTH, 2 * _WIDTH), nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(F.layer_norm(x, (_WIDTH,)))
        return x + self.down(F.gelu(self.up(F.layer_norm(x, (_WIDTH,)))))


class Transformer(nn.Module):
    patch_size = 1

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(CHANNELS, _WIDTH), nn.Linear(_WIDTH, CHANNELS)
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(x.flatten(2).transpose(1, 2))
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(tokens).transpose(1, 2).reshape(x.shape)


class UNet(nn.Module):
    """It has one level, which is enough for halos, norm statistics and keys to travel."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(CHANNELS, _WIDTH, 3, padding=1)
        self.middle = Block()
        self.last = nn.Sequential(
            nn.GroupNorm(32, _WIDTH), nn.SiLU(), nn.Conv2d(_WIDTH, CHANNELS, 3, padding=1)
        )

    def forward(self, x: Tensor) -> Tensor:
        features = self.first(x)
        tokens = self.middle(features.flatten(2).transpose(1, 2))
        return self.last(tokens.transpose(1, 2).reshape(features.shape))


MODELS = {"transformer": Transformer, "UNet": UNet}


def seeded(name: str) -> nn.Module:
    """Build a model, the same on every rank. Its attention is peaked, so a lost token shows."""
    model, generator = MODELS[name](), torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        if weight.ndim > 1:
            weight.normal_(0, 1.3 * weight[0].numel() ** -0.5, generator=generator)
        else:
            weight.normal_(0.5, 0.1, generator=generator)
    return model.eval()
