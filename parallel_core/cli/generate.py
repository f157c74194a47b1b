"""Make a picture or a video with a diffusers model, on several workers."""

import argparse
import importlib.util
import random
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine.model_plan import ModelPlan
from ..extras import require_diffusers
from ..plan import Plan, check_whole, describe, is_exact
from . import options, output
from .launcher import run_on_ranks
from .options import positive

if TYPE_CHECKING:
    from diffusers import ModelMixin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on Hugging Face, or a folder with model_index.json")
    add("prompt", nargs="?", help="leave it out for a model that takes none")
    add("--plan", help="such as ulysses=2 or tp=2,cfg=2 (default: an exact one for all devices)")
    add("-o", "--output", type=Path, help="default: distri.png, or distri.webp for a video")
    add("--negative-prompt", metavar="TEXT")
    add("--steps", type=positive)
    add("--size", help="pixels, as 1024 or 1216x832")
    add("--frames", type=positive)
    add("--pictures", type=positive, default=1, metavar="N",
        help="so many pictures or videos at once, in files that are numbered")  # fmt: skip
    add("--fps", type=positive, help="of a video (default: 15)")
    add("--seed", type=int, help="default: a random one, which is printed")
    add("--image", type=Path, help="to start from, for image to image or image to video")
    add("--lora", action="append", default=[], metavar="FILE[:WEIGHT]", help="may be repeated")
    add("--resident", type=int, default=100, metavar="PERCENT",
        help="offload: keep this share of the denoiser's blocks on each device")  # fmt: skip
    add("--set", action="append", default=[], metavar="NAME=VALUE",
        help="any other argument of the pipeline, such as guidance_scale=5")  # fmt: skip
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: 16 bits on a GPU")
    options.add_devices(parser)


def run(arguments: argparse.Namespace) -> int:
    offered = options.offered_devices(arguments.devices)
    plan = options.parse_plan(arguments.plan) if arguments.plan else None
    options.devices_for(plan or Plan(), offered)
    check_whole("--resident", arguments.resident, 0, 100)
    seed = random.randrange(2**32) if arguments.seed is None else arguments.seed
    check_whole("--seed", seed, 0, 2**63 - 1)
    loras = [_parse_lora(text) for text in arguments.lora]

    require_diffusers("distri generate")
    from . import pipeline  # It imports diffusers, which takes seconds.

    found = pipeline.find(arguments.model, takes_image=arguments.image is not None)
    call = found.arguments_for(arguments)
    path = arguments.output or Path("distri.webp" if found.is_video else "distri.png")
    for file in output.numbered(path, arguments.pictures):
        output.check(file, found.is_video)
    if loras and not hasattr(found.kind, "load_lora_weights"):
        raise ValueError(f"{found.kind.__name__} takes no LoRA. Leave --lora out.")
    denoiser = found.empty_denoiser()
    plan = plan or _default_plan(denoiser, len(offered), arguments.pictures)
    ModelPlan(denoiser, plan)  # This raises if the model cannot run the plan.
    devices = options.devices_for(plan, offered)
    # All ranks compute in one dtype, which is bfloat16 only if every device is good at that.
    others = [name for name in map(options.dtype_for, devices) if name != "bfloat16"]
    dtype = found.dtype_for(arguments.dtype, others[0] if others else "bfloat16")

    kind = "exact" if is_exact(plan) else "approximate"
    print(f"{describe(plan)}, {kind}, on {', '.join(devices)}; seed {seed}", flush=True)
    seconds = run_on_ranks(
        pipeline.generate,
        devices,
        folder=str(found.folder),
        kind=found.kind.__name__,
        dtype=dtype,
        plan=vars(plan),
        resident_percent=arguments.resident,
        loras=loras,
        call=call,
        seed=seed,
        path=str(path),
        fps=arguments.fps or 15,
    )
    written = ", ".join(map(str, output.numbered(path, arguments.pictures)))
    print(f"Wrote {written}, made in {seconds:.1f} s")
    return 0


def _parse_lora(text: str) -> tuple[str, float]:
    name, _, weight = text.rpartition(":")
    value = options.parse_value(weight)
    if not name or isinstance(value, bool) or not isinstance(value, int | float):
        # No weight is given. If there is a colon, it is a Windows drive's.
        name, value = text, 1.0
    if not Path(name).is_file():
        raise ValueError(f"--lora {text}: there is no file {name}.")
    if not importlib.util.find_spec("peft"):
        raise ValueError("--lora needs PEFT. Run: pip install peft")
    return str(Path(name).absolute()), value


def _default_plan(denoiser: "ModelMixin", devices: int, pictures: int = 1) -> Plan:
    """Return an exact plan that uses as many of the devices as the model allows."""
    model_plan = ModelPlan(denoiser, Plan())
    if pictures % devices == 0 and model_plan.policy:  # A model without one may mix its samples.
        return Plan(batch=devices)
    if model_plan.policy and model_plan.policy.stacks:
        return Plan(ulysses=devices)
    if model_plan.policy and model_plan.policy.banding:
        cfg = 2 if devices % 2 == 0 and "Condition" in model_plan.family else 1
        bands = devices // cfg
        rows = denoiser.config.sample_size  # The model was trained on latents of this height.
        if isinstance(rows, int):
            bands = min(bands, rows >> model_plan.policy.banding.halvings(denoiser))
        return Plan(cfg=cfg, patch=max(bands, 1), patch_mode="sync")
    return Plan(cfg=min(devices, 2))
