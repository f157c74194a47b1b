"""The formats in which a weight may be stored. To add one, write its file and list it here."""

from torch import Tensor, nn

from ...layers.tensor.sharding import INPUT_GROUP
from .base import WeightFormat, is_quantised, stored_bytes, stored_values
from .block_scaled import MXFP8, NVFP4
from .gguf import GGUF
from .scaled import EarlyFP8, OtherLayout, Scaled

__all__ = [
    "WeightFormat",
    "format_of",
    "is_quantised",
    "note_input_groups",
    "stored_bytes",
    "stored_values",
]

# A weight has the first format that recognises it. The last one takes any tensor.
FORMATS: tuple[WeightFormat, ...] = (
    GGUF(),
    EarlyFP8(),
    Scaled(),
    NVFP4(),
    MXFP8(),
    OtherLayout(),
    WeightFormat(),
)


def format_of(weight: Tensor) -> WeightFormat:
    return next(known for known in FORMATS if known.recognises(weight))


def note_input_groups(model: nn.Module) -> None:
    """Tell tensor parallel where it should cut the inputs of each layer of a loaded model."""
    for layer in model.modules():
        weight = layer._parameters.get("weight")
        if weight is not None and (group := format_of(weight).input_group(weight)) > 1:
            setattr(layer, INPUT_GROUP, group)
