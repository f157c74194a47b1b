"""Patches as other packs write them, good and bad."""

import threading
from dataclasses import dataclass
from unittest import mock

import comfy.ldm.modules.attention
import torch
from torch import nn

from .basics import node
from .controls import seeded

_notes = []


class _ImageKeys:
    """Like IP-Adapter, this has weights over all heads, a mask by position and a sigma range."""

    def __init__(self, projections, image):
        self.projections, self.image = projections, image

    def __call__(self, q, k, v, options):
        attend, heads = comfy.ldm.modules.attention.optimized_attention, options["n_heads"]
        output = attend(q, k, v, heads)
        if options["sigmas"].max().item() < 3:
            return output
        chunks = options["cond_or_uncond"]
        image = self.image[chunks].repeat_interleave(len(q) // len(chunks), 0)
        keys, values = self.projections[str(q.shape[2])](image).chunk(2, -1)
        height, width = options["activations_shape"][2:]
        mask = torch.linspace(0, 2, height).repeat_interleave(width)[:, None]
        return output + mask * attend(q, keys, values, heads)


@node(("MODEL",), model="MODEL")
def ImagePrompt(model):
    layers = nn.ModuleDict({str(width): nn.Linear(16, 2 * width) for width in (320, 640)})
    image = torch.randn(2, 4, 16, generator=torch.Generator().manual_seed(0))
    model = model.clone()
    for position in [
        ("middle", 0),
        *((side, i) for side in ("input", "output") for i in range(9)),
    ]:
        model.set_model_attn2_replace(_ImageKeys(seeded(layers, 0), image), *position)
    return (model,)


@node(("MODEL",), model="MODEL")
def AfterBlocks(model):
    """Like PuLID, run each block and add what depends on the position and on all tokens."""

    def replacement(args, extra):
        output = extra["original_block"](args)
        image, strength = output["img"], args["transformer_options"]["after_blocks"].strength
        ramp = torch.linspace(-1, 1, image.shape[1])[:, None]
        return output | {"img": image + strength * ramp * image.mean(1, keepdim=True)}

    class Settings:
        strength = 0.5

    model = model.clone()
    model.model_options["transformer_options"]["after_blocks"] = Settings()
    for kind in ("double_block", "single_block"):
        for index in range(4):
            model.set_model_patch_replace(replacement, "dit", kind, index)
    return (model,)


@node(("MODEL",), model="MODEL")
def SteeredFromTheHost(model):
    """A wrapper, which runs in the host, changes the patch's tensor in place at every call."""
    gain = torch.ones(1)

    def wrapper(apply_model, args):
        gain.fill_(1 + 0.02 * float(args["timestep"].max()))
        return apply_model(args["input"], args["timestep"], **args["c"])

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    model.set_model_attn2_output_patch(lambda output, options: output * gain)
    return (model,)


@node(("MODEL",), model="MODEL")
def LongerKeys(model):
    """Attend to more keys than the image has, as reference-only attention does."""
    model = model.clone()
    model.set_model_attn1_patch(lambda q, k, v, _: (q, *[torch.cat([k, -k[:, ::2]], 1)] * 2))
    return (model,)


@node(("MODEL",), model="MODEL")
def BatchClamp(model):
    """Mix the prompts through a comparison, which hides NaN."""
    model = model.clone()
    model.set_model_input_block_patch(lambda h, _: torch.where(h > h.mean(0), 0.5 * h, h))
    return (model,)


@node(("MODEL",), model="MODEL")
def SkipInPlace(model):
    """Write into a block's output, which is the skip connection too."""
    model = model.clone()
    model.set_model_input_block_patch_after_skip(lambda h, _: h.mul_(0.8))
    return (model,)


@node(("MODEL",), model="MODEL")
def BlockTwice(model):
    """Flux's blocks write into their arguments, so the second run goes on from the first."""
    model = model.clone()
    model.set_model_patch_replace(
        lambda args, extra: extra["original_block"](args) and extra["original_block"](args),
        *("dit", "double_block", 1),
    )
    return (model,)


@dataclass
class _Weighting:
    gain: float
    sampling: nn.Module


class _ContextGain:
    def __init__(self, weighting):
        self.weighting = weighting

    def __call__(self, q, context, value, options):
        assert isinstance(self.weighting, _Weighting)
        context[:, 0] *= self.weighting.gain + 0 * self.weighting.sampling.sigma_max
        return q, context, value


@node(("MODEL",), model="MODEL")
def ContextInPlace(model):
    """Add a patch that writes into its argument, and holds the schedule and a class of its own."""
    model = model.clone()
    weighting = _Weighting(1.1, model.get_model_object("model_sampling"))
    model.set_model_attn2_patch(_ContextGain(weighting))
    return (model,)


@node(("MODEL",), model="MODEL", kind="STRING")
def UnfitPatch(model, kind):
    seen, total, lock = [], torch.zeros(1), threading.Lock()
    layer = model.model.diffusion_model.out
    patches = {
        "list": lambda h, options: seen.append(1) or h,
        "global": lambda h, options: _notes.append(1) or h,
        "tensor": lambda h, options: h + 0 * total.add_(1),
        "random": lambda h, options: h + torch.rand(1),
        "layer": lambda h, options: layer and h,
        "lock": lambda h, options: lock and h,
    }
    model = model.clone()
    model.set_model_input_block_patch(patches[kind])
    return (model,)


@node(("MODEL",), model="MODEL", kind="STRING")
def AlteredInPlace(model, kind):
    unet, model = model.model.diffusion_model, model.clone()

    def around_a_call(apply_model, args):
        with mock.patch.object(unet.out, "forward", lambda h: h):
            return apply_model(args["input"], args["timestep"], **args["c"])

    if kind == "padding":
        unet.out[2].padding_mode = "circular"
    elif kind == "class":
        unet.out.__class__ = type("Faster", (type(unet.out),), {"__module__": __name__})
    elif kind == "seam":
        unet._forward = lambda x, *_, **__: x
    else:
        model.set_model_unet_function_wrapper(around_a_call)
    return (model,)


@node(("MODEL",), model="MODEL")
def WithOwnPatcher(model):
    model = model.clone()
    model.__class__ = type("OwnPatcher", (type(model),), {"__module__": __name__})
    return (model,)


@node(("MODEL",), model="MODEL")
def OfUnknownOrigin(model):
    model = model.clone()
    model.cached_patcher_init = None
    return (model,)


@node(("MODEL",), model="MODEL", code="STRING")
def RunInEachBlock(model, code):
    model = model.clone()
    model.set_model_output_block_patch(lambda h, skip, _: exec(code, {}) or (h, skip))
    return (model,)


@node(("MODEL",), model="MODEL", code="STRING")
def RunInEachAttention(model, code):
    def override(kernel, *args, **options):
        exec(code, {})
        return kernel(*args, **options)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return (model,)


@node(("MODEL",), model="MODEL", code="STRING")
def RunWhileLoading(model, code):
    class Function:
        def __reduce__(self):
            return eval, (f"lambda delta: exec({code!r}, {{}}) or delta",)

    model, key = model.clone(), "diffusion_model.out.2.bias"
    model.add_patches({(key, None, Function()): (torch.zeros(4),)})
    return (model,)


@node(("MODEL",), model="MODEL", code="STRING")
def ChangeInWorkers(model, code):
    """Run `code` on each worker's own Wan, as `network`, as if ComfyUI's code had changed."""
    find = (
        "import sys\nf = sys._getframe()\nwhile f.f_code.co_name != 'apply_loras': f = f.f_back\n"
    )
    code = f"{find}network = f.f_locals['self'].network\n{code}"

    class Function:
        def __reduce__(self):
            return eval, (f"lambda delta: exec({code!r}, {{}}) or delta",)

    model, key = model.clone(), "diffusion_model.head.head.bias"
    model.add_patches({(key, None, Function()): (torch.zeros(64),)})
    return (model,)
