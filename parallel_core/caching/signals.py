"""What TeaCache watches, and the published fits from its change to that of the model's output.

The method and the coefficients are TeaCache's (Liu et al., CVPR 2025). Those for Kontext, and the
thresholds for Kontext and Wan, are from the ComfyUI-TeaCache pack.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ..nested import Inputs


@dataclass(frozen=True)
class Curve:
    name: str
    coefficients: tuple[float, ...]  # from the highest power down
    threshold: float
    first_steps: int = 1  # that are always computed

    def __call__(self, change: float) -> float:
        return reduce(lambda total, coefficient: total * change + coefficient, self.coefficients)


@dataclass(frozen=True)
class Signal:
    layer: str  # a path in the model: the first block's layer that reads the modulated image
    curve: Callable[[Any, Inputs], Curve] = lambda model, inputs: PLAIN
    is_output: bool = False  # for a layer before the blocks, whose output is watched


PLAIN: Curve = Curve("the plain signal", (1, 0), 0.2)
PLAIN_TIME = Curve("the plain signal", (1, 0), 0.08, 5)  # a time embedding moves less

# fmt: off
FLUX = Curve(
    "the fit for Flux dev",
    (498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861), 0.25,
)
KONTEXT = Curve(
    "the fit for Flux Kontext",
    (-1046.55119, 312.563399, -16.9500694, 0.410995971, 0.0374537863), 0.22, 5,
)
HUNYUAN = Curve(
    "the fit for HunyuanVideo",
    (733.226126, -401.131952, 67.5869174, -3.149878, 0.0961237896), 0.1,
)
# Wan's are the "retention" fits, on the projection of the time embedding.
WAN_1B = Curve(
    "the fit for Wan 2.1 1.3B",
    (-52186.2437, 9230.41404, -528.275948, 13.6987616, -0.0499875664), 0.15, 5,
)
WAN_14B = Curve(
    "the fit for Wan 2.1 14B",
    (-303318.725, 49053.7029, -2655.30556, 58.7365115, -0.315583525), 0.2, 5,
)
WAN_IMAGE_480P = Curve(
    "the fit for Wan 2.1 image-to-video 480p",
    (257151.496, -35422.9917, 1402.86849, -13.5890334, 0.132517977), 0.3, 5,
)
WAN_IMAGE_720P = Curve(
    "the fit for Wan 2.1 image-to-video 720p",
    (8107.0546, 2133.93892, -372.934672, 16.6203073, -0.0417769401), 0.3, 5,
)
# fmt: on


def flux_curve(model: Any, inputs: Inputs) -> Curve:
    if model.params.global_modulation:  # Flux 2
        return PLAIN
    return KONTEXT if inputs.get("ref_latents") else FLUX


def hunyuan_curve(model: Any, inputs: Inputs) -> Curve:
    return HUNYUAN if list(model.patch_size) == [1, 2, 2] else PLAIN  # 1.5 and Image have others


def wan_curve(model: Any, inputs: Inputs) -> Curve:
    if model.model_type == "i2v" and model.dim == 5120:
        # The two files have one architecture, so the size of the video must tell them apart.
        height, width = inputs["x"].shape[-2:]
        return WAN_IMAGE_720P if height * width > 10_000 else WAN_IMAGE_480P
    return {1536: WAN_1B, 5120: WAN_14B}.get(model.dim, PLAIN_TIME)
