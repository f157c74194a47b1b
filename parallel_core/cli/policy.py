"""Prints the policy that inference finds for one of ComfyUI's models, for `doctor --policy`."""

from pathlib import Path

from ..inference.printing import source_of
from ..policies.inferred import InferredPolicy
from .comfyui import import_comfyui


def policy_source(file: Path, comfyui: Path | None) -> str:
    """`file` is a model's file, or the JSON that a run of the model has left in the user folder."""
    if not file.is_file():
        raise ValueError(f"There is no file {file}. Give the path of a model's file.")
    if file.suffix != ".json":
        return source_of(_inferred_from_model(file, comfyui))
    try:
        return source_of(InferredPolicy.from_json(file.read_text(encoding="utf-8")))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{file.name} holds no inferred policy. Give a file from user/distri/inferred."
        ) from error


def _inferred_from_model(file: Path, comfyui: Path | None) -> InferredPolicy:
    if comfyui is None:
        raise ValueError("Only ComfyUI can build that model. Name its folder with --comfyui.")
    import_comfyui(comfyui)
    from ..comfyui.inference import infer_for
    from ..comfyui.loader import load
    from ..comfyui.made_up_call import made_up_call
    from ..comfyui.source import Source

    # ComfyUI's loader of diffusion models also takes the denoiser out of a checkpoint.
    patcher = load(Source("diffusion_models", str(file))).patcher
    denoiser = patcher.model.diffusion_model
    if (inputs := made_up_call(patcher.model)) is None:
        name = type(denoiser).__name__
        raise ValueError(
            f"{name} does not run on a plain prompt. Queue its workflow once with Distri Auto "
            f"Parallel, and give --policy the file user/distri/inferred/{name}.json."
        )
    return infer_for(denoiser, inputs)
