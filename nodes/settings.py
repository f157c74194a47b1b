"""The Set nodes. Each returns a clone of its model with one part of the plan changed."""

from typing import Any

from ..parallel_core.caching.decision import warn_of_unused
from ..parallel_core.plan import (
    CACHE_METHODS,
    MAX_INTERVAL,
    MAX_ORDER,
    MAX_THRESHOLD,
    PATCH_MODES,
    check_whole,
)
from ..parallel_core.runtime.devices import check_visible, parse_devices, visible_gpus
from .stock import as_remote

MAX_DEGREE = 16


def _whole(default: int, least: int, most: int, tooltip: str) -> tuple[str, dict[str, Any]]:
    return "INT", {"default": default, "min": least, "max": most, "tooltip": tooltip}


def _degree(tooltip: str, default: int = 2) -> tuple[str, dict[str, Any]]:
    return _whole(default, 1, MAX_DEGREE, tooltip)


MODEL_INPUT = {
    "model": (
        "MODEL",
        {"tooltip": "From Load Checkpoint, Load Diffusion Model or Distri Load Model."},
    )
}
PATCH_INPUTS = {
    "degree": _degree("Bands that the image is cut into, each with its own worker."),
    "mode": (
        list(PATCH_MODES),
        {
            "default": "displaced",
            "tooltip": "sync is exact. displaced is approximate: attention sees the other bands "
            "one step late. distrifusion waits for nothing, and strays the most.",
        },
    ),
    "warmup_steps": _whole(
        4, 0, 10000, "Exact steps after the first one. More keeps the picture closer to sync."
    ),
}


def check_degree(degree: int, name: str = "degree") -> int:
    # ComfyUI checks the range of a widget, but not of a linked input.
    return check_whole(name, degree, 1, MAX_DEGREE)


class _SetNode:
    CATEGORY = "Distri"
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "apply"


class DistriSetTPDegree(_SetNode):
    DESCRIPTION = (
        "Cuts the weights into shares, so that several cards hold a model that one cannot. Exact. "
        "It moves many bytes, and over PCIe can be slower than one card: if the model fits on "
        "each card, prefer CFG, sequence or patch parallel."
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        degree = _degree("Shares that the weights are cut into, each with its own worker.")
        return {"required": MODEL_INPUT | {"degree": degree}}

    def apply(self, model: Any, degree: int) -> tuple[Any]:
        return (as_remote(model).configured(tp=check_degree(degree)),)


class DistriSetPatchParallel(_SetNode):
    DESCRIPTION = "Cuts the image into horizontal bands, one for each worker (DistriFusion)."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": MODEL_INPUT | PATCH_INPUTS}

    def apply(self, model: Any, degree: int, mode: str, warmup_steps: int) -> tuple[Any]:
        plan = {"patch": check_degree(degree), "patch_mode": mode, "warmup_steps": warmup_steps}
        return (as_remote(model).configured(**plan),)


class DistriSetSequenceParallel(_SetNode):
    DESCRIPTION = (
        "Shares a transformer's tokens among the workers. Exact, and the best split for video. "
        "Every worker holds all the weights."
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        ulysses = _degree(
            "Workers that trade tokens for heads in attention. It uses your attention backend, "
            "and from three workers on moves fewer bytes than ring."
        )
        ring = _degree(
            "Workers that pass keys and values around while they attend, which hides a slow link "
            "better. The two degrees multiply.",
            default=1,
        )
        return {"required": MODEL_INPUT | {"ulysses_degree": ulysses, "ring_degree": ring}}

    def apply(self, model: Any, ulysses_degree: int, ring_degree: int) -> tuple[Any]:
        ulysses = check_degree(ulysses_degree, "ulysses_degree")
        ring = check_degree(ring_degree, "ring_degree")
        return (as_remote(model).configured(ulysses=ulysses, ring=ring),)


class DistriSetCFGParallel(_SetNode):
    DESCRIPTION = (
        "Runs the positive and the negative prompt on different workers, which doubles their "
        "number. Exact, with almost no traffic. It gains nothing at CFG 1."
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        enabled = ("BOOLEAN", {"default": True, "tooltip": "Off keeps both prompts together."})
        return {"required": MODEL_INPUT | {"enabled": enabled}}

    def apply(self, model: Any, enabled: bool) -> tuple[Any]:
        return (as_remote(model).configured(cfg=2 if enabled else 1),)


class DistriDevices(_SetNode):
    DESCRIPTION = "Chooses the workers' devices. Without it, ComfyUI's GPU comes first."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "auto, or one device for each worker, such as: cuda:1, cuda:2"
        devices = ("STRING", {"default": "auto", "tooltip": tooltip})
        return {"required": MODEL_INPUT | {"devices": devices}}

    def apply(self, model: Any, devices: str) -> tuple[Any]:
        listed = parse_devices(devices)
        check_visible(listed, visible_gpus())
        return (as_remote(model).with_settings(devices=listed),)


class DistriFeatureCache(_SetNode):
    DESCRIPTION = (
        "Skips the blocks of a transformer at some steps, and predicts what they would give. "
        "Approximate: it trades detail for speed, and harms runs of few steps."
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        method = (
            "teacache and first_block skip while the model changes little. taylorseer skips on a "
            "fixed schedule, and extrapolates."
        )
        threshold = (
            "For teacache and first_block: higher skips more. -1 is the method's own for this "
            "model, and 0 never skips."
        )
        limits = {"default": -1, "min": -1, "max": MAX_THRESHOLD, "step": 0.01}
        per_block = (
            "For taylorseer: predict every attention and MLP, as its paper does. That takes about "
            "a hundred times the memory, and skipped steps cost more."
        )
        return {
            "required": {
                **MODEL_INPUT,
                "method": (list(CACHE_METHODS), {"default": "teacache", "tooltip": method}),
                "threshold": ("FLOAT", limits | {"tooltip": threshold}),
                "interval": _whole(3, 1, MAX_INTERVAL, "taylorseer computes one step in so many."),
                "order": _whole(1, 0, MAX_ORDER, "For taylorseer: 0 reuses, 1 follows a line."),
            },
            "optional": {"per_block": ("BOOLEAN", {"default": False, "tooltip": per_block})},
        }

    def apply(self, model: Any, method: str, per_block: bool = False, **numbers: Any) -> tuple[Any]:
        fields = {f"cache_{name}": value for name, value in numbers.items()}
        model = as_remote(model).configured(cache=method, cache_per_block=per_block, **fields)
        warn_of_unused(model.settings.plan)
        return (model,)


class DistriOffload(_SetNode):
    DESCRIPTION = (
        "Fixes how much of the model stays on each card; the rest streams from RAM at every step. "
        "Exact. Without this node, as much stays as fits."
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        percent = _whole(50, 0, 100, "The share of the blocks that stays. 100 never streams.")
        return {"required": MODEL_INPUT | {"resident_percent": percent}}

    def apply(self, model: Any, resident_percent: int) -> tuple[Any]:
        check_whole("resident_percent", resident_percent, 0, 100)
        model = as_remote(model)
        fit = model.remote.fit(model.settings.plan)
        if resident_percent < 100 and not fit.streamable():
            raise ValueError(f"{fit.family} has no blocks that could stream. Bypass Set Offload.")
        return (model.with_settings(resident_percent=resident_percent),)
