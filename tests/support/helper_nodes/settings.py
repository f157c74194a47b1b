"""Nodes that choose how a model computes, as the loaders and settings of other packs do."""

import comfy.cli_args
import torch
from comfy.ldm.modules import attention
from comfy.patcher_extension import CallbacksMP

from .basics import node


@node(("MODEL",), model="MODEL", dtype="STRING")
def ComputeIn(model, dtype):
    """Like KJNodes' loaders, choose the dtype, and leave the casts to the layers."""
    model = model.clone()
    model.set_model_compute_dtype(getattr(torch, dtype))
    model.force_cast_weights = False
    return (model,)


@node(("MODEL",), model="MODEL")
def TorchAttention(model):
    """On a CPU, ComfyUI and the workers prefer kernels that round differently in 16 bits."""

    def override(_, *args, **options):
        return attention.attention_pytorch(*args, **options)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return (model,)


@node(("MODEL",), model="MODEL")
def ShowsFlags(model):
    """A CPU ignores most flags, so scale attention by those in force where the model runs."""

    def override(kernel, *args, **options):
        gain = 1 + 0.5 * torch.backends.cuda.matmul.allow_fp16_accumulation
        gain += 0.25 * (torch.get_float32_matmul_precision() == "high")
        return gain * kernel(*args, **options)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return (model,)


@node(("MODEL",), model="MODEL")
def AccumulatesDuringRuns(model):
    """Like KJNodes' torch settings, turn fp16 accumulation on for each run of this model."""

    def accumulate(is_on):
        torch.backends.cuda.matmul.allow_fp16_accumulation = is_on

    model = model.clone()
    model.add_callback(CallbacksMP.ON_PRE_RUN, lambda _: accumulate(True))
    model.add_callback(CallbacksMP.ON_CLEANUP, lambda _: accumulate(False))
    return (model,)


@node(("MODEL",), model="MODEL")
def Autocasts(model):
    def wrapper(apply_model, args):
        with torch.autocast("cpu", torch.bfloat16):
            return apply_model(args["input"], args["timestep"], **args["c"])

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return (model,)


@node((), output=True, precision="STRING", nonce="INT")
def SetMatmulPrecision(precision, nonce):
    """Set a flag for good. KJNodes' loaders also put a string among ComfyUI's features."""
    torch.set_float32_matmul_precision(precision)
    features = comfy.cli_args.args.fast
    features.discard("cublas_ops") if precision == "highest" else features.add("cublas_ops")
    return {"ui": {}}
