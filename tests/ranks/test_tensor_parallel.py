"""Tensor parallelism on real ranks: every policy, and the public layers."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from families import FAMILIES
from parallel_core import (
    ColumnParallelLinear,
    InputParallelConv2d,
    Plan,
    RowParallelLinear,
    Shard,
    parallelize,
    shard,
)
from parallel_core.plan import split
from parallel_core.policies import BY_CLASS
from parallel_core.selftest.models import MODELS
from support import controlnets, tiny_models, unets
from support.tiny_models import TINY
from support.tolerance import TOLERANCE, relative_error


def size(model):
    return sum(weight.untyped_storage().nbytes() for weight in model.parameters())


@torch.no_grad()
def check_policy(name):
    whole, call = TINY[name]()
    part = parallelize(copy.deepcopy(whole), Plan(tp=dist.get_world_size()))
    assert relative_error(call(part), call(whole)) < TOLERANCE
    before = dict(whole.named_parameters())
    cut = [(w, before[n]) for n, w in part.named_parameters() if w.shape != before[n].shape]
    assert size(whole) - size(part) == sum(old.nbytes - new.nbytes for new, old in cut)
    return sum(new.numel() for new, _ in cut) / sum(old.numel() for _, old in cut)


@pytest.mark.parametrize("degree", [pytest.param(2, marks=pytest.mark.full), 3])
@pytest.mark.parametrize("name", TINY)
@pytest.mark.quick_cases("-3]")
def test_every_policy_equals_its_model_with_a_share_of_the_weights(ranks, name, degree):
    shares = ranks(degree, check_policy, name)
    # The least even cases are 3 of 5 heads on two ranks, and 1 of 2 on three.
    assert max(shares) <= {2: 3 / 5, 3: 1 / 2}[degree]


@pytest.mark.quick
def test_every_policy_has_a_tiny_model():
    classes = {type(make()[0]) for make in TINY.values()}
    classes |= set(MODELS.values())  # which `distri doctor --verify` itself tests
    # An older ComfyUI lacks some of the families.
    absent = {f"comfy.ldm.{f.model_class}" for f in FAMILIES.values() if not f.is_in_comfyui()}
    if "qwen fun" not in controlnets.KINDS:
        absent.add("comfy.ldm.qwen_image.controlnet.QwenImageFunControlNetModel")
    assert {f"{kind.__module__}.{kind.__name__}" for kind in classes} == BY_CLASS.keys() - absent


@torch.no_grad()
def check_all_reduces(name, stack, depth, whole_activations, collectives):
    """Counted as the difference that one more block makes."""
    counts = []
    for fewer in (0, 1):
        model, call = TINY[name]()
        blocks = getattr(model, stack)
        assert len(blocks) == depth
        del blocks[depth - fewer :]
        sums = []
        group = parallelize(model, Plan(tp=2)).forward._mesh.tp
        group._sum = lambda part, sums=sums: sums.append(part.shape)
        call(model)
        wide = [shape for shape in sums if shape[-1] > 1]  # the others are a norm's
        counts.append((len(wide), sum(shape[1] for shape in wide)))
    assert counts[0][0] - counts[1][0] == collectives
    assert counts[0][1] - counts[1][1] == whole_activations


@pytest.mark.parametrize(
    ("name", "stack", "tokens", "collectives"),
    [
        ("comfy hunyuan", "double_blocks", 2 * (18 + 7), 4),  # video and text each have their own
        ("comfy hunyuan", "single_blocks", 1 * (18 + 7), 1),
        ("comfy wan", "blocks", 3 * 18, 3),
        ("comfy pixart", "blocks", 3 * 32, 3),
    ],
)
def test_all_reduces_of_a_block(ranks, name, stack, tokens, collectives):
    ranks(2, check_all_reduces, name, stack, 2, tokens, collectives)


@torch.no_grad()
def check_peft(name, targets):
    from peft import LoraConfig, inject_adapter_in_model

    whole, call = TINY[name]()
    plain = call(whole)
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False)
    inject_adapter_in_model(config, whole)
    part = parallelize(copy.deepcopy(whole), Plan(tp=3))
    assert relative_error(call(part), call(whole)) < TOLERANCE
    assert relative_error(call(whole), plain) > 0.01
    return part.forward._mesh.traffic.all_reduces


def test_residual_block_with_a_peft_lora_takes_one_all_reduce(ranks):
    targets = ["conv1", "conv2", "time_emb_proj", "conv_shortcut"]
    assert ranks(3, check_peft, "diffusers resnet, scale and shift, up", targets) == [1] * 3


def test_flux_with_a_peft_lora(ranks):
    ranks(3, check_peft, "diffusers flux", ["to_q", "to_out.0", "proj_mlp", "proj_out", "linear"])


def own(tensor, dim):
    share = split(tensor.shape[dim], dist.get_world_size())[dist.get_rank()]
    return tensor.narrow(dim, share.start, len(share))


def outputs_and_gradients(layer, x):
    x = x.clone().requires_grad_()
    y = layer(x)
    (y * torch.linspace(-1, 2, y.numel()).view_as(y)).sin().sum().backward()
    return y, x.grad


def check_gradients(hidden, bias, joined):
    torch.manual_seed(0)
    first, second = nn.Linear(5, hidden, bias), nn.Linear(hidden, 4, bias)
    column = ColumnParallelLinear.from_linear(first, gather_output=joined)
    row = RowParallelLinear.from_linear(second, parallel_input=not joined)
    x = torch.randn(2, 3, 5)
    assert column(x).shape == (first(x) if joined else own(first(x), 2)).shape
    torch.testing.assert_close(
        outputs_and_gradients(nn.Sequential(column, nn.Tanh(), row), x),
        outputs_and_gradients(nn.Sequential(first, nn.Tanh(), second), x),
    )
    torch.testing.assert_close(column.weight.grad, own(first.weight.grad, 0))
    torch.testing.assert_close(row.weight.grad, own(second.weight.grad, 1))
    if bias:
        torch.testing.assert_close(column.bias.grad, own(first.bias.grad, 0))
        torch.testing.assert_close(row.bias.grad, second.bias.grad)
    else:
        assert column.bias is row.bias is None


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("hidden", [7, 2])
def test_linears_and_their_gradients_equal_the_unsplit_ones(ranks, hidden, bias, joined):
    ranks(3, check_gradients, hidden, bias, joined)


def check_from_sizes():
    torch.manual_seed(0)
    first, second, x = nn.Linear(5, 7), nn.Linear(7, 4), torch.randn(2, 5)
    torch.manual_seed(dist.get_rank())
    column, row = ColumnParallelLinear(5, 7), RowParallelLinear(7, 4)
    torch.testing.assert_close(row(column(x)), second(first(x)))
    with pytest.raises(ValueError, match=r"has 7 channels.*parallel_input"):
        row(first(x))


def test_linears_from_sizes_start_as_torchs_do_whatever_the_seeds(ranks):
    ranks(3, check_from_sizes)


def check_convolutions():
    torch.manual_seed(0)
    modes = ["zeros", "reflect", "replicate", "circular"]
    geometries = [(1, 1, "same"), (2, 1, 1), ((1, 3), 2, (2, 1))]
    for mode, (stride, dilation, padding), groups in itertools.product(
        modes, geometries, [1, 2, 4]
    ):
        conv = nn.Conv2d(8, 12, 3, stride, padding, dilation, groups, mode != "reflect", mode)
        part, x = InputParallelConv2d(conv), torch.randn(2, 8, 7, 9)
        torch.testing.assert_close(outputs_and_gradients(part, x), outputs_and_gradients(conv, x))
        assert (size(part) < size(conv)) == (groups != 2)  # two groups on three ranks stay whole
    conv = nn.Conv2d(8, 3, 1)
    torch.testing.assert_close(InputParallelConv2d(conv, parallel_input=True)(own(x, 1)), conv(x))


def test_convolution_by_input_channel(ranks):
    ranks(3, check_convolutions)


class Gated(nn.Module):
    def __init__(self):
        from diffusers.models.normalization import RMSNorm

        super().__init__()
        self.norm = RMSNorm(7, eps=1e-6)
        nn.init.normal_(self.norm.weight)
        self.up, self.down, self.gain = nn.Linear(4, 14), nn.Linear(7, 4), nn.Linear(4, 4)

    def forward(self, x):
        value, gate = self.up(x).chunk(2, -1)
        return self.down(self.norm(value) * gate.sigmoid()) * self.gain(x)


def check_own_rules():
    torch.manual_seed(0)
    whole, x = nn.Sequential(Gated(), Gated()), torch.randn(3, 4)
    rule = Shard(of="Gated", columns=("up",), rows=("down",), norms=("norm",), gathered=("gain",))
    part = copy.deepcopy(whole)
    with pytest.raises(ValueError, match="0 of Sequential: it has no fc1"):
        shard(part, rule, Shard(of="Gated", columns=("fc1",), rows=("down",)))
    with pytest.raises(ValueError, match="to have a Mlp"):
        shard(part, rule, Shard(of="Mlp"))
    assert size(part) == size(whole)

    torch.testing.assert_close(shard(part, rule)(x), whole(x))
    assert size(part) < size(whole) * 0.6


def test_any_module_splits_by_its_own_rules_and_a_wrong_rule_changes_nothing(ranks):
    ranks(3, check_own_rules)


def check_refusals():
    from peft import LoraConfig

    unet = unets.build("conditional")
    unet.add_adapter(LoraConfig(r=2, target_modules=["to_q"], use_dora=True))
    with pytest.raises(ValueError, match=r"attn1 of .*no plain LoRA"):
        parallelize(unet, Plan(tp=2))

    unet = parallelize(unets.build("conditional"), Plan(tp=2))
    with pytest.raises(ValueError, match="already cut"):
        parallelize(unet, Plan(patch=2))
    unet.add_adapter(LoraConfig(r=2, target_modules=["to_q"]))
    with pytest.raises(ValueError, match="add LoRAs or fuse before"):
        unets.prompt()(unet)

    block = tiny_models.resnet()
    del block.conv2
    with pytest.raises(ValueError, match="ResnetBlock2D: it has no conv2"):
        parallelize(block, Plan(tp=2))


def test_what_cannot_be_split_is_refused_on_every_rank(ranks):
    ranks(2, check_refusals)
