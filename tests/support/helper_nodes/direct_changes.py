"""Nodes that change the model that they get in place, where no patcher keeps a record of it."""

from contextlib import ExitStack
from unittest import mock

import comfy.model_management
import comfy.patcher_extension
import torch
from torch import nn

from .basics import node


def _around_calls(model, change, below_sigma=2.0):
    """`change` gets an `ExitStack`, which ends with the call."""

    def wrapper(apply_model, args):
        with ExitStack() as stack:
            if args["timestep"].max() < below_sigma:
                change(stack)
            return apply_model(args["input"], args["timestep"], **args["c"])

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return (model,)


@node(("MODEL",), model="MODEL", kind="STRING", below_sigma="FLOAT")
def ChangesAroundCalls(model, kind, below_sigma):
    """For the length of each call, change what lies outside Wan's seam, or has no weights."""
    network = model.model.diffusion_model
    block, stock_forward = network.blocks[0], type(network).forward

    class Halving(type(network)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs) / 2

    def change(stack):
        if kind == "forward":  # TeaCache does this to Lumina and LTX.
            halved = lambda *args, **kwargs: stock_forward(network, *args, **kwargs) / 2  # noqa: E731
            stack.enter_context(mock.patch.object(network, "forward", halved))
        elif kind == "hook":
            stack.enter_context(network.register_forward_hook(lambda *args: args[2] / 2))
        elif kind == "class":
            stack.callback(setattr, network, "__class__", type(network))
            network.__class__ = Halving
        elif kind == "activation":
            stack.callback(block.ffn.__setitem__, 1, block.ffn[1])
            block.ffn[1] = nn.Softsign()
        elif kind == "appended":
            stack.callback(block.ffn.__delitem__, -1)
            block.ffn.append(nn.Softsign())
        elif kind == "removed":
            stack.callback(network.blocks.insert, 0, block)
            del network.blocks[0]
        elif kind == "as many attributes":
            stack.callback(setattr, block.ffn[1], "inplace_note", None)
            del block.ffn[1].inplace_note
            stack.enter_context(mock.patch.object(block.ffn[1], "forward", lambda x: x / 2))

    block.ffn[1].inplace_note = None
    return _around_calls(model, change, below_sigma)


@node(("MODEL",), model="MODEL", kind="STRING")
def ChangesForGood(model, kind):
    model = model.clone()
    base = model.model
    if kind == "activation":
        base.diffusion_model.blocks[0].ffn[1] = nn.Softsign()
    elif kind == "restored":  # AnimateDiff leaves this behind when it puts methods back.
        base.diffusion_model.forward = base.diffusion_model.forward
        base.apply_model = base.apply_model
    elif kind == "method":
        stock = base.process_timestep
        base.process_timestep = lambda *args, **kwargs: stock(*args, **kwargs) / 2
    else:  # RES4LYF's nodes for the shift set the attribute, and an object patch too.
        schedule = type(base.model_sampling)(base.model_config)
        schedule.set_parameters(shift=1.5)
        base.model_sampling = schedule
        if kind == "schedule and patch":
            model.add_object_patch("model_sampling", schedule)
    return (model,)


@node(("MODEL",), model="MODEL")
def ShiftsTimeWhileSampling(model):
    base = model.model
    stock = base.process_timestep

    def wrapper(executor, *args, **kwargs):
        with mock.patch.object(base, "process_timestep", lambda *a, **k: stock(*a, **k) / 2):
            return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper(comfy.patcher_extension.WrappersMP.OUTER_SAMPLE, wrapper)
    return (model,)


@node(("MODEL",), model="MODEL")
def SteersByTheHead(model):
    layer, model = model.model.diffusion_model.head.head, model.clone()
    tokens = torch.ones(1, layer.in_features)
    model.set_model_sampler_post_cfg_function(lambda args: args["denoised"] + layer(tokens).max())
    return (model,)


@node((), output=True, model="MODEL", how="STRING", nonce="INT")
def EditsBiasAside(model, how, nonce):
    """Change a model in another branch of the workflow, without a clone."""
    layer = model.model.diffusion_model.head.head
    if how == "loaded":
        comfy.model_management.load_models_gpu([model])
    if how == "swap":
        layer.bias = nn.Parameter(torch.ones(layer.bias.shape), requires_grad=False)
    elif how == "drop":
        layer.bias = None
    else:
        layer.bias.data.fill_(1)
    return {"ui": {}}
