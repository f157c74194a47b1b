"""A UNet's speed-up with one ControlNet, beside its speed-up without."""

import statistics

import comfy.cldm.cldm
import comfy.controlnet
import comfy.ops
import torch
from comfy.model_patcher import ModelPatcher

import random_models
from parallel_core import Plan
from parallel_core.comfyui.source import Source
from steps import remote_model, step_seconds
from workload import Case


def compare(stock: ModelPatcher, source: Source, case: Case, plan: Plan, repeats: int) -> None:
    if not case.family.is_unet:
        raise ValueError("--controlnet: use an SD or SDXL model")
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
    config = model.model_config.unet_config | {"hint_channels": 3, "dtype": model.get_dtype()}
    operations = comfy.ops.pick_operations(model.get_dtype(), model.manual_cast_dtype)
    network = comfy.cldm.cldm.ControlNet(**config | {"operations": operations}).eval()
    network.load_state_dict(random_models.random_weights(network.state_dict()))
    controlnet = comfy.controlnet.ControlNet(
        network, load_device=stock.load_device, manual_cast_dtype=model.manual_cast_dtype
    )
    return controlnet.set_cond_hint(torch.rand(1, 3, *(8 * side for side in case.size)), 0.7)
