"""The Set nodes. Each returns a clone of its model with one part of the plan changed."""

from collections.abc import Callable
from typing import ClassVar

from comfy.model_patcher import ModelPatcher

from ..parallel_core.caching.decision import warn_of_unused
from ..parallel_core.hardware.selection import (
    check_visible,
    parse_devices,
    parse_shares,
    visible_gpus,
)
from ..parallel_core.plan import (
    CACHE_METHODS,
    COMPRESSIONS,
    MAX_INTERVAL,
    MAX_MICRO_BATCHES,
    MAX_ORDER,
    MAX_THRESHOLD,
    PATCH_MODES,
    check_compression,
    check_whole,
    compression_of,
)
from .prestart import Prompt, start_workers
from .remote_model.adopt import as_remote
from .remote_model.host import current_host
from .remote_model.patcher import RemotePatcher

MAX_DEGREE = 16
# A node needs its own id to have the page show the plan on it.
NODE_ID = {"hidden": {"node_id": "UNIQUE_ID"}}
# ComfyUI describes an input by its type or its list of choices, and its widget's options.
InputSpec = tuple[str | list[str], dict[str, object]]


def _integer(default: int, lowest: int, highest: int, tooltip: str) -> InputSpec:
    return "INT", {"default": default, "min": lowest, "max": highest, "tooltip": tooltip}


def _switch(default: bool, tooltip: str) -> InputSpec:
    return "BOOLEAN", {"default": default, "tooltip": tooltip}


def _text(tooltip: str) -> InputSpec:
    return "STRING", {"default": "auto", "tooltip": tooltip}


def degree_input(tooltip: str, default: int = 2) -> InputSpec:
    return _integer(default, 1, MAX_DEGREE, tooltip)


MODEL_INPUT: dict[str, InputSpec] = {
    "model": (
        "MODEL",
        {"tooltip": "From Load Checkpoint, Load Diffusion Model or Distri Load Model."},
    )
}
PATCH_INPUTS: dict[str, InputSpec] = {
    "degree": degree_input("Bands that the image is cut into, each with its own worker."),
    "mode": (
        list(PATCH_MODES),
        {
            "default": "displaced",
            "tooltip": "sync is exact. displaced is approximate: attention sees the other bands "
            "one step late. distrifusion waits for nothing, and strays the most.",
        },
    ),
    "warmup_steps": _integer(
        4, 0, 10000, "Exact steps after the first one. More keeps the picture closer to sync."
    ),
}


COMPRESSION_INPUT: dict[str, InputSpec] = {
    "compression": (
        list(COMPRESSIONS),
        {
            "default": "none",
            "tooltip": "Approximate, for slow links: attention's data travels between the workers "
            "in fewer bits. 8bit halves it, and 4bit leaves a quarter. residual sends its change "
            "since the last step, in a seventh, and takes much memory.",
        },
    )
}
_CODEC_INPUTS = {
    "eight_bit": _switch(False, "Approximate: the same as compression 8bit."),
    **COMPRESSION_INPUT,
}


def _with_unused(model: RemotePatcher, option: str, advice: str) -> RemotePatcher:
    """Have each run warn of `option`. The node itself runs only once, as ComfyUI caches it."""
    warning = f"At degree 1 nothing travels, so {option} has no effect. {advice}"
    return model.with_settings(warnings=(*model.settings.warnings, warning))


def _compressed(
    model: RemotePatcher, degree: int, compression: str, eight_bit: bool
) -> RemotePatcher:
    """Set the codec of a node that has just set a split of the tokens to `degree`."""
    compression = check_compression(compression, eight_bit)
    if degree > 1:
        return model.configured(compression=compression)
    if compression != "none":
        model = _with_unused(
            model,
            "eight_bit" if eight_bit else f"compression {compression}",
            "It acts only on patch or sequence parallel over two or more cards, and not on CFG, "
            "batch or tensor parallel",
        )
    # Another node's codec holds as long as its split does. Auto would otherwise inherit it.
    return model.configured(compression=compression_of(model.settings.plan))


_MICRO_BATCHES_INPUT = {
    "micro_batches": _integer(
        0,
        0,
        MAX_MICRO_BATCHES,
        "Exact, for slow links: a worker cuts its tokens into so many parts, and computes one "
        "while another's data travels. 0 lets the planner choose, and 1 turns it off.",
    )
}


def _with_micro_batches(model: RemotePatcher, degree: int, count: int) -> RemotePatcher:
    """Set the micro-batches of a node that has just set a split to `degree`.

    Sequence and tensor parallel have one number between them, so 0 leaves the other node's alone.
    """
    check_whole("micro_batches", count, 0, MAX_MICRO_BATCHES)
    if degree == 1 and count > 1:
        model = _with_unused(model, "micro_batches", "Raise that node's degree, or bypass it")
    if degree == 1 or (count == 0 and model.settings.micro_batches):
        return model
    return model.configured(micro_batches=count or 1).with_settings(micro_batches=count)


def check_degree(degree: int, name: str = "degree") -> int:
    # ComfyUI checks the range of a widget, but not of a linked input.
    return check_whole(name, degree, 1, MAX_DEGREE)


def _remote(model: ModelPatcher) -> RemotePatcher:
    return as_remote(model, current_host())


class _SetNode:
    """The common part of the Set nodes. A subclass lists its inputs and defines `apply`."""

    CATEGORY = "Distri"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("Works with the stock samplers, LoRA loaders and other Set nodes.",)
    FUNCTION = "execute"
    REQUIRED: ClassVar[dict[str, InputSpec]]  # The model is added to these.
    OPTIONAL: ClassVar[dict[str, InputSpec]] = {}
    # This maps a degree of the plan to its widget, so that workers can start before the node runs.
    DEGREE_WIDGETS: ClassVar[dict[str, str]] = {}
    apply: Callable[..., tuple[RemotePatcher]]

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        optional = {"optional": dict(cls.OPTIONAL)} if cls.OPTIONAL else {}
        kind, options = MODEL_INPUT["model"]
        required = {"model": (kind, {**options, "lazy": True}), **cls.REQUIRED}
        return {
            "required": required,
            **optional,
            "hidden": {**NODE_ID["hidden"], "prompt": "PROMPT"},
        }

    # ComfyUI turns to a coroutine with a lazy input ahead of loaders and text encoders. So it calls
    # `check_lazy_status` first, and the workers start while those nodes run.
    async def execute(
        self, prompt: Prompt | None = None, node_id: str | None = None, **inputs: object
    ) -> tuple[RemotePatcher]:
        return self.run(node_id, **inputs)

    def check_lazy_status(
        self, prompt: Prompt | None = None, node_id: str | None = None, **_: object
    ) -> list[str]:
        widgets = {node.__name__: node.DEGREE_WIDGETS for node in SET_NODES}
        start_workers(current_host(), prompt or {}, node_id, widgets)
        return ["model"]

    def run(self, node_id: str | None = None, **inputs: object) -> tuple[RemotePatcher]:
        with current_host().session.status.noting_errors():
            (model,) = self.apply(**inputs)
        return (model.with_settings(node_ids=(*model.settings.node_ids, node_id)),)


class DistriAutoParallel(_SetNode):
    DESCRIPTION = (
        "Measures your cards and their links once, and then picks the fastest split that fits, "
        "for each model, size and CFG. It uses fewer cards when that is faster. The Distri panel "
        "and the log give its choice and the reason."
    )
    REQUIRED: ClassVar = {
        "allow_approximate": _switch(
            False,
            "On a slow link, also consider compression, and then patch parallel's approximate "
            "modes. Off gives the stock picture.",
        )
    }

    def apply(self, model: ModelPatcher, allow_approximate: bool) -> tuple[RemotePatcher]:
        return (_remote(model).with_settings(auto=True, allow_approximate=allow_approximate),)


class DistriSetTPDegree(_SetNode):
    DESCRIPTION = (
        "Cuts the weights into shares, so that several cards hold a model that one cannot. Exact. "
        "It moves many bytes, and over PCIe can be slower than one card: if the model fits on "
        "each card, prefer sequence or patch parallel."
    )
    REQUIRED: ClassVar = {
        "degree": degree_input("Shares that the weights are cut into, each with its own worker.")
    }
    OPTIONAL = _MICRO_BATCHES_INPUT
    DEGREE_WIDGETS: ClassVar = {"tp": "degree"}

    def apply(
        self, model: ModelPatcher, degree: int, micro_batches: int = 0
    ) -> tuple[RemotePatcher]:
        model = _remote(model).configured(tp=check_degree(degree))
        return (_with_micro_batches(model, degree, micro_batches),)


class DistriSetPatchParallel(_SetNode):
    DESCRIPTION = "Cuts the image into horizontal bands, one for each worker (DistriFusion)."
    REQUIRED = PATCH_INPUTS
    OPTIONAL = _CODEC_INPUTS
    DEGREE_WIDGETS: ClassVar = {"patch": "degree"}

    def apply(
        self,
        model: ModelPatcher,
        degree: int,
        mode: str,
        warmup_steps: int,
        eight_bit: bool = False,
        compression: str = "none",
    ) -> tuple[RemotePatcher]:
        fields = {"patch": check_degree(degree), "patch_mode": mode, "warmup_steps": warmup_steps}
        return (_compressed(_remote(model).configured(**fields), degree, compression, eight_bit),)


class DistriSetSequenceParallel(_SetNode):
    DESCRIPTION = (
        "Shares a transformer's tokens among the workers. Exact, and the best split for video. "
        "Every worker holds all the weights."
    )
    REQUIRED: ClassVar = {
        "ulysses_degree": degree_input(
            "Workers that trade tokens for heads in attention. It uses your attention backend, "
            "and from three workers on moves fewer bytes than ring."
        ),
        "ring_degree": degree_input(
            "Workers that pass keys and values around while they attend, which hides a slow link "
            "better. The two degrees multiply.",
            default=1,
        ),
    }
    OPTIONAL = _CODEC_INPUTS | _MICRO_BATCHES_INPUT
    DEGREE_WIDGETS: ClassVar = {"ulysses": "ulysses_degree", "ring": "ring_degree"}

    def apply(
        self,
        model: ModelPatcher,
        ulysses_degree: int,
        ring_degree: int,
        eight_bit: bool = False,
        compression: str = "none",
        micro_batches: int = 0,
    ) -> tuple[RemotePatcher]:
        ulysses = check_degree(ulysses_degree, "ulysses_degree")
        ring = check_degree(ring_degree, "ring_degree")
        model = _remote(model).configured(ulysses=ulysses, ring=ring)
        model = _with_micro_batches(model, ulysses * ring, micro_batches)
        return (_compressed(model, ulysses * ring, compression, eight_bit),)


class DistriSetCFGParallel(_SetNode):
    DESCRIPTION = (
        "Runs the positive and the negative prompt on different workers, which doubles their "
        "number. Exact, with almost no traffic. It gains nothing at CFG 1."
    )
    REQUIRED: ClassVar = {"enabled": _switch(True, "Off keeps both prompts together.")}

    def apply(self, model: ModelPatcher, enabled: bool) -> tuple[RemotePatcher]:
        return (_remote(model).configured(cfg=2 if enabled else 1),)


class DistriSetBatchParallel(_SetNode):
    DESCRIPTION = (
        "Shares the pictures of a batch among the workers. Exact, with no traffic between them, so "
        "it is the best split on any link if batch_size is a multiple of the degree. Every worker "
        "holds all the weights."
    )
    REQUIRED: ClassVar = {
        "degree": degree_input(
            "Cards that share the pictures. The latent's batch_size sets how many pictures."
        )
    }
    DEGREE_WIDGETS: ClassVar = {"batch": "degree"}

    def apply(self, model: ModelPatcher, degree: int) -> tuple[RemotePatcher]:
        return (_remote(model).configured(batch=check_degree(degree)),)


class DistriDevices(_SetNode):
    DESCRIPTION = "Chooses the workers' devices and shares. Without it, ComfyUI's GPU is first."
    REQUIRED: ClassVar = {
        "devices": _text("auto, or one device for each worker, such as: cuda:1, cuda:2")
    }
    OPTIONAL: ClassVar = {
        "shares": _text(
            "auto shares the work out by measured speed and free memory. Or one number for each "
            "device: 2, 1 gives the first twice as much."
        )
    }

    def apply(
        self, model: ModelPatcher, devices: str, shares: str = "auto"
    ) -> tuple[RemotePatcher]:
        listed = parse_devices(devices)
        check_visible(listed, visible_gpus(), current_host().joined_devices())
        return (_remote(model).with_settings(devices=listed, shares=parse_shares(shares, listed)),)


class DistriFeatureCache(_SetNode):
    DESCRIPTION = (
        "Skips the blocks of a transformer at some steps, and predicts what they would give. "
        "Approximate: it trades detail for speed, and harms runs of few steps."
    )
    REQUIRED: ClassVar = {
        "method": (
            list(CACHE_METHODS),
            {
                "default": "teacache",
                "tooltip": "teacache and first_block skip while the model changes little. "
                "taylorseer skips on a fixed schedule, and extrapolates.",
            },
        ),
        "threshold": (
            "FLOAT",
            {
                **{"default": -1, "min": -1, "max": MAX_THRESHOLD, "step": 0.01},
                "tooltip": "For teacache and first_block: higher skips more. -1 is the method's "
                "own for this model, and 0 never skips.",
            },
        ),
        "interval": _integer(3, 1, MAX_INTERVAL, "taylorseer computes one step in so many."),
        "order": _integer(1, 0, MAX_ORDER, "For taylorseer: 0 reuses, 1 follows a line."),
    }
    OPTIONAL: ClassVar = {
        "per_block": _switch(
            False,
            "For taylorseer: predict every attention and MLP, as its paper does. That takes about "
            "a hundred times the memory, and skipped steps cost more.",
        )
    }

    def apply(
        self, model: ModelPatcher, method: str, per_block: bool = False, **numbers: float
    ) -> tuple[RemotePatcher]:
        fields = {f"cache_{name}": value for name, value in numbers.items()}
        model = _remote(model).configured(cache=method, cache_per_block=per_block, **fields)
        warn_of_unused(model.settings.plan)
        return (model,)


class DistriOffload(_SetNode):
    DESCRIPTION = (
        "Fixes how much of the model stays on each card; the rest streams from RAM at every step. "
        "Exact. Without this node, as much stays as fits."
    )
    REQUIRED: ClassVar = {
        "resident_percent": _integer(
            50, 0, 100, "The share of the blocks that stays. 100 never streams."
        )
    }

    def apply(self, model: ModelPatcher, resident_percent: int) -> tuple[RemotePatcher]:
        check_whole("resident_percent", resident_percent, 0, 100)
        model = _remote(model)
        model_plan = model.remote.model_plan(model.settings.plan)
        if resident_percent < 100 and not model_plan.streamable():
            raise ValueError(
                f"{model_plan.family} has no blocks that could stream. Bypass Set Offload."
            )
        return (model.with_settings(resident_percent=resident_percent),)


# ComfyUI registers each of these under its class name, and shows it with this title.
SET_NODES: dict[type[_SetNode], str] = {
    DistriAutoParallel: "Distri Auto Parallel",
    DistriSetTPDegree: "Set TP Degree",
    DistriSetPatchParallel: "Set Patch Parallel",
    DistriSetSequenceParallel: "Set Sequence Parallel",
    DistriSetCFGParallel: "Set CFG Parallel",
    DistriSetBatchParallel: "Set Batch Parallel",
    DistriFeatureCache: "Set Feature Cache",
    DistriOffload: "Set Offload",
    DistriDevices: "Set Devices",
}
