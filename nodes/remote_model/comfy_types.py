"""Names for the plain containers that ComfyUI passes around, and for which it has no classes."""

from collections.abc import Sequence
from typing import Any

# A conditioning entry holds its tensors, its area, its ControlNet and its hooks.
Cond = dict[str, Any]
# A run's entries are keyed by the guider's name for each prompt, such as "positive" and "negative".
CondsByPrompt = dict[str, list[Cond]]
# A step has one list of entries for each prompt. A prompt that the step leaves out is None.
StepConds = Sequence[list[Cond] | None]
# This is `model_options`, or the `transformer_options` within them. Nodes add keys freely.
Options = dict[str, Any]
# A LATENT has its tensor under "samples", and may have a mask and other entries.
Latent = dict[str, object]
