"""What the nodes must know about ComfyUI's families: the work that happens outside a forward."""

# These ControlNet classes run some of the denoiser's own layers, in the host. The values are the
# prefixes of those layers' names.
CONTROLNET_SHARED_LAYERS = {
    "ControlLora": ("input_blocks.", "middle_block.", "time_embed.", "label_emb."),
    "ControlNetSD35": ("x_embedder.", "y_embedder."),
    "QwenFunControlNet": ("img_in.", "txt_in.", "txt_norm.", "time_text_embed."),
}

# ComfyUI calls these methods of a denoiser outside its forward, where no worker can follow. A
# family that has one of them is refused.
METHODS_OUTSIDE_FORWARD = ("preprocess_text_embeds", "init_kv_caches")
