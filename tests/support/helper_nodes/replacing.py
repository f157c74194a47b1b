"""Stand-ins for packs that replace a Wan's code: by object patches, on classes and in modules."""

import functools
import threading
from types import MethodType
from unittest import mock

import comfy.cldm.cldm
import comfy.ldm.flux.layers
import comfy.ldm.modules.attention
import comfy.ldm.wan.model as wan
import comfy.model_base
import comfy.model_management
import comfy.ops
import comfy.samplers
import torch
import torch.nn.functional as F

from .basics import node


def _attend(layer, query, context, options):
    keys, values = layer.norm_k(layer.k(context)), layer.v(context)
    attend = comfy.ldm.modules.attention.optimized_attention
    return attend(query, keys, values, heads=layer.num_heads, transformer_options=options)


def _guided_forward(layer, x, context, transformer_options, **_):
    """Guide away from another prompt. Of a batch of two or more, only the first half is guided."""
    query, count = layer.norm_q(layer.q(x)), max(len(x) // 2, 1)
    plain = _attend(layer, query, context, transformer_options)
    unwanted = layer.unwanted.expand(count, -1, -1)
    away = _attend(layer, query[:count], unwanted, transformer_options)
    guided = plain[:count] + layer.guidance * (plain[:count] - away)
    # This norm spans all heads.
    guided = guided * plain[:count].norm(1, -1, keepdim=True) / guided.norm(1, -1, keepdim=True)
    return layer.o(torch.cat([guided, plain[count:]]))


class _Guidance:
    """A descriptor whose method puts its settings on the layer at each call."""

    def __init__(self, unwanted, guidance):
        self.unwanted, self.guidance = unwanted, guidance

    def __get__(self, layer, owner=None):
        def forward(layer, *args, **kwargs):
            layer.unwanted, layer.guidance = self.unwanted, self.guidance
            return _guided_forward(layer, *args, **kwargs)

        return MethodType(forward, layer)


def _embedded(model, how):
    """Embed a prompt with the model's own layer, in one of the ways in which packs do that."""
    device = comfy.model_management.get_torch_device()
    layer = model.get_model_object("diffusion_model").text_embedding
    prompt = torch.randn(1, 5, 4096, generator=torch.Generator().manual_seed(0))
    if "loaded" in how:
        comfy.model_management.load_model_gpu(model)
    dtype = comfy.model_management.unet_dtype()
    if "weight's dtype" in how:
        dtype = layer[0].weight.dtype
    if "parameters' dtype" in how:
        dtype = next(layer.parameters()).dtype
    layer.to(device, dtype) if "cast" in how else layer.to(device)
    return layer(prompt.to(device, dtype))


@node(("MODEL",), model="MODEL", guidance="FLOAT", how="STRING")
def AttentionGuidance(model, guidance, how):
    """Act as KJNodes' NAG for Wan does."""
    model = model.clone()
    unwanted = _embedded(model, how)
    for index, block in enumerate(model.get_model_object("diffusion_model").blocks):
        forward = _Guidance(unwanted, guidance).__get__(block.cross_attn)
        model.add_object_patch(f"diffusion_model.blocks.{index}.cross_attn.forward", forward)
    return (model,)


@node(("LATENT",), model="MODEL", how="STRING")
def EmbedPrompt(model, how):
    return ({"samples": _embedded(model, how)},)


@node(("MODEL",), model="MODEL")
def ChunkedFeedForward(model):
    """Run each feed-forward in chunks of tokens. A gain for each channel makes that show."""
    model = model.clone()
    denoiser = model.get_model_object("diffusion_model")
    gains = torch.linspace(0.5, 1.5, denoiser.dim)

    def forward(layer, x):
        chunks = [torch.nn.Sequential.forward(layer, part) for part in x.chunk(3, 1)]
        return gains * torch.cat(chunks, 1)

    for index, block in enumerate(denoiser.blocks):
        key = f"diffusion_model.blocks.{index}.ffn.forward"
        model.add_object_patch(key, MethodType(forward, block.ffn))
    return (model,)


def _scaled(original, gain=0.7):
    @functools.wraps(original)
    def scaled(*args, **kwargs):
        return gain * original(*args, **kwargs)

    return scaled


@node(("MODEL",), model="MODEL")
def OtherObjectPatches(model):
    """Patch a block, a split linear, the seam, the forward around it, a method and attributes."""
    model = model.clone()
    denoiser = model.get_model_object("diffusion_model")
    block, outer = denoiser.blocks[1], type(denoiser).forward
    block.own_gain, block.patched_gain = 0.9, 1.0

    def block_forward(*args, original=block.forward, **kwargs):
        return block.own_gain * block.patched_gain * original(*args, **kwargs)

    for key, value in {
        "blocks.1.forward": block_forward,
        "blocks.1.patched_gain": 0.8,
        "blocks.0.norm1.eps": 0.5,
        "blocks.2.ffn.2.forward": _scaled(denoiser.blocks[2].ffn[2].forward),
        "unpatchify": _scaled(denoiser.unpatchify, 0.9),
        "_forward": _scaled(denoiser._forward, 1.2),
        "forward": MethodType(lambda self, *a, **k: outer(self, *a, **k) + 0.1, denoiser),
    }.items():
        model.add_object_patch(f"diffusion_model.{key}", value)
    return (model,)


@node(("MODEL",), model="MODEL", kind="STRING", amount="FLOAT")
def AfterFeedForward(model, kind, amount):
    """Give all blocks the same code. Only its settings make it act, in one block or at one size."""
    model = model.clone()
    blocks = model.get_model_object("diffusion_model").blocks
    seen, lock, weight = [], threading.Lock(), blocks[0].modulation

    def counting(layer, y):
        layer.calls = getattr(layer, "calls", 0) + 1
        return y

    def remembering(layer, y):
        layer.last = y
        return y

    change = {
        "tokens": lambda _, y: y.mean(1, keepdim=True),
        "many tokens": lambda _, y: y.mean(1, keepdim=True) * (y.shape[1] > 100),
        "samples": lambda _, y: y.mean(0, keepdim=True),
        "list": lambda _, y: seen.append(1) or y,
        "counter": counting,
        "tensor": remembering,
        "random": lambda _, y: torch.rand_like(y),
        "lock": lambda _, y: lock and y,
        "weight": lambda _, y: y * weight[0, 0],
    }[kind]

    def forward_with(amount):
        def forward(layer, x):
            y = torch.nn.Sequential.forward(layer, x)
            return y + amount * change(layer, y)

        return forward

    for index, block in enumerate(blocks):
        acts = kind != "tokens" or index == len(blocks) // 2
        forward = MethodType(forward_with(amount * acts), block.ffn)
        model.add_object_patch(f"diffusion_model.blocks.{index}.ffn.forward", forward)
    return (model,)


@node(("MODEL",), model="MODEL")
def PoolingAtLowSigmas(model):
    model = model.clone()
    block = model.get_model_object("diffusion_model").blocks[1]

    def forward(x, original=block.forward, **kwargs):
        is_late = kwargs["transformer_options"]["sigmas"].max() < 0.9
        return original(x + is_late * x.mean(1, keepdim=True), **kwargs)

    model.add_object_patch("diffusion_model.blocks.1.forward", forward)
    return (model,)


@node(("MODEL",), model="MODEL")
def OtherLayer(model):
    model = model.clone()
    model.add_object_patch("diffusion_model.blocks.0.ffn", torch.nn.Identity())
    return (model,)


def _without_names(original):
    return lambda self, *args, **kwargs: 0.8 * original(self, *args, **kwargs)


def _stateful(original):
    calls = []
    return lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs)


def _unpicklable(original):
    lock = threading.Lock()
    return lambda *args, **kwargs: lock and original(*args, **kwargs)


# Each entry has an owner, a name, and a function of the original that gives the replacement.
_PLACES = {
    "method": [(wan.WanSelfAttention, "forward", _scaled)],
    "block": [(wan.WanAttentionBlock, "forward", _without_names)],
    "seam": [(wan.WanModel, "_forward", _without_names)],
    "attention": [(wan, "optimized_attention", _scaled)],
    "rope": [(wan, "apply_rope1", _scaled)],
    "ops": [(comfy.ops.disable_weight_init.LayerNorm, "forward", _scaled)],
    "functional": [(F, "gelu", _scaled)],
    "stock function": [(F, "silu", lambda _: F.relu)],
    "unet": [(comfy.ldm.modules.attention.CrossAttention, "forward", _scaled)],
    "controlnet": [(comfy.cldm.cldm, "timestep_embedding", _scaled)],
    "stateful": [(wan.WanSelfAttention, "forward", _stateful)],
    "constructor": [(wan.WanSelfAttention, "__init__", _stateful)],
    # Any of these would be refused, if it were taken for code that the workers run.
    "elsewhere": [
        (comfy.ldm.flux.layers.DoubleStreamBlock, "forward", _unpicklable),
        (wan.VaceWanModel, "forward_orig", _unpicklable),
        (wan.WanModel, "forward", _unpicklable),
        (comfy.model_base.BaseModel, "apply_model", _unpicklable),
        (comfy.samplers, "sampling_function", _unpicklable),
        (comfy.model_management, "get_torch_device", _unpicklable),
        (comfy.model_management, "soft_empty_cache", _unpicklable),
        (torch.nn.Module, "to", _unpicklable),
        (F, "embedding", _unpicklable),
    ],
}
_lasting = []


def _patchers(places):
    return [
        mock.patch.object(owner, name, replacing(getattr(owner, name)))
        for place in places.split(", ")
        for owner, name, replacing in _PLACES[place]
    ]


@node((), output=True, places="STRING", nonce="INT")
def ReplaceCode(places, nonce):
    """Replace code until the next call of this node, as a pack does when it is imported."""
    while _lasting:
        _lasting.pop().stop()
    for patcher in _patchers(places) if places else ():
        patcher.start()
        _lasting.append(patcher)
    return {"ui": {}}


def _around_calls(model, patchers, below_sigma):
    def wrapper(apply_model, args):
        active = patchers() if args["timestep"].max() < below_sigma else []
        for patcher in active:
            patcher.start()
        try:
            return apply_model(args["input"], args["timestep"], **args["c"])
        finally:
            for patcher in reversed(active):
                patcher.stop()

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return (model,)


@node(("MODEL",), model="MODEL", places="STRING", below_sigma="FLOAT")
def ReplaceWhileSampling(model, places, below_sigma):
    return _around_calls(model, lambda: _patchers(places), below_sigma)


@node(("MODEL",), model="MODEL", method="STRING")
def AlterInLaterSteps(model, method):
    """Act as TeaCache does, on the network that this node is given."""
    denoiser = model.get_model_object("diffusion_model")

    def patchers():
        return [mock.patch.object(denoiser, method, _scaled(getattr(denoiser, method)))]

    return _around_calls(model, patchers, below_sigma=0.9)
