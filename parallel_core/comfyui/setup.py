"""Makes ComfyUI in a worker compute as it does in the host."""

import sys
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from ..overrides import Overrides

if TYPE_CHECKING:
    from comfy.model_base import BaseModel

Flags = Mapping[str, object]  # These are ComfyUI's parsed command-line arguments.

_ATTENTION_FLAGS = "use_*_attention"
_PLAIN_ATTENTION = ("use_split_cross_attention", "use_quad_cross_attention")
# Workers take the flags that decide precision, kernels and how files are read.
# They are patterns, since ComfyUI adds a flag for each new kernel and dtype.
_FLAGS = (
    *(_ATTENTION_FLAGS, "*_upcast_attention", "disable_xformers", "*able_*_backend"),
    *("force_fp32", "force_fp16", "fp*_unet", "bf16_unet", "supports_fp8_compute"),
    *("force_channels_last", "deterministic", "disable_cuda_graphs"),
    *("disable_mmap", "mmap_torch_files", "disable_pinned_memory"),
)


class HostDescription(TypedDict):
    """What a worker needs to import the host's ComfyUI and configure it alike."""

    root: str
    flags: dict[str, Any]
    fast: list[str]


def describe_host() -> HostDescription:
    """In the host, return the arguments of `imitate_host` as plain data."""
    import comfy.cli_args

    args = comfy.cli_args.args
    return {
        "root": str(Path(comfy.cli_args.__file__).parents[1]),
        "flags": _for_workers(vars(args)),
        # Some packs add plain strings to this set, which ComfyUI never finds there.
        "fast": sorted(f.value for f in comfy.cli_args.PerformanceFeature if f in args.fast),
    }


def imitate_host(device: torch.device, root: str, flags: Flags, fast: list[str]) -> None:
    """Call this before anything else imports `comfy`, which reads its flags at import."""
    sys.path.insert(0, root)
    import comfy.cli_args

    vars(comfy.cli_args.args).update(
        _for_workers(flags),
        fast=set(map(comfy.cli_args.PerformanceFeature, fast)),
        cpu=device.type == "cpu",
    )
    import comfy.sd  # This import is slow, so it belongs to the start that shows a progress bar.

    # ComfyUI's main.py applies --fast autotune by this function, and workers never run main.py.
    if set_cudnn_benchmark := getattr(comfy.model_management, "set_cudnn_benchmark", None):
        set_cudnn_benchmark()


def _for_workers(flags: Flags) -> dict[str, object]:
    names = (name for name in flags if any(fnmatchcase(name, pattern) for pattern in _FLAGS))
    return {name: flags[name] for name in names}


def compute_dtype(base_model: "BaseModel") -> torch.dtype:
    return base_model.manual_cast_dtype or base_model.get_dtype()


def cast_at_use(base_model: "BaseModel", force: bool = False) -> None:
    """Have each layer cast its weights to its input's dtype, which a node has chosen.

    With `force` a quantised layer does so too, where it would use a kernel for its format.
    """
    for layer in base_model.modules():
        if hasattr(layer, "comfy_cast_weights"):
            vars(layer).update(comfy_cast_weights=True, comfy_force_cast_weights=force)


def for_the_cpu(flags: Flags) -> dict[str, object]:
    """Prefer torch's attention. ComfyUI's default on a CPU takes over twice as long."""
    is_chosen = any(flags.get(name) for name in _PLAIN_ATTENTION)
    return dict(flags) if is_chosen else {**flags, "use_pytorch_cross_attention": True}


def quantises_attention(flags: Flags) -> bool:
    """Whether the user has chosen SageAttention, or another kernel that is not known as exact."""
    chosen = {
        name for name, value in flags.items() if value and fnmatchcase(name, _ATTENTION_FLAGS)
    }
    return bool(chosen - {*_PLAIN_ATTENTION, "use_pytorch_cross_attention", "use_flash_attention"})


def obstacle_to_graphs() -> str | None:
    """Return the reason for which ComfyUI's flags rule CUDA graphs out, if there is one."""
    import comfy.cli_args

    # SageAttention launches on CUDA's default stream, so a graph would leave it out.
    if comfy.cli_args.args.use_sage_attention:
        return "SageAttention's kernels cannot be captured"
    if getattr(comfy.cli_args.args, "disable_cuda_graphs", False):
        return "ComfyUI was started with --disable-cuda-graphs"
    return None


def route_attention(choose: Callable[..., torch.Tensor]) -> Overrides:
    """Send ComfyUI's calls of torch's attention to `choose(stock, ...)`.

    Sage, flash, xformers and the split kernels do not pass here, so a user's choice stands.
    """
    import comfy.cli_args
    import comfy.ops

    overrides = Overrides()
    if not comfy.cli_args.args.deterministic:  # A choice by timing can differ between starts.
        routed = partial(choose, comfy.ops.scaled_dot_product_attention)
        overrides.set(comfy.ops, "scaled_dot_product_attention", routed)
    return overrides
