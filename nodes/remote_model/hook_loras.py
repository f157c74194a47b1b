"""Hook LoRAs: weight patches that hold for some prompts, or some steps."""

from dataclasses import replace
from typing import Any

from ...parallel_core.runtime.job import Job


def with_hooks(job: Job, patcher: Any, hooks: Any) -> Job:
    """`job`, with those hooks' patches after its own, at their present strength."""
    added = patcher.get_combined_hook_patches(hooks)
    if not added:
        return job
    weights = dict(patcher.model.named_parameters())
    patches = dict(job.patches)
    for key in added.keys() & weights.keys():
        own = (part for patch in added[key] for part in _plain(patch, weights[key]))
        patches[key] = [*patches.get(key, ()), *own]
    return replace(job, patches=patches, patches_id=(patcher.patches_uuid, identity(hooks)))


def identity(hooks: Any) -> tuple[Any, ...]:
    return tuple((hook.hook_ref, hook.strength) for hook in hooks.hooks) if hooks else ()


def _plain(patch: tuple[Any, ...], original: Any) -> list[tuple[Any, ...]]:
    """A model that serves as a LoRA adds its difference from the file, which workers patch over."""
    strength, value, kept, *rest = patch
    if not (isinstance(value, tuple) and len(value) == 2 and value[0] == "model_as_lora"):
        return [patch]
    return [
        (strength, ("diff", value[1]), kept, *rest),
        (-strength, ("diff", (original,)), 1.0, *rest),
    ]
