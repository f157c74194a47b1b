"""Tells whether tensor parallel has really divided a small model's weights."""

import random_models

# These layers run before the blocks and stay whole. In a real model they are a small part, but
# ComfyUI gives them about the same size in a small one.
_ENCODERS = (
    *("llm_adapter.", "control_adapter.", "casual_audio_encoder.", "frame_packer."),
    *("motion_encoder.", "face_encoder."),
)


def fraction_held(family, held_bytes, itemsize=4):
    """Return the fraction of the weights, beside those encoders, that makes `held_bytes`."""
    sizes = {n: w.numel() * itemsize for n, w in random_models.build(family).named_parameters()}
    encoders = sum(size for name, size in sizes.items() if name.startswith(_ENCODERS))
    return (held_bytes - encoders) / (sum(sizes.values()) - encoders)
