"""What first_step.py adds to its servers: a stand-in text encoder, and a clock in KSampler."""

import sys
import time
from unittest import mock

import torch
from comfy.model_patcher import ModelPatcher

_KSAMPLER = sys.modules["nodes"].KSampler  # This is ComfyUI's nodes.py.
_sample = _KSAMPLER.sample
# These are the seconds from the start of the last sampler node to that of each denoiser call.
_delays: list[float] = []


def _timed_sample(node: object, model: ModelPatcher, **inputs: object) -> object:
    started, denoiser = time.perf_counter(), type(model.model.diffusion_model)
    forward = denoiser.forward
    _delays.clear()

    def timed_forward(*args: object, **kwargs: object) -> object:
        began = time.perf_counter()
        output = forward(*args, **kwargs)
        if hasattr(model, "remote"):
            # The worker's own time is taken from the reply's, so the way back counts against us.
            began = time.perf_counter() - model.remote.host.session.worker_seconds
        _delays.append(began - started)
        return output

    # The class is patched, since a model whose own layers were altered is refused.
    with mock.patch.object(denoiser, "forward", timed_forward):
        return _sample(node, model, **inputs)


class StandInEncoder:
    """Stands in for a text encoder on a GPU: it runs after the loader, and leaves the CPU free."""

    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "encode"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        sizes = dict.fromkeys(("tokens", "width", "pooled"), ("INT",))
        return {"required": {"after": ("MODEL",), "seconds": ("FLOAT",), **sizes}}

    def encode(
        self, after: object, seconds: float, tokens: int, width: int, pooled: int
    ) -> tuple[object]:
        time.sleep(seconds)
        extras = {"pooled_output": torch.randn(1, pooled)} if pooled else {}
        return ([[torch.randn(1, tokens, width), extras]],)


class FirstStepDelay:
    RETURN_TYPES = ()
    OUTPUT_NODE = True
    FUNCTION = "report"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        return {"required": {"samples": ("LATENT",)}}

    def report(self, samples: object) -> dict[str, object]:
        return {"ui": {"delay": _delays[:1]}}


_KSAMPLER.sample = _timed_sample
NODE_CLASS_MAPPINGS = {node.__name__: node for node in (StandInEncoder, FirstStepDelay)}
