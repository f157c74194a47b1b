"""A transformer of a few lines that ComfyUI has never had, in variants that inference must see."""

import random

import torch
import torch.nn.functional as F
from torch import nn

import random_models

WIDTH, HEADS = 24, 3


def optimized_attention(query, key, value, heads, mask=None, **_):
    """A model imports this from ComfyUI. Written out here, it lets these toys run without it."""
    query, key, value = (t.unflatten(2, (heads, -1)).transpose(1, 2) for t in (query, key, value))
    scores = query @ key.mT * query.shape[-1] ** -0.5
    scores = scores if mask is None else scores + mask
    return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)


class ToyAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = HEADS
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.out(optimized_attention(*self.qkv(x).chunk(3, -1), self.heads))


class ToyBlock(nn.Module):
    """`extra` is given the block and its stream, and returns what is added to that."""

    def __init__(self, extra):
        super().__init__()
        self.attention, self.extra = ToyAttention(), extra
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x, positions, hint=None):
        x = x + self.attention(F.layer_norm(x + positions, [WIDTH]))
        x = x + self.mlp(x) + self.extra(self, x)
        return x if hint is None else x + hint


class ToyModel(nn.Module):
    """A token is one cell of the latent. `between` is applied to the stream after each block."""

    def __init__(self, extra, between):
        super().__init__()
        self.embed, self.head, self.between = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 4), between
        self.layers = nn.ModuleList(ToyBlock(extra) for _ in range(3))

    def forward(self, x, timestep, hint=None, transformer_options=None):
        tokens = self.embed(x.flatten(2).mT) + timestep[:, None, None].to(x)
        positions = torch.arange(tokens.shape[1], device=x.device)[:, None].sin().expand(-1, WIDTH)
        hint = None if hint is None else self.embed(hint.flatten(2).mT)
        for block in self.layers:
            tokens = self.between(block(tokens, positions, hint))
        return self.head(tokens).mT.reshape(x.shape)


def _counting(block, x):
    block.calls = getattr(block, "calls", 0) + 1
    return 0


def _remembering(block, x):
    last, block.last = getattr(block, "last", x), x
    return 0 * last


def _pooling_in_long_sequences(_, x):
    return x.mean(1, keepdim=True) if x.shape[1] > 1000 else 0


def _toy(extra=lambda block, x: 0, between=lambda x: x, sides=(5, 3)):
    def make():
        model = ToyModel(extra, between)
        model.load_state_dict(random_models.random_weights(model.state_dict(), dtype=torch.float32))
        x = torch.randn(2, 4, *sides, generator=torch.Generator().manual_seed(0))
        inputs = {"x": x, "timestep": torch.full((2,), 0.5), "transformer_options": {}}
        return model.eval().requires_grad_(False), inputs

    return make


# Each entry makes a model and its arguments.
TOYS = {
    "plain": _toy(),
    "as many tokens as channels": _toy(sides=(6, 4)),
    "centres between blocks": _toy(between=lambda x: x - x.mean(1, keepdim=True)),
    "pools": _toy(lambda _, x: x.mean(1, keepdim=True)),
    "pools in long sequences": _toy(_pooling_in_long_sequences, sides=(40, 40)),
    "convolves": _toy(lambda _, x: F.avg_pool1d(x.mT, 3, 1, 1).mT),
    "shifts": _toy(lambda _, x: x.roll(1, 1)),
    "numbers": _toy(lambda _, x: torch.arange(x.shape[1], device=x.device)[:, None] / 9),
    "picks": _toy(lambda _, x: torch.cat([x[:, :2], -x[:, 2:]], 1)),
    "counts its calls": _toy(_counting),
    "remembers its stream": _toy(_remembering),
    "draws in Python": _toy(lambda _, x: 0 * (x * random.random())),
    "reads a value": _toy(between=lambda x: x if x.max() < 1e9 else -x),
}
