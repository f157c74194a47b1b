"""Keeps what ComfyUI warns of as it reads a LoRA with the model that gets that LoRA.

ComfyUI says it once and then caches the node, often before any of ours has seen the model.
"""

from functools import wraps

import comfy.sd
from comfy.model_patcher import ModelPatcher

from ...parallel_core.complaints import noting_complaints
from .node_names import running_node

_KEY = "distri_lora_warnings"


def keep_with_models() -> None:
    """Wrap the function through which LoRA loaders go. It returns and logs what it always has."""
    stock = comfy.sd.load_lora_for_models

    @wraps(stock)
    def load_lora_for_models(*args: object, **kwargs: object) -> object:
        with noting_complaints() as complaints:
            result = stock(*args, **kwargs)
        if complaints and isinstance(model := result[0], ModelPatcher):
            more = f", and {len(complaints) - 1} more" if len(complaints) > 1 else ""
            warning = (
                f"A part of the LoRA of {running_node()} is skipped ({complaints[0]}{more}). "
                "If the picture lacks its effect, check that it was made for this model"
            )
            model.set_attachments(_KEY, (*lora_warnings_of(model), warning))
        return result

    comfy.sd.load_lora_for_models = load_lora_for_models


def lora_warnings_of(model: ModelPatcher) -> tuple[str, ...]:
    return model.get_attachment(_KEY) or ()
