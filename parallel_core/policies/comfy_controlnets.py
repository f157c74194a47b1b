"""ComfyUI's ControlNets for Flux, Qwen-Image and SD3.

Each is made of its denoiser's blocks, and turns every block's result into a residual, token by
token. So its stack `keeps_tokens`: nothing is gathered, and the residuals are the rank's own.
"""

from dataclasses import replace

from ..layers.attention import comfy_import_seam
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE, TEXT
from . import comfy_flux, comfy_qwen, comfy_sd3
from .policy import Policy, count_tokens

(_QWEN,), (_SD3,) = comfy_qwen.POLICIES, comfy_sd3.POLICIES

POLICIES = (
    # XLabs, Mistoline, InstantX and Union. A union's type is one more token of the text.
    Policy(
        classes=("comfy.ldm.flux.controlnet.ControlNetFlux",),
        shards=comfy_flux.POLICY.shards,
        stacks=(replace(comfy_flux.STACK, keeps_tokens=True),),
        makes_constants=lambda model: model.num_union_modes > 0,
    ),
    Policy(
        classes=("comfy.ldm.qwen_image.controlnet.QwenImageControlNetModel",),
        shards=_QWEN.shards,
        stacks=(replace(_QWEN.stacks[0], keeps_tokens=True),),
    ),
    Policy(
        classes=("comfy.ldm.qwen_image.controlnet.QwenImageFunControlNetModel",),
        shards=tuple(
            replace(rule, of="QwenImageFunControlBlock") if rule.gathered else rule
            for rule in _QWEN.shards
        ),
        stacks=(
            replace(
                _QWEN.stacks[0],
                blocks={"control_blocks": {"encoder_hidden_states": TEXT, "hidden_states": IMAGE}},
                keeps_tokens=True,
            ),
        ),
        tokens=lambda model, shape: count_tokens(shape, 2),
    ),
    Policy(
        classes=("comfy.cldm.mmdit.ControlNet",),
        shards=_SD3.shards,
        stacks=(replace(_SD3.stacks[0], keeps_tokens=True),),
    ),
    # Stability's for SD 3.5 have no text, and their blocks pass no options to the kernel.
    Policy(
        classes=("comfy.cldm.dit_embedder.ControlNetEmbedder",),
        shards=_SD3.shards,
        stacks=(
            Stack(
                blocks={"transformer_blocks": {"x": IMAGE}},
                whole=("c",),
                seam=comfy_import_seam("comfy.ldm.modules.diffusionmodules.mmdit"),
                keeps_tokens=True,
                shares_input=lambda model: model.double_y_emb,
            ),
        ),
    ),
)
