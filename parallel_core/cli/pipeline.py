"""A diffusers pipeline for `generate`: found and checked in the parent, and run on each rank."""

import argparse
import importlib.util
import inspect
import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from packaging.version import Version  # It is installed with diffusers.
from PIL import Image, ImageOps

from ..library import parallelize
from ..plan import Plan
from . import output
from .options import parse_pixels, parse_value

_DENOISERS = ("transformer", "unet")
# The command sets these arguments of a pipeline itself.
_OURS = ("generator", "output_type", "return_dict", "image")
# A pipeline takes the number of pictures under one of these names.
_COUNTS = ("batch_size", "num_images_per_prompt", "num_videos_per_prompt")


@dataclass(frozen=True)
class PipelineFolder:
    """A pipeline on disk, with its `model_index.json` and its class. No weight has been read."""

    folder: Path
    index: dict[str, Any]
    kind: type[diffusers.DiffusionPipeline]

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.kind.__call__).parameters

    @property
    def is_video(self) -> bool:
        return "num_frames" in self.parameters

    def empty_denoiser(self) -> torch.nn.Module:
        """Build the denoiser on the meta device, to check a plan against it."""
        names = [name for name in self.index if name.startswith(_DENOISERS)]
        names = [name for name in names if self.index[name][1]]
        kind = getattr(diffusers, self.index[names[0]][1], None) if len(names) == 1 else None
        if kind is None or names[0] not in _DENOISERS:
            raise ValueError(
                f"{self.kind.__name__} must have one unet or transformer of diffusers' own. For "
                "any other, call parallelize in a script."
            )
        subfolder = self.folder / names[0]  # The oldest models have none.
        with torch.device("meta"):
            return kind.from_config(
                kind.load_config(subfolder if subfolder.is_dir() else self.folder)
            )

    def arguments_for(self, user: argparse.Namespace) -> dict[str, object]:
        """Return the arguments of the pipeline's call. Refuse an option that it would not use."""
        name, known = self.kind.__name__, self.parameters
        width, height, frames = parse_pixels(user.size) if user.size else (None, None, None)
        if frames and user.frames:
            raise ValueError("--size and --frames both give the frames. Use one of the two.")
        if user.fps and not self.is_video:
            raise ValueError(f"{name} makes no video. Leave --fps out.")
        # For each argument, this holds the option's name for messages, and the value.
        given: dict[str, tuple[str, object]] = {
            "prompt": ("the prompt", user.prompt),
            "negative_prompt": ("--negative-prompt", user.negative_prompt),
            "num_inference_steps": ("--steps", user.steps),
            "num_frames": ("--frames", user.frames or frames),
        }
        if user.pictures > 1:
            count = next((key for key in _COUNTS if key in known), _COUNTS[1])
            given[count] = ("--pictures", user.pictures)
        if user.image:
            _read_image(user.image, None)
            given["image"] = ("--image", [str(user.image), width and [width, height]])
        if "width" in known or not user.image:  # Otherwise the result has the image's size.
            given |= {"width": ("--size", width), "height": ("--size", height)}
        given = {key: pair for key, pair in given.items() if pair[1] is not None}
        for text in user.set:
            key, equals, value = text.partition("=")
            if not equals or key in (*_OURS, *_COUNTS, *given):
                raise ValueError(
                    f"--set {text}: write NAME=VALUE, for an argument that the command does not "
                    "set itself."
                )
            given[key] = (f"--set {text}", parse_value(value))
        for key, (option, _) in given.items():
            if key not in known:
                raise ValueError(f"{name} takes no {key}. Leave {option} out.")
        call = {key: value for key, (_, value) in given.items()}
        for key, option in (("prompt", "a prompt after the model"), ("image", "--image")):
            if key in known and key not in call:
                raise ValueError(f"{name} needs {option}.")
        guidance = next((key for key in ("true_cfg_scale", "guidance_scale") if key in known), None)
        if guidance and "negative_prompt" in call:
            scale = call.get(guidance, known[guidance].default)
            if isinstance(scale, int | float) and scale <= 1:
                raise ValueError(f"{name} would ignore --negative-prompt. Add --set {guidance}=4.")
        if "true_cfg_scale" in call and "negative_prompt" in known:
            call.setdefault("negative_prompt", "")  # Without one, the scale would be ignored.
        return call

    def dtype_for(self, asked: str | None, best_on_devices: str) -> str:
        """Pipelines that work on pixels hand them to numpy, which has no bfloat16."""
        if "vae" in self.index:
            return asked or best_on_devices
        if asked == "bfloat16":
            raise ValueError(f"{self.kind.__name__} cannot run in bfloat16. Leave --dtype out.")
        return asked or "float32"


def find(model: str, takes_image: bool) -> PipelineFolder:
    """Find the pipeline, and download it if need be, once for all ranks."""
    folder = Path(model)
    if not folder.exists():
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
            raise ValueError(f"{model} is no folder, and no name such as google/ddpm-cifar10-32.")
        try:
            folder = Path(diffusers.DiffusionPipeline.download(model))
        except Exception as error:  # The hub raises errors of many kinds.
            raise ValueError(f"{model} is no folder, and cannot be downloaded: {error}") from None
    try:
        index = json.loads((folder / "model_index.json").read_text(encoding="utf-8"))
        name = index["_class_name"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(
            f"{model} has no readable model_index.json. Name a pipeline in diffusers' format; a "
            "single checkpoint file is for ComfyUI."
        ) from None
    needs_text = any(row[:1] == ["transformers"] for row in index.values() if isinstance(row, list))
    if needs_text and not importlib.util.find_spec("transformers"):
        raise ValueError(f"{model} has a text encoder. Run: pip install transformers accelerate")
    kind = getattr(diffusers, str(name), None)
    if kind is None:
        raise ValueError(f"diffusers {diffusers.__version__} has no {name}. Upgrade it.")
    found = PipelineFolder(folder, index, kind)
    if takes_image and "image" not in found.parameters:
        return PipelineFolder(
            folder, index, getattr(diffusers, name.replace("Pipe", "Img2ImgPipe"), kind)
        )
    return found


def generate(
    device: str,
    *,
    folder: str,
    kind: str,
    dtype: str,
    plan: dict[str, Any],
    resident_percent: int,
    loras: list[tuple[str, float]],
    call: dict[str, Any],
    seed: int,
    path: str,
    fps: int,
) -> float:
    """Run the pipeline on this rank, and return its seconds. Rank 0 writes the result."""
    is_first = dist.get_rank() == 0
    diffusers.utils.logging.disable_progress_bar()  # This is the bar for loading.
    keyword = "dtype" if Version(diffusers.__version__) >= Version("0.43") else "torch_dtype"
    pipe = getattr(diffusers, kind).from_pretrained(folder, **{keyword: getattr(torch, dtype)})
    _load_loras(pipe, loras)
    denoiser = next(pipe.components[name] for name in _DENOISERS if name in pipe.components)
    parallelize(denoiser, Plan(**plan), resident_percent=resident_percent)
    pipe.to(device)
    pipe.set_progress_bar_config(disable=not is_first)
    if "image" in call:
        call["image"] = _read_image(*call["image"])
    if "vae" in pipe.components:
        is_video = "num_frames" in inspect.signature(pipe.__call__).parameters
        if is_video and hasattr(pipe.vae, "enable_tiling"):
            pipe.vae.enable_tiling()  # No GPU has the memory to decode a whole video at once.
        if not is_first:
            call["output_type"] = "latent"  # Only rank 0 decodes.
    started = time.perf_counter()
    call = {"output_type": "pil", "generator": torch.Generator().manual_seed(seed)} | call
    result = pipe(**call)
    seconds = time.perf_counter() - started
    if is_first:
        made = result.frames if hasattr(result, "frames") else [[image] for image in result.images]
        for file, frames in zip(output.numbered(Path(path), len(made)), made, strict=True):
            output.write(file, frames, fps)
    return seconds


def _load_loras(pipe: diffusers.DiffusionPipeline, loras: list[tuple[str, float]]) -> None:
    names = [f"lora{index}" for index in range(len(loras))]
    for name, (file, _) in zip(names, loras, strict=True):
        path = Path(file)
        pipe.load_lora_weights(str(path.parent), weight_name=path.name, adapter_name=name)
        # diffusers only logs it when no key matches.
        if not any(name in row for row in pipe.get_list_adapters().values()):
            raise ValueError(f"No weight of {path.name} fits this model. Use a LoRA made for it.")
    if loras:
        pipe.set_adapters(names, [weight for _, weight in loras])


def _read_image(path: str | Path, size: list[int] | None) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
    except OSError as error:
        raise ValueError(f"--image {path} cannot be read: {error}") from None
    return ImageOps.fit(image, (size[0], size[1])) if size else image
