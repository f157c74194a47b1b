"""Patch-Parallel Sampler: Set Patch Parallel and the stock KSampler in one node."""

from typing import Any

from comfy.model_patcher import ModelPatcher
from nodes import KSampler  # This is ComfyUI's own nodes.py.

from .inputs import COMPRESSION_INPUT, MODEL_INPUT, NODE_ID, PATCH_INPUTS
from .remote_model.comfy_types import Latent
from .set_nodes import DistriSetPatchParallel

# These are listed so that an input that ComfyUI adds to KSampler cannot shift ours in a saved
# workflow.
_KSAMPLER_INPUTS = (
    *("seed", "steps", "cfg", "sampler_name", "scheduler"),
    *("positive", "negative", "latent_image", "denoise"),
)


class DistriPatchParallelSampler:
    CATEGORY = "Distri"
    DESCRIPTION = "KSampler with the image cut into horizontal bands, one for each worker."
    RETURN_TYPES = ("LATENT",)
    FUNCTION = "sample"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        stock = KSampler.INPUT_TYPES()["required"]
        sampling = {name: stock[name] for name in _KSAMPLER_INPUTS}
        required = MODEL_INPUT | sampling | PATCH_INPUTS
        return {"required": required, "optional": dict(COMPRESSION_INPUT), **NODE_ID}

    def sample(
        self,
        model: ModelPatcher,
        degree: int,
        mode: str,
        warmup_steps: int,
        compression: str = "none",
        **sampling: Any,
    ) -> tuple[Latent]:
        patch = {"degree": degree, "mode": mode, "warmup_steps": warmup_steps}
        (model,) = DistriSetPatchParallel("Patch-Parallel Sampler").run(
            sampling.pop("node_id", None), model=model, compression=compression, **patch
        )
        return KSampler().sample(model, **sampling)
