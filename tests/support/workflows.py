"""Describes workflows on small models, and the nodes that split them."""

from dataclasses import dataclass, replace

_IMAGE, _VIDEO = (1, 16, 10, 6), (1, 16, 3, 6, 4)
SHAPES = {
    "sd15-small": (1, 4, 35, 5),
    "sdxl-small": (1, 4, 19, 5),
    # Stock PixArt needs height and width to add up to more than 65.
    **dict.fromkeys(["pixart-alpha-small", "pixart-sigma-small"], (1, 4, 64, 2)),
    **dict.fromkeys(["sd3-small", "sd35-small", "flux-small", "flux2-small"], _IMAGE),
    **dict.fromkeys(["hunyuan-small", "hunyuan-i2v-small", "wan-small", "wan-i2v-small"], _VIDEO),
    **dict.fromkeys(["wan22-small", "hunyuan15-small"], _VIDEO),
    **dict.fromkeys(["qwen-small", "lumina-small", "zimage-small"], _IMAGE),
    **dict.fromkeys(
        ["krea2-small", "chroma-small", "anima-small", "cosmos-predict2-small"], _IMAGE
    ),
    **dict.fromkeys(["wan-vace-small", "wan-camera-small", "wan-s2v-small"], _VIDEO),
    **dict.fromkeys(["wan-scail-small", "wan-scail2-small", "wan-animate-small"], _VIDEO),
}
# Each of these videos has 45 tokens. The audio's shape is in `families.py`.
AV_SHAPES = {
    "minimax-small": (1, 24, 3, 9, 6),
    **dict.fromkeys(["ltxv-small", "ltx20-small", "ltx23-small"], (1, 128, 3, 5, 3)),
}
# The files of these families take 0.8 to 1.8 GB.
LARGE = ("qwen-small", "lumina-small", "zimage-small", "chroma-small")


def unchanged(graph, value):
    return value


@dataclass(frozen=True)
class Workflow:
    """Describes a workflow but for its loader and its split. `Server.graph` builds it."""

    family: str = "sd15-small"
    # This names another file of that family, in place of the usual one.
    file: str = ""
    weight_dtype: str = "default"
    # This height is odd at every level of a UNet, and uneven on any number of ranks.
    shape: tuple = (1, 4, 35, 5)
    lora: float | None = None
    positive_tokens: int = 77
    negative_tokens: int = 77
    # These (name, value) pairs replace KSampler's inputs.
    sampler: tuple = ()
    # Each of these four takes the graph and a link, adds nodes, and returns the new link.
    model: object = unchanged
    positive: object = unchanged
    negative: object = unchanged
    latent: object = unchanged
    # For a family with audio, `latent` gets the video alone, and this the audio.
    audio: object = unchanged
    # This takes the graph and KSampler's inputs, and adds a sampler in place of KSampler.
    custom: object = None

    def but(self, **changes):
        return replace(self, **changes)


def workflow_of(family, **changes):
    return Workflow(family, **{"shape": (SHAPES | AV_SHAPES).get(family, _IMAGE)} | changes)


def patch(degree, mode="sync", warmup=4):
    return ("DistriSetPatchParallel", {"degree": degree, "mode": mode, "warmup_steps": warmup})


def batch(degree):
    return ("DistriSetBatchParallel", {"degree": degree})


def tp(degree, **optional):
    return ("DistriSetTPDegree", {"degree": degree, **optional})


def sequence(ulysses=1, ring=1, **optional):
    degrees = {"ulysses_degree": ulysses, "ring_degree": ring}
    return ("DistriSetSequenceParallel", degrees | optional)


def patch_sampler(degree, mode="sync", warmup=4):
    return ("DistriPatchParallelSampler", patch(degree, mode, warmup)[1])


def cache(method, threshold=-1, interval=3, order=1, **optional):
    numbers = {"threshold": threshold, "interval": interval, "order": order}
    return ("DistriFeatureCache", {"method": method, **numbers, **optional})


def offload(percent):
    return ("DistriOffload", {"resident_percent": percent})


def devices(text, **optional):
    return ("DistriDevices", {"devices": text, **optional})


def auto(approximate=False):
    return ("DistriAutoParallel", {"allow_approximate": approximate})


CFG = ("DistriSetCFGParallel", {"enabled": True})
# These three are no nodes. Among the nodes of a split, they tell `Server.graph` how to build it.
STOCK = ("the stock loader, where ComfyUI tells its file", {})
FALLS_BACK = ("Auto may leave the run to ComfyUI", {})
LAST = ("our nodes come after the workflow's", {})
