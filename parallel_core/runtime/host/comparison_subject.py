"""What a comparison of a run would measure: which work, under which plan, and on which devices."""

from dataclasses import dataclass

from ...plan import Plan


@dataclass(frozen=True)
class WorkFacts:
    """One step of one model. No field holds a name or a value that the user has given.

    Attributes:
        key: A digest of all that makes the step's time, but for the split and its devices.
        family: ComfyUI's name for the kind of model.
        weight_formats: The formats of its weights, from the one that holds the most values.
        compute_dtype: The dtype in which it computes.
        latent_shape: That of one prompt, with its pictures.
        prompts: The number of prompts in the step, which is 2 with CFG.
        controlnets: The number of its ControlNets.
        has_code: Whether nodes have put code of their own into the model.
    """

    key: str
    family: str
    weight_formats: tuple[str, ...]
    compute_dtype: str
    latent_shape: tuple[int, ...]
    prompts: int
    controlnets: int
    has_code: bool


@dataclass(frozen=True)
class Subject:
    """A run's record keeps this, so that a comparison can be stored after the run has ended."""

    work: WorkFacts
    plan: Plan
    devices: tuple[str, ...]
