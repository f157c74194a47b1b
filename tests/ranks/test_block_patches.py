"""ComfyUI's own model patches between and within blocks, on models of their real depth."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import random_models
from environment import comfyui_has
from parallel_core import Plan
from parallel_core.batch_part import BatchPart
from parallel_core.comm.mesh import build_mesh
from parallel_core.engine.engine import Engine
from parallel_core.engine.model_plan import ModelPlan, sharding_for
from parallel_core.layers.batch_padding import BatchPadding
from parallel_core.layers.branch_state import StepInfo
from support.tiny_models import PATCHED, TINY, filled
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full
pytestmark = pytest.mark.skipif(
    not comfyui_has("comfy_extras/nodes_model_patch.py", "class AnimaLLLiteApply"),
    reason="this ComfyUI lacks these patches",
)
# These are the forms in which Z-Image's ControlNets have been released.
Z_CONFIGS = {
    "union": {},
    "lite": {"n_control_layers": 3, "additional_in_dim": 17, "refiner_control": True},
    "2.1": {"n_control_layers": 15, "additional_in_dim": 17, "refiner_control": True},
}


def _vae(frames=()):
    def encode(image):
        means = torch.nn.functional.avg_pool2d(image.movedim(-1, 1), 8).repeat(1, 6, 1, 1)[:, :16]
        return means.unflatten(2, (*frames, -1)) if frames else means

    return SimpleNamespace(encode=encode, spacial_compression_encode=lambda: 8)


def _held(make, **config):
    import comfy.ops

    return SimpleNamespace(model=filled(make(operations=comfy.ops.manual_cast, **config)))


def _image(height, width):
    return torch.rand(1, 8 * height, 8 * width, 3, generator=torch.Generator().manual_seed(0))


def _z_image(form):
    from comfy.ldm.lumina.controlnet import ZImage_Control
    from comfy_extras.nodes_model_patch import ZImageControlPatch

    held = _held(ZImage_Control, dim=320, n_heads=5, n_kv_heads=5, multiple_of=8, **Z_CONFIGS[form])
    patch = ZImageControlPatch(held, _vae(), _image(14, 10), 0.7)
    return {"patches": {"noise_refiner": [patch], "double_block": [patch]}}


def _qwen():
    from comfy_extras.nodes_model_patch import DiffSynthCnetPatch, QwenImageBlockWiseControlNet

    held = _held(QwenImageBlockWiseControlNet, num_layers=2, dim=40)
    return {"patches": {"double_block": [DiffSynthCnetPatch(held, _vae([1]), _image(6, 4), 0.7)]}}


def _mixing(args):
    """Let each stream depend on the positions and on all tokens of each, which needs them whole."""
    streams = {name: args[name] for name in ("img", "txt") if name in args}
    mean = sum(stream.mean(1, keepdim=True) for stream in streams.values())
    ramps = {name: torch.linspace(0, 1, s.shape[1])[:, None] for name, s in streams.items()}
    return args | {name: stream + ramps[name] * mean for name, stream in streams.items()}


def _around_a_block(args, extra):
    return _mixing(extra["original_block"](args))


def _in_attention(q, k, v, pe, attn_mask, extra_options):
    q += q.mean(1, keepdim=True) * extra_options["n_heads"] / 5
    return {"v": v.flip(1), "pe": pe.flip(1)}


def _before_the_mlp(args):
    return args | {"x": args["x"].roll(1, 3)}


def _mixing_everywhere():
    replaced = {"dit": {("double_block", 1): _around_a_block}}
    return {"patches": {"double_block": [_mixing]}, "patches_replace": replaced}


# Each case has a model, its options, and a linear of the blocks that reads the image's tokens.
CASES = {
    **{
        f"z-image {form}": (
            PATCHED["z-image"],
            lambda f=form: _z_image(f),
            "layers.29.attention.qkv",
        )
        for form in Z_CONFIGS
    },
    "qwen": (TINY["comfy qwen, everything"], _qwen, "transformer_blocks.1.attn.to_q"),
    "qwen, mixing": (TINY["comfy qwen"], _mixing_everywhere, "transformer_blocks.1.attn.to_q"),
    **{
        f"wan {name}, mixing": (TINY.get(f"comfy wan {name}"), _mixing_everywhere, "blocks.1.ffn.0")
        for name in ("vace", "s2v", "animate")
    },
    "anima, mixing": (
        TINY.get("comfy anima"),
        lambda: {"patches": {"attn1_patch": [_in_attention], "mlp_patch": [_before_the_mlp]}},
        "blocks.1.mlp.layer1",
    ),
}


def _tokens_read(network, path):
    counts = []
    layer = network.get_submodule(path)
    layer.register_forward_pre_hook(lambda _, args: counts.append(args[0][0, ..., 0].numel()))
    return counts


@torch.no_grad()
def check_split(names, fields):
    """Return, for each case, the tokens that a block of this rank has computed, and all tokens."""
    random_models.import_comfy()
    plan, found = Plan(**fields), {}
    mesh = build_mesh(plan)
    for name in names:
        make, options, linear = CASES[name]
        network, call = make()
        plain, counts = call(network), _tokens_read(network, linear)
        whole = call(network, transformer_options=options())
        assert relative_error(whole, plain) > 100 * TOLERANCE, name
        sharding_for(network, plan, mesh.tp.rank).cut_weights()
        model = SimpleNamespace(network=network, forward=lambda named, n=network: n(**named))
        engine, patched = Engine(model, plan, mesh, torch.device("cpu")), options()
        for step in range(3):
            info = StepInfo(0, step, 1 - step / 10, "branch")
            own = call(
                lambda e=engine, i=info, **named: e.call(named, i), transformer_options=patched
            )
            assert relative_error(own, whole) < TOLERANCE, (name, dist.get_rank(), step)
        found[name] = counts[-1], counts[0]
    return found


@pytest.mark.parametrize(
    ("size", "fields", "names"),
    [
        (3, {"ulysses": 3}, ["qwen, mixing", "anima, mixing"]),
        pytest.param(3, {"ulysses": 3}, list(CASES), marks=full),
        pytest.param(2, {"ring": 2, "micro_batches": 2}, list(CASES), marks=full),
        pytest.param(2, {"patch": 2, "patch_mode": "sync"}, list(CASES), marks=full),
        pytest.param(2, {"ulysses": 2, "cache": "taylorseer"}, ["qwen"], marks=full),
    ],
    ids=str,
)
def test_patches_see_all_tokens_and_each_block_computes_only_its_own(ranks, size, fields, names):
    found = ranks(size, check_split, names, fields)
    for name in names:
        own, (whole, *_) = zip(*(rank[name] for rank in found), strict=True)
        assert sum(own) == whole, name


@full
def test_tensor_parallel_serves_them_too(ranks):
    ranks(2, check_split, list(CASES), {"tp": 2})


@pytest.mark.parametrize("form", ["lite", pytest.param("union", marks=full)])
@torch.no_grad()
def test_a_hint_that_passes_from_block_to_block_survives_a_cut_of_the_batch(form):
    """At a first step each patch runs twice, to show whether it mixes the samples."""
    network, call = PATCHED["z-image"]()
    options = _z_image(form) | {"cond_or_uncond": [1, 0]}
    whole = call(network, transformer_options=dict(options))
    samples = BatchPart(range(1, 2), range(1), 2, 1)
    padding = BatchPadding(samples, [1, 0], is_first_step=True)

    def second_sample(transformer_options, **named):
        own = {name: samples.take(v) if torch.is_tensor(v) else v for name, v in named.items()}
        own["transformer_options"] = transformer_options
        return network(**padding.adapt(own, ModelPlan(network, Plan()).sites))

    assert relative_error(call(second_sample, transformer_options=options), whole[1:]) < TOLERANCE
    padding.check()
