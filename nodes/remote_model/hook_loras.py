"""Hook LoRAs: LoRA patches that apply only to some prompts, or at some steps."""

from collections.abc import Hashable
from typing import NamedTuple

from comfy.hooks import HookGroup
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...parallel_core.comfyui.lora import Patches
from .lora_shapes import fitted, no_layer_fits
from .node_names import nodes_mentioning


class HookedLoras(NamedTuple):
    """A model's own LoRA patches followed by those of some hooks, and the id of that set."""

    lora_patches: Patches
    id: Hashable
    warnings: tuple[str, ...] = ()


def identity(hooks: HookGroup | None) -> tuple[Hashable, ...]:
    """Tells one set of hooks and strengths from another. It is empty if there are no hooks."""
    return tuple((hook.hook_ref, hook.strength) for hook in hooks.hooks) if hooks else ()


def combine(own: Patches, patcher: ModelPatcher, hooks: HookGroup) -> HookedLoras | None:
    """Append the hooks' patches, at their present strength, or return None if they have none."""
    added = patcher.get_combined_hook_patches(hooks)
    if not added:
        return None
    weights = dict(patcher.model.named_parameters())
    lora_patches = dict(own)
    for key in added.keys() & weights.keys():
        parts = (part for patch in added[key] for part in _as_ordinary_patches(patch, weights[key]))
        lora_patches[key] = [*lora_patches.get(key, ()), *parts]
    # A LoRA that enlarges a weight has left the file's in the backup.
    weights |= {key: entry.weight for key, entry in patcher.backup.items()}
    kept = fitted(lora_patches, weights)
    if kept.warnings and all(
        len(row) == len(own.get(key, ())) for key, row in kept.patches.items()
    ):
        raise no_layer_fits(patcher, f"The hook LoRA of {nodes_mentioning('create_hook_lora')}")
    return HookedLoras(kept.patches, (patcher.patches_uuid, identity(hooks)), kept.warnings)


def _as_ordinary_patches(patch: tuple, file_weight: Tensor) -> list[tuple]:
    """Rewrite a `model_as_lora` patch as two: add the other model, and subtract the file's weight.

    Such a patch needs the unpatched weight, which a worker's call of ComfyUI's patcher lacks.
    """
    strength, value, model_strength, *rest = patch
    if not (isinstance(value, tuple) and len(value) == 2 and value[0] == "model_as_lora"):
        return [patch]
    if value[1][0].shape != file_weight.shape:  # Stock stops here too, and skips nothing.
        raise ValueError(
            f"The model that {nodes_mentioning('create_hook_model_as_lora')} takes as a LoRA has "
            "layers of another shape than this one. Choose a model of the same kind."
        )
    return [
        (strength, ("diff", value[1]), model_strength, *rest),
        (-strength, ("diff", (file_weight,)), 1.0, *rest),
    ]
