"""The Set nodes. Each returns a clone of its model with one part of the plan changed."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from comfy.model_management import InterruptProcessingException
from comfy.model_patcher import ModelPatcher

from ..parallel_core.hardware.selection import (
    check_visible,
    parse_devices,
    parse_shares,
    visible_gpus,
)
from ..parallel_core.plan import (
    CACHE_METHODS,
    MAX_INTERVAL,
    MAX_ORDER,
    MAX_THRESHOLD,
    check_whole,
)
from .inputs import (
    CODEC_INPUTS,
    MICRO_BATCHES_INPUT,
    MODEL_INPUT,
    NODE_ID,
    PATCH_INPUTS,
    InputSpec,
    check_degree,
    degree_input,
    integer_input,
    switch_input,
    text_input,
    with_compression_inputs,
    with_micro_batches_input,
)
from .prestart import Prompt, start_workers
from .remote_model import object_patches, passed_on, refusals
from .remote_model.adopt import as_remote
from .remote_model.auto_limits import message_of
from .remote_model.host import current_host
from .remote_model.patcher import RemotePatcher
from .remote_model.set_node_warnings import SetNode
from .remote_model.workflow_key import prompt_has_auto


def _remote(model: ModelPatcher) -> RemotePatcher:
    if isinstance(model, RemotePatcher):
        return model
    if message := passed_on.obstacle_of(model):
        raise ValueError(message)
    remote = as_remote(model, current_host())
    # What earlier nodes have added acts on the stock loader's network, which only now is at hand.
    refusals.check_patcher(remote, wants_patched_weights=False)
    object_patches.check_all(remote)
    remote.remote.fallback.stand_in_for(model)
    return remote


def _remote_or_passed_on(model: ModelPatcher) -> ModelPatcher:
    if passed_on.obstacle_of(model):
        return model
    try:
        return _remote(model)
    except InterruptProcessingException:
        raise
    except Exception as error:
        return passed_on.pass_on(model, current_host(), message_of(error))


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
    SPLITS = True  # Under Auto, a node that asks for no split stops no run.
    apply: Callable[..., tuple[RemotePatcher]]

    def __init__(self, title: str | None = None) -> None:
        """`title` is that of another node, which does this one's work within its own."""
        self.title = title or SET_NODES[type(self)]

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
    ) -> tuple[ModelPatcher]:
        return self.run(node_id, **inputs)

    def check_lazy_status(
        self, prompt: Prompt | None = None, node_id: str | None = None, **_: object
    ) -> list[str]:
        widgets = {node.__name__: node.DEGREE_WIDGETS for node in SET_NODES}
        start_workers(current_host(), prompt or {}, node_id, widgets)
        return ["model"]

    def run(self, node_id: str | None = None, **inputs: Any) -> tuple[ModelPatcher]:
        model, is_auto = inputs.pop("model"), isinstance(self, DistriAutoParallel)
        if is_auto or (not self.SPLITS and prompt_has_auto()):
            model = _remote_or_passed_on(model)
            if passed_on.obstacle_of(model):
                return (passed_on.through_node(model, node_id, self.title, is_auto),)
        with current_host().session.status.noting_errors():
            (model,) = self.apply(model, **inputs)
        nodes = (*model.settings.nodes, self._described(node_id, inputs))
        return (model.with_settings(nodes=nodes),)

    def _described(self, node_id: str | None, inputs: dict[str, Any]) -> SetNode:
        degrees = [inputs[widget] for widget in self.DEGREE_WIDGETS.values()]
        if isinstance(self, DistriSetCFGParallel):
            degrees = [2 if inputs["enabled"] else 1]
        compression = inputs.get("compression", "none")
        codec = None if compression == "none" else f"compression {compression}"
        return SetNode(
            node_id,
            type(self).__name__,
            self.title,
            degree=math.prod(degrees) if degrees else None,
            micro_batches=inputs.get("micro_batches", 0),
            codec="eight_bit" if inputs.get("eight_bit") else codec,
        )


class DistriAutoParallel(_SetNode):
    DESCRIPTION = (
        "Measures your cards and their links once, and then picks the fastest split that fits, "
        "for each model, size and CFG. It uses fewer cards when that is faster. The Distri panel "
        "and the log give its choice and the reason. What the workers cannot do, it leaves to "
        "ComfyUI."
    )
    REQUIRED: ClassVar = {
        "allow_approximate": switch_input(
            False,
            "On a slow link, also consider compression, and then patch parallel's approximate "
            "modes. Off gives the stock picture.",
        )
    }

    def apply(self, model: ModelPatcher, allow_approximate: bool) -> tuple[RemotePatcher]:
        auto = _remote(model).with_settings(auto=True, allow_approximate=allow_approximate)
        auto.cached_patcher_init = (passed_on.open_as_stock, (auto.remote.source,))
        return (auto,)


class DistriSetTPDegree(_SetNode):
    DESCRIPTION = (
        "Cuts the weights into shares, so that several cards hold a model that one cannot. Exact. "
        "It moves many bytes, and over PCIe can be slower than one card: if the model fits on "
        "each card, prefer sequence or patch parallel."
    )
    REQUIRED: ClassVar = {
        "degree": degree_input("Shares that the weights are cut into, each with its own worker.")
    }
    OPTIONAL = MICRO_BATCHES_INPUT
    DEGREE_WIDGETS: ClassVar = {"tp": "degree"}

    def apply(
        self, model: ModelPatcher, degree: int, micro_batches: int = 0
    ) -> tuple[RemotePatcher]:
        model = _remote(model).configured(tp=check_degree(degree))
        return (with_micro_batches_input(model, degree, micro_batches),)


class DistriSetPatchParallel(_SetNode):
    DESCRIPTION = "Cuts the image into horizontal bands, one for each worker (DistriFusion)."
    REQUIRED = PATCH_INPUTS
    OPTIONAL = CODEC_INPUTS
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
        return (
            with_compression_inputs(
                _remote(model).configured(**fields), degree, compression, eight_bit
            ),
        )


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
    OPTIONAL = CODEC_INPUTS | MICRO_BATCHES_INPUT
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
        model = with_micro_batches_input(model, ulysses * ring, micro_batches)
        return (with_compression_inputs(model, ulysses * ring, compression, eight_bit),)


class DistriSetCFGParallel(_SetNode):
    DESCRIPTION = (
        "Runs the positive and the negative prompt on different workers, which doubles their "
        "number. Exact, with almost no traffic. It gains nothing at CFG 1."
    )
    REQUIRED: ClassVar = {"enabled": switch_input(True, "Off keeps both prompts together.")}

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
    SPLITS = False
    DESCRIPTION = "Chooses the workers' devices and shares. Without it, ComfyUI's GPU is first."
    REQUIRED: ClassVar = {
        "devices": text_input("auto, or one device for each worker, such as: cuda:1, cuda:2")
    }
    OPTIONAL: ClassVar = {
        "shares": text_input(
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
    SPLITS = False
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
        "interval": integer_input(3, 1, MAX_INTERVAL, "taylorseer computes one step in so many."),
        "order": integer_input(1, 0, MAX_ORDER, "For taylorseer: 0 reuses, 1 follows a line."),
    }
    OPTIONAL: ClassVar = {
        "per_block": switch_input(
            False,
            "For taylorseer: predict every attention and MLP, as its paper does. That takes about "
            "a hundred times the memory, and skipped steps cost more.",
        )
    }

    def apply(
        self, model: ModelPatcher, method: str, per_block: bool = False, **numbers: float
    ) -> tuple[RemotePatcher]:
        fields = {f"cache_{name}": value for name, value in numbers.items()}
        return (_remote(model).configured(cache=method, cache_per_block=per_block, **fields),)


class DistriOffload(_SetNode):
    SPLITS = False
    DESCRIPTION = (
        "Fixes how much of the model stays on each card; the rest streams from RAM at every step. "
        "Exact. Without this node, as much stays as fits."
    )
    REQUIRED: ClassVar = {
        "resident_percent": integer_input(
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
