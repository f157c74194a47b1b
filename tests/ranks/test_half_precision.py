"""Each kind of split in fp16 and bf16, as cards compute: no further from fp32 than unsplit."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import random_models
from parallel_core import Plan, Shard, nested, parallelize, shard
from parallel_core.comm.group import Group
from parallel_core.layers.patch.vae import in_bands
from support import unets
from support.tiny_models import TINY

DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
FACTOR = 1.5


def distance(actual, exact):
    """Over all values, since the largest error of a few hundred is mostly chance."""
    return float((actual.double() - exact).norm() / exact.norm())


def check_errors(ours, stock, exact):
    assert ours.dtype == stock.dtype != exact.dtype
    assert 1e-4 < distance(stock, exact) < 0.05
    assert distance(ours, exact) <= FACTOR * distance(stock, exact)


@torch.no_grad()
def check_split(name, fields, dtype):
    if name == "comfy unet":
        whole, prompt = unets.build("comfy"), unets.prompt(2, 13, 3)
        exact, call = prompt(whole), unets.prompt(2, 13, 3, dtype=dtype)
    else:
        whole, wide_call = TINY[name]()
        exact = wide_call(whole)
        inputs = nested.map_tensors(lambda t: t.to(dtype) if t.ndim > 1 else t, wide_call(dict))

        def call(model):
            return model(**inputs)

    narrow = whole.to(dtype)
    if name == "comfy wan":
        narrow.patch_embedding.float()  # as ComfyUI builds it
    part = parallelize(copy.deepcopy(narrow), Plan(**fields, patch_mode="sync"))
    check_errors(call(part), call(narrow), exact)
    assert part.forward._mesh.traffic.blocking_bytes > 0


@DTYPES
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *(("comfy wan", fields) for fields in ({"ulysses": 3}, {"ring": 3}, {"tp": 3})),
        *(("comfy flux", fields) for fields in ({"ring": 3}, {"patch": 3}, {"tp": 3}, {"cfg": 2})),
        *(("comfy unet", fields) for fields in ({"patch": 3}, {"tp": 3})),
    ],
    ids=str,
)
def test_a_split_strays_no_further_than_the_whole_model(ranks, name, fields, dtype):
    ranks(Plan(**fields).world_size, check_split, name, fields, dtype)


@torch.no_grad()
def check_decode(dtype):
    random_models.import_comfy()
    from comfy.ldm.modules.diffusionmodules.model import Decoder

    sizes = {"ch": 32, "ch_mult": (1, 2), "num_res_blocks": 1, "attn_resolutions": ()}
    decoder = Decoder(out_ch=3, in_channels=3, resolution=8, z_channels=4, **sizes)
    decoder.load_state_dict(random_models.random_weights(decoder.state_dict(), dtype=torch.float32))
    latent, heights, group = unets.prompt(1, 7, 5).x, [3, 2, 2], Group.of(None)
    exact = decoder(latent)
    stock = decoder.to(dtype)(latent.to(dtype))
    with in_bands(decoder, group, heights, torch.device("cpu")):
        band = decoder(latent.to(dtype).split(heights, 2)[group.rank])
    check_errors(group.gather(band, 2, [2 * height for height in heights]), stock, exact)


@DTYPES
def test_a_decode_in_bands_strays_no_further_than_the_whole(ranks, dtype):
    ranks(3, check_decode, dtype)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.norm = 5, nn.RMSNorm(40)
        self.column, self.row = nn.Linear(8, 40, bias=False), nn.Linear(40, 8)

    def forward(self, x):
        return self.row(self.norm(self.column(x)))


@torch.no_grad()
def check_default_epsilon(dtype):
    torch.manual_seed(0)
    whole, x = Normed().to(dtype), 0.1 * torch.randn(2, 7, 8).to(dtype)
    rule = Shard(of="Normed", units="heads", columns=("column",), rows=("row",), norms=("norm",))
    part = shard(copy.deepcopy(whole), rule)
    assert len(part.norm.weight) < 40 / (dist.get_world_size() - 1)
    assert distance(part(x), whole(x).double()) < 2 * torch.finfo(dtype).eps


@DTYPES
def test_a_spanning_rms_norm_has_torchs_own_epsilon(ranks, dtype):
    ranks(3, check_default_epsilon, dtype)
