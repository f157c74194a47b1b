"""What the nodes must know about ComfyUI's families: the work that happens outside a forward."""

from ..nested import Inputs

# These ControlNet classes run some of the denoiser's own layers, in the host. The values are the
# prefixes of those layers' names.
CONTROLNET_SHARED_LAYERS = {
    "ControlLora": ("input_blocks.", "middle_block.", "time_embed.", "label_emb."),
    "ControlNetSD35": ("x_embedder.", "y_embedder."),
    "QwenFunControlNet": ("img_in.", "txt_in.", "txt_norm.", "time_text_embed."),
}

# These methods of a denoiser make state that its forward then changes in place, which the host
# would never see. A call of one is refused.
STATEFUL_METHODS = ("init_kv_caches",)

# No generator takes so large a seed, so a forward that did use it would raise.
_UNUSABLE_SEED = 1 << 80


def without_unused_seed(inputs: Inputs) -> Inputs:
    """Give MiniMax H3 the same seed in every run, unless it has keyframes or references.

    It only adds noise to those. A call's numbers are part of the key of its CUDA graph, so each
    new seed would otherwise cost a graph.
    """
    payload = inputs.get("minimax_payload")
    if not payload or payload.get("cond_video_latents") or payload.get("cond_audio_latents"):
        return inputs
    return inputs | {"minimax_payload": payload | {"seed": _UNUSABLE_SEED}}
