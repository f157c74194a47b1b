"""What first_step.py adds to its servers: a stand-in text encoder, and a clock in KSampler."""

import sys
import time
from typing import Any
from unittest import mock

import torch

_KSAMPLER = sys.modules["nodes"].KSampler  # ComfyUI's own
_sample = _KSAMPLER.sample
_delays: list[float] = []  # from the start of the last sampler node to that of each denoiser call


def _timed_sample(node: Any, model: Any, **inputs: Any) -> Any:
    started, denoiser = time.perf_counter(), type(model.model.diffusion_model)
    forward = denoiser.forward
    _delays.clear()

    def timed_forward(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        output = forward(*args, **kwargs)
        if hasattr(model, "remote"):
            # Back from the answer, by the worker's own clock. So the way back counts against us.
            began = time.perf_counter() - model.remote.host.session.worker_seconds
        _delays.append(began - started)
        return output

    # On the class, since a model whose own layers were altered is refused.
    with mock.patch.object(denoiser, "forward", timed_forward):
        return _sample(node, model, **inputs)


class StandInEncoder:
    """It follows the loader, as a checkpoint's does, and leaves the CPU free, as one on a GPU."""

    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "encode"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        sizes = dict.fromkeys(("tokens", "width", "pooled"), ("INT",))
        return {"required": {"after": ("MODEL",), "seconds": ("FLOAT",), **sizes}}

    def encode(self, after: Any, seconds: float, tokens: int, width: int, pooled: int) -> Any:
        time.sleep(seconds)
        extras = {"pooled_output": torch.randn(1, pooled)} if pooled else {}
        return ([[torch.randn(1, tokens, width), extras]],)


class FirstStepDelay:
    RETURN_TYPES = ()
    OUTPUT_NODE = True
    FUNCTION = "report"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"samples": ("LATENT",)}}

    def report(self, samples: Any) -> dict[str, Any]:
        return {"ui": {"delay": _delays[:1]}}


_KSAMPLER.sample = _timed_sample
NODE_CLASS_MAPPINGS = {node.__name__: node for node in (StandInEncoder, FirstStepDelay)}
