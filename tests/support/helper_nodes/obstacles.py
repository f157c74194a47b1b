"""Nodes that the workers cannot honour and stock ComfyUI can, and a window on Auto's fallback."""

import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import comfy.model_management
import comfy.model_patcher
import comfy.patcher_extension
import psutil
import torch
from aiohttp import web
from server import PromptServer

from .basics import node

_server, _lines = PromptServer.instance, []
_stock_send = _server.send_sync
_BLOCK = ("dit", "double_block", 1)


def _noting_lines(event, data, *args, **kwargs):
    if event == "distri.plan":
        _lines.append(data)
    return _stock_send(event, data, *args, **kwargs)


_server.send_sync = _noting_lines


@_server.routes.get("/testing/fallback")
async def describe_host(_):
    """Give the nodes' last line, and the bytes of Distri's models that are no view of a file."""
    files = [m for m in psutil.Process().memory_maps(False) if "models" in m.path]
    spans = [range(*(int(end, 16) for end in m.addr.split("-"))) for m in files]
    ours = [m for m in comfy.model_management.loaded_models() if hasattr(m, "remote")]
    weights = [getattr(w, "blocks", w) for m in ours for w in m.model.diffusion_model.parameters()]
    private = sum(w.nbytes for w in weights if not any(w.data_ptr() in span for span in spans))
    counted = sum(m.loaded_size() for m in ours if m.remote.fallback.is_in_comfyui)
    line = _lines[-1] if _lines else None
    return web.json_response({"line": line, "private_bytes": private, "counted_bytes": counted})


def _with_block_patch(model, after_block):
    def replacement(args, extra):
        output = extra["original_block"](args)
        return output | {"img": after_block(output["img"], args["transformer_options"])}

    model = model.clone()
    model.set_model_patch_replace(replacement, *_BLOCK)
    return (model,)


def _step_of(options):
    return int((options["sample_sigmas"] > options["sigmas"].max() * 1.0001).sum())


@node(("MODEL",), model="MODEL", start="INT", prompt="INT")
def LateNoise(model, start, prompt):
    """From a step on, add noise to a transformer's tokens: for one prompt, or with -1 for all."""

    def add_noise(image, options):
        applies = prompt == -1 or prompt in options["cond_or_uncond"]
        return image + torch.randn_like(image) if applies and _step_of(options) >= start else image

    return _with_block_patch(model, add_noise)


@node(("MODEL",), model="MODEL", start="INT")
def LateNoiseInUNet(model, start):
    model = model.clone()
    model.set_model_input_block_patch(
        lambda h, options: h + 0.1 * torch.randn_like(h) if _step_of(options) >= start else h
    )
    return (model,)


@node(("MODEL",), model="MODEL", start="INT")
def LatePatch(model, start):
    """From a step on, have a wrapper add a patch that counts its calls."""
    calls = []

    def counting(args, extra):
        calls.append(None)
        return extra["original_block"](args)

    def wrapper(apply_model, args):
        options = args["c"]["transformer_options"]
        if _step_of(options) >= start:
            options["patches_replace"] = {"dit": {_BLOCK[1:]: counting}}
        return apply_model(args["input"], args["timestep"], **args["c"])

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return (model,)


@node(("MODEL",), model="MODEL", how="STRING", marker="STRING")
def FailsAtSecondStep(model, how, marker):
    """Halve a block's output, or fail. With a `marker`, only until that file exists."""

    def halve(image, options):
        is_worker = "server" not in sys.modules
        if _step_of(options) < 1 or (marker and Path(marker).exists()):
            return image / 2
        if marker:
            Path(marker).touch()
        if how == "everywhere":
            raise KeyError(f"a fault in {'a worker' if is_worker else 'ComfyUI'}")
        has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        if is_worker and (how == "in a worker" or (how == "beside a peer" and has_peers)):
            raise KeyError("no such device")
        if is_worker and how == "memory":
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        if is_worker and how == "death":
            os._exit(3)
        if is_worker and how == "hang":
            time.sleep(3600)
        return image / 2

    return _with_block_patch(model, halve)


@node(("MODEL",), model="MODEL")
def CancelsInTheHost(model):
    """Cancel just before a call, as the user may."""

    def wrapper(apply_model, args):
        comfy.model_management.interrupt_current_processing()
        return apply_model(args["input"], args["timestep"], **args["c"])

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return (model,)


@node(("MODEL",), model="MODEL")
def NeedsAllHeads(model):
    """Weight each head of Wan's attention, which fails where a rank has only some."""
    gains = torch.linspace(0.5, 1.5, model.model.diffusion_model.num_heads)

    def override(kernel, *args, **options):
        output = kernel(*args, **options)
        heads = options.get("heads") or args[3]
        return (output.unflatten(-1, (heads, -1)) * gains[:, None]).flatten(-2)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return (model,)


@node(("MODEL",), model="MODEL")
def HoldsALayer(model):
    """Run one of Wan's layers once more. The reference is to the network that this node gets."""
    layer = model.model.diffusion_model.blocks[0].ffn
    return _with_block_patch(model, lambda image, _: image + layer(image))


@node(("MODEL",), model="MODEL", kind="STRING")
def ActsOnTheNetwork(model, kind):
    model = model.clone()
    layer = model.model.diffusion_model.blocks[0].ffn[0]
    handles = []
    if kind == "weight wrapper":
        model.add_weight_wrapper("diffusion_model.blocks.0.ffn.0.weight", lambda weight: -weight)
    elif kind == "injection":
        injection = comfy.patcher_extension.PatcherInjection(
            inject=lambda _: handles.append(layer.register_forward_hook(lambda *args: -args[2])),
            eject=lambda _: handles.pop().remove(),
        )
        model.set_injections("negated", [injection])
    elif kind == "layer":
        key = "diffusion_model.blocks.0.ffn"
        inner = model.get_model_object(key)
        model.add_object_patch(key, torch.nn.Sequential(*inner, torch.nn.Tanh()))
    elif kind == "copy":
        model = model.deepclone_multigpu()
    return (model,)


@node(("MODEL",), model="MODEL")
def ReadsMergedWeights(model):
    """Load the model and read it, as DiffControlNetLoader does, and steer by what was read."""
    comfy.model_management.load_models_gpu([model])
    gain = 1 + 10 * model.model_state_dict()["diffusion_model.head.head.weight"][0].sum().item()
    model = model.clone()
    model.set_model_sampler_post_cfg_function(lambda args: gain * args["denoised"])
    return (model,)


@node(("MODEL",), model="MODEL")
def CachesAroundCalls(model):
    """As caching packs do, replace Wan's inner forward during each call, and keep state on it."""
    network = model.model.diffusion_model

    def forward_orig(self, *args, **kwargs):
        output = type(self).forward_orig(self, *args, **kwargs)
        earlier, self.last_output = getattr(self, "last_output", output), output
        return (output + earlier) / 2

    def wrapper(apply_model, args):
        if _step_of(args["c"]["transformer_options"]) == 0:
            vars(network).pop("last_output", None)
        with mock.patch.object(network, "forward_orig", forward_orig.__get__(network)):
            return apply_model(args["input"], args["timestep"], **args["c"])

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return (model,)


@node(("MODEL",), model="MODEL", kind="STRING")
def ChangesWhileSampling(model, kind):
    """Change the network that this node gets, but only for the length of each run."""
    network = model.model.diffusion_model

    class Twice(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(super().forward(x))

    def wrapper(executor, *args, **kwargs):
        block = network.blocks[0]
        with ExitStack() as stack:
            if kind == "hook":
                stack.enter_context(block.ffn.register_forward_hook(lambda *args: -args[2]))
            elif kind == "layer":
                stack.callback(setattr, block, "ffn", block.ffn)
                block.ffn = Twice(*block.ffn)
            else:
                stack.callback(setattr, block, "modulation", block.modulation)
                block.modulation = torch.nn.Parameter(-block.modulation, requires_grad=False)
            return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper(comfy.patcher_extension.WrappersMP.OUTER_SAMPLE, wrapper)
    return (model,)


@node(("LATENT",), lora="LORA_MODEL")
def LoraAsLatent(lora):
    return ({"samples": torch.cat([lora[key].float().flatten() for key in sorted(lora)])},)


@node(("MODEL",), model="MODEL")
def Seeded(model):
    """ComfyUI's trainer draws its first weights from torch's generator, which it does not seed."""
    model = model.clone()
    model.add_callback(
        comfy.patcher_extension.CallbacksMP.ON_CLONE, lambda *_: torch.manual_seed(0)
    )
    return (model,)


@node(("MODEL",), model="MODEL")
def Streams(model):
    """Have ComfyUI load a megabyte of the model and stream the rest, as on a small card."""
    stock = comfy.model_management.LoadedModel.model_load

    def wrapper(executor, *args, **kwargs):
        def model_load(entry, _, **options):
            return stock(entry, 1e6, **options)

        with mock.patch.object(comfy.model_management.LoadedModel, "model_load", model_load):
            return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper(comfy.patcher_extension.WrappersMP.OUTER_SAMPLE, wrapper)
    return (model,)


@node(("MODEL",), model="MODEL", key="STRING")
def HalvesAMethod(model, key):
    model, (path, _, name) = model.clone(), key.rpartition(".")
    layer = model.model.diffusion_model.get_submodule(path)

    def halved(self, *args, **kwargs):
        return getattr(type(self), name)(self, *args, **kwargs) / 2

    model.add_object_patch(f"diffusion_model.{key}", halved.__get__(layer))
    return (model,)


@node(("MODEL",), model="MODEL")
def CallsALayerAtEachStep(model):
    network, model = model.model.diffusion_model, model.clone()
    tokens = torch.ones(1, 1, network.dim)
    model.set_model_sampler_post_cfg_function(
        lambda args: args["denoised"] + network.blocks[0].ffn(tokens).max()
    )
    return (model,)


class _Adapter(torch.nn.Module):
    """Adds a control feature to a UNet's, and joins the skip connection if it gets one."""

    def forward(self, control, *features, control_scale):
        return torch.cat(features[::-1], 1) + control_scale * control.mean()


@node(("MODEL_PATCH",))
def SmallSupir():
    """SUPIR's own network is as large as SDXL, so this has only its interface."""
    network = torch.nn.Module()
    network.project_modules = torch.nn.ModuleList(_Adapter() for _ in range(32))
    network.control_model = lambda hint, timesteps, x, *_: [hint.mean() + x.mean()] * 32
    return (comfy.model_patcher.ModelPatcher(network, *[torch.device("cpu")] * 2),)
