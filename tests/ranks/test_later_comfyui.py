"""What releases after the pinned one do, each rebuilt in a few lines on the pinned one's models."""

import copy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import random_models
from environment import comfyui_dir, comfyui_has
from parallel_core import Plan, Shard, parallelize, shard
from parallel_core.comfyui import setup as comfy_setup
from support import unets
from support.tiny_models import TINY
from support.tolerance import TOLERANCE, relative_error

pytestmark = pytest.mark.skipif(
    not comfyui_has("comfy/ops.py", "def linear_input_act"), reason="an older ComfyUI"
)


def always_fused(linear, x, activation):
    """As ComfyUI's under --fast fp16_accumulation: a plain weight is read, and no layer called."""
    x = F.gelu(x, approximate="tanh")
    if getattr(linear, "_full_precision_mm", False):
        return linear(x)
    return F.linear(x, linear.weight, linear.bias)


class FusedMlp(nn.Sequential):
    def forward(self, x):
        import comfy.ops

        return comfy.ops.linear_input_act(self[2], self[0](x), "gelu_tanh")


def wan_with(mlp):
    model, call = TINY["comfy wan"]()
    for block in model.blocks:
        block.ffn.__class__ = mlp
    return model, call


@torch.no_grad()
def check_fused(fields, steps=1):
    plain, call = TINY["comfy wan"]()
    expected = parallelize(plain, Plan(**fields)) if steps > 1 else plain
    with mock.patch("comfy.ops.linear_input_act", always_fused):
        part = parallelize(wan_with(FusedMlp)[0], Plan(**fields))
        for step in range(steps):
            moved = {"time": 1 - step / 10, "shift": step / 20}
            assert relative_error(call(part, **moved), call(expected, **moved)) < TOLERANCE


def test_a_fused_mlp_is_summed_under_tensor_parallel(ranks):
    ranks(3, check_fused, {"tp": 3})


def test_a_fused_mlp_is_predicted_by_the_cache():
    check_fused({"cache": "taylorseer", "cache_per_block": True}, steps=6)


READS = {
    "an operator": lambda row, x: F.linear(x, row.weight, row.bias),
    "a view": lambda row, x: x @ row.weight.T,
    "a product": lambda row, x: x @ row.weight,
    "a cast": lambda row, x: F.linear(x, row.weight.to(x)),
    "an address": lambda row, x: row.weight.data_ptr(),
    "a part, and a call too": lambda row, x: row(x) + row.weight[0].sum(),
}


class ReadingMlp(nn.Sequential):
    read = None

    def forward(self, x):
        return self.read(self[2], self[1](self[0](x)))


@torch.no_grad()
def check_reading():
    for read in READS.values():
        model, call = wan_with(ReadingMlp)
        with mock.patch.object(ReadingMlp, "read", staticmethod(read)):
            with pytest.raises(ValueError, match=r"blocks\.0\.ffn\.2 of WanModel: the model reads"):
                call(parallelize(model, Plan(tp=2)))
            mlp = shard(
                wan_with(ReadingMlp)[0].blocks[0].ffn,
                Shard(of="ReadingMlp", columns=("0",), rows=("2",)),
            )
            with pytest.raises(ValueError, match="2 of ReadingMlp: the model reads"):
                mlp(torch.zeros(1, 1, mlp[0].in_features))
        assert isinstance(model.blocks[0].ffn[2].weight, nn.Parameter)  # between calls

    def only_the_dtype(row, x):
        weight = row.weight
        assert isinstance(weight, nn.Parameter) and weight.is_floating_point() and weight.numel()
        return row(x.to(weight.device, weight.dtype).double().type_as(weight).double().to(weight))

    with mock.patch.object(ReadingMlp, "read", staticmethod(only_the_dtype)):
        model, call = wan_with(ReadingMlp)
        assert (
            relative_error(call(parallelize(copy.deepcopy(model), Plan(tp=2))), call(model))
            < TOLERANCE
        )

    unet = unets.build("comfy")
    norm, rest = unet.out[0], unet.out[1:]
    part = parallelize(unet, Plan(patch=2, patch_mode="sync"))
    unet.out.forward = lambda x: rest(F.group_norm(x, 32, norm.weight, norm.bias))
    with pytest.raises(ValueError, match=r"out\.0 of UNetModel: the model reads"):
        unets.prompt()(part)


def test_any_other_read_of_a_split_layers_weight_is_refused_by_name(ranks):
    ranks(2, check_reading)


@torch.no_grad()
def check_containers(fields):
    whole, call = TINY["comfy pixart"]()
    expected, kind = call(whole), type(whole.blocks[0].attn)

    def forward(self, x, *_, **__):
        import comfy.ldm.pixart.blocks as home

        held = (SimpleNamespace(take=partial(lambda t: t, t)) for t in self.qkv(x).chunk(3, -1))
        return self.proj(home.optimized_attention(*held, self.num_heads))

    with mock.patch.object(kind, "forward", forward):
        part = parallelize(whole, Plan(**fields, patch_mode="sync"))
        assert relative_error(call(part), expected) < TOLERANCE


@pytest.mark.parametrize("fields", [{"ulysses": 3}, {"patch": 3}], ids=str)
def test_pixart_may_pass_its_tensors_in_containers(ranks, fields):
    ranks(3, check_containers, fields)


def test_new_flags_for_kernels_reach_the_workers(monkeypatch):
    random_models.import_comfy()
    import comfy.cli_args
    import comfy.model_management

    stock = comfy.cli_args.args
    monkeypatch.setattr(comfy.cli_args, "args", host := copy.copy(stock))
    host.use_ck_attention = host.disable_cuda_graphs = True
    host.fast, host.port = {comfy.cli_args.PerformanceFeature.AutoTune}, 1
    described = comfy_setup.describe_host()
    assert described["root"] == str(comfyui_dir())

    monkeypatch.setattr(comfy.cli_args, "args", worker := copy.copy(stock))
    monkeypatch.setattr("sys.path", [])
    monkeypatch.setattr(comfy.model_management, "set_cudnn_benchmark", tune := mock.Mock())
    comfy_setup.imitate_host(torch.device("cpu"), **described)
    assert (worker.use_ck_attention, worker.fast, worker.port) == (True, host.fast, stock.port)
    assert tune.called and "--disable-cuda-graphs" in comfy_setup.obstacle_to_graphs()
