"""The inputs that several nodes share, with their checks and what they do to a model's plan."""

from ..parallel_core.plan import (
    COMPRESSIONS,
    MAX_MICRO_BATCHES,
    PATCH_MODES,
    check_compression,
    check_whole,
    compression_of,
)
from .remote_model.patcher import RemotePatcher

MAX_DEGREE = 16
# A node needs its own id to have the page show the plan on it.
NODE_ID = {"hidden": {"node_id": "UNIQUE_ID"}}
# ComfyUI describes an input by its type or its list of choices, and its widget's options.
InputSpec = tuple[str | list[str], dict[str, object]]


def integer_input(default: int, lowest: int, highest: int, tooltip: str) -> InputSpec:
    return "INT", {"default": default, "min": lowest, "max": highest, "tooltip": tooltip}


def switch_input(default: bool, tooltip: str) -> InputSpec:
    return "BOOLEAN", {"default": default, "tooltip": tooltip}


def text_input(tooltip: str) -> InputSpec:
    return "STRING", {"default": "auto", "tooltip": tooltip}


def degree_input(tooltip: str, default: int = 2) -> InputSpec:
    return integer_input(default, 1, MAX_DEGREE, tooltip)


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
    "warmup_steps": integer_input(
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
CODEC_INPUTS = {
    "eight_bit": switch_input(False, "Approximate: the same as compression 8bit."),
    **COMPRESSION_INPUT,
}


def with_compression_inputs(
    model: RemotePatcher, degree: int, compression: str, eight_bit: bool
) -> RemotePatcher:
    """Set the codec of a node that has just set a split of the tokens to `degree`."""
    compression = check_compression(compression, eight_bit)
    if degree > 1:
        return model.configured(compression=compression)
    # Another node's codec holds as long as its split does. Auto would otherwise inherit it.
    return model.configured(compression=compression_of(model.settings.plan))


MICRO_BATCHES_INPUT = {
    "micro_batches": integer_input(
        0,
        0,
        MAX_MICRO_BATCHES,
        "Exact, for slow links: a worker cuts its tokens into so many parts, and computes one "
        "while another's data travels. 0 lets the planner choose, and 1 turns it off.",
    )
}


def with_micro_batches_input(model: RemotePatcher, degree: int, count: int) -> RemotePatcher:
    """Set the micro-batches of a node that has just set a split to `degree`.

    Sequence and tensor parallel have one number between them, so 0 leaves the other node's alone.
    """
    check_whole("micro_batches", count, 0, MAX_MICRO_BATCHES)
    if degree == 1 or (count == 0 and model.settings.micro_batches):
        return model
    return model.configured(micro_batches=count or 1).with_settings(micro_batches=count)


def check_degree(degree: int, name: str = "degree") -> int:
    # ComfyUI checks the range of a widget, but not of a linked input.
    return check_whole(name, degree, 1, MAX_DEGREE)
