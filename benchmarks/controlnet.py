"""A model's speed-up with one ControlNet, beside its speed-up without."""

import math
import statistics
from typing import Any

import comfy.cldm.cldm
import comfy.cldm.mmdit
import comfy.controlnet
import comfy.ops
import torch
from comfy.ldm.flux.controlnet import ControlNetFlux
from comfy.ldm.qwen_image.controlnet import QwenImageControlNetModel
from comfy.model_patcher import ModelPatcher
from torch import nn

import random_models
from parallel_core import Plan
from parallel_core.comfyui.source import Source
from steps import remote_model, step_seconds
from workload import Case


def compare(stock: ModelPatcher, source: Source, case: Case, plan: Plan, repeats: int) -> None:
    torch.set_num_threads(1)
    controlnet, ours = _random_controlnet(stock, case), remote_model(source, plan)
    times: dict[tuple[bool, bool], list[float]] = {}
    for _ in range(repeats):
        for guided in (False, True):
            for patcher in (stock, ours):
                seconds = step_seconds(patcher, case, 1, controlnet if guided else None)
                times.setdefault((guided, patcher is ours), []).append(seconds)
    gains = []
    for guided, label in ((False, "without"), (True, "with one ControlNet")):
        one, split = (statistics.median(times[guided, side]) for side in (False, True))
        gains.append(one / split)
        print(
            f"  measured    {label}: {split * 1e3:.0f} ms a step against stock's "
            f"{one * 1e3:.0f} ms: {gains[-1]:.2f} times"
        )
    print(f"  measured    the ControlNet changes the speed-up by {gains[1] / gains[0] - 1:+.0%}")


def _random_controlnet(stock: ModelPatcher, case: Case) -> comfy.controlnet.ControlNet:
    model = stock.model
    operations = comfy.ops.pick_operations(model.get_dtype(), model.manual_cast_dtype)
    config = model.model_config.unet_config | {"dtype": model.get_dtype(), "operations": operations}
    network = _network_for(model.diffusion_model, config).eval()
    network.load_state_dict(random_models.random_weights(network.state_dict()))
    controlnet = comfy.controlnet.ControlNet(
        network, load_device=stock.load_device, manual_cast_dtype=model.manual_cast_dtype
    )
    if case.family.is_unet:
        return controlnet.set_cond_hint(torch.rand(1, 3, *(8 * side for side in case.size)), 0.7)
    # A transformer's hint is a latent, which a VAE would encode once in a run.
    controlnet.compression_ratio, controlnet.extra_conds = 1, ["y", "guidance"]
    return controlnet.set_cond_hint(torch.randn(1, case.family.channels, *case.size), 0.7)


def _network_for(denoiser: nn.Module, config: dict[str, Any]) -> nn.Module:
    """Build a ControlNet that has about the part of the denoiser's blocks that real ones have."""
    name = type(denoiser).__name__
    if name == "UNetModel":
        return comfy.cldm.cldm.ControlNet(hint_channels=3, **config)
    if name == "Flux" and not config.get("global_modulation"):
        # InstantX's Union has 5 of Flux's 19 double blocks, and 10 of its 38 single ones.
        depths = {key: math.ceil(config[key] * 5 / 19) for key in ("depth", "depth_single_blocks")}
        return ControlNetFlux(latent_input=True, **config | depths)
    if name == "QwenImageTransformer2DModel":
        layers = math.ceil(config["num_layers"] / 12)  # InstantX's has 5 of 60.
        return QwenImageControlNetModel(**config | {"num_layers": layers})
    if name == "OpenAISignatureMMDITWrapper":
        return comfy.cldm.mmdit.ControlNet(num_blocks=math.ceil(config["depth"] / 2), **config)
    raise ValueError("--controlnet: use SD, SDXL, Flux 1, Qwen-Image or SD3")
