"""What the nodes must know about ComfyUI's families: the work that happens outside a forward."""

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

# These entries of a conditioning hold latents that join the model's tokens, and that ComfyUI's own
# estimate of the activations leaves out. A reference video can double the tokens.
UNCOUNTED_REFERENCES = ("minimax_keyframes", "minimax_refs")
