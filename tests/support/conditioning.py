"""A workflow for each transformer, with the masks, references and images that it can be given."""

import json

from support.workflows import workflow_of


def extras(**values):
    text = json.dumps(values)
    return lambda graph, prompt: graph.add("WithExtras", conditioning=prompt, extras=text)


def random(*shape):
    return {"random": shape}


def on_both(**values):
    return dict.fromkeys(["positive", "negative"], extras(**values))


def first_frame_kept(graph, latent):
    return graph.add("KeepFirstFrame", latent=latent)


def frames(count, channels=16):
    # Each frame has 35 tokens, which no degree here divides.
    return (1, channels, count, 10, 14)


# This image has 35 tokens too, once it is padded.
IMAGE = {"shape": (1, 16, 13, 9)}
# The families with large files make only one call.
ONCE = {"sampler": (("steps", 1), ("cfg", 1.0))}
# Stock HunyuanVideo takes no batch with a mask or a reference.
UNBATCHED = {"negative_tokens": 5}
PADDED = {"ones": [40, 77]}
AT_ZERO = {"reference_latents_method": "index_timestep_zero"}
WORKFLOWS = {
    "pixart alpha": workflow_of("pixart-alpha-small", shape=(1, 4, 70, 2)),
    "pixart sigma": workflow_of("pixart-sigma-small", shape=(1, 4, 70, 2)),
    "sd3": workflow_of("sd3-small", **IMAGE),
    "sd3.5": workflow_of("sd35-small", **IMAGE),
    "flux, reference": workflow_of(
        "flux-small", lora=0.8, **IMAGE, **on_both(reference_latents=[random(1, 16, 4, 6)])
    ),
    "flux, mask": workflow_of(
        "flux-small",
        **IMAGE,
        **on_both(attention_mask=random(1, 77 + 35, 77 + 35), attention_mask_img_shape=[7, 5]),
    ),
    "flux 2, references": workflow_of(
        "flux2-small",
        shape=(1, 128, 7, 5),
        **on_both(reference_latents=[random(1, 128, 3, 3), random(1, 128, 1, 3)], **AT_ZERO),
    ),
    "hunyuan, mask": workflow_of(
        "hunyuan-small", shape=frames(1), positive=extras(attention_mask=PADDED), **UNBATCHED
    ),
    "hunyuan, concatenated image": workflow_of(
        "hunyuan-i2v-small", shape=frames(5), **on_both(concat_latent_image=random(*frames(5)))
    ),
    "hunyuan, replaced tokens": workflow_of(
        "hunyuan-small", shape=frames(5), positive=extras(guiding_frame_index=0), **UNBATCHED
    ),
    "hunyuan 1.5": workflow_of(
        "hunyuan15-small",
        shape=(1, 32, 5, 7, 1),
        **on_both(
            conditioning_byt5small=random(1, 3, 1472), clip_vision_output={"vision": [1, 9, 1152]}
        ),
    ),
    "wan": workflow_of("wan-small", shape=frames(5)),
    "wan, image": workflow_of(
        "wan-i2v-small",
        shape=frames(5),
        **on_both(
            concat_latent_image=random(*frames(5)), clip_vision_output={"vision": [1, 257, 1280]}
        ),
    ),
    "wan 2.2, time by frame": workflow_of(
        "wan22-small", shape=frames(5, 48), latent=first_frame_kept
    ),
    "qwen, mask and reference": workflow_of(
        "qwen-small",
        **IMAGE | ONCE,
        positive=extras(
            attention_mask=PADDED, reference_latents=[random(1, 16, 1, 4, 6)], **AT_ZERO
        ),
    ),
    "lumina": workflow_of("lumina-small", **IMAGE | ONCE),
    "z-image": workflow_of("zimage-small", **IMAGE | ONCE),
}
# These families are also tested with their stock conditioning nodes, which CI does in their place.
CONDITIONED = {
    "krea 2, reference": workflow_of(
        "krea2-small", **IMAGE, **on_both(reference_latents=[random(1, 16, 1, 5, 6)], **AT_ZERO)
    ),
    "chroma": workflow_of("chroma-small", weight_dtype="fp8_e4m3fn", **IMAGE | ONCE),
    "anima": workflow_of("anima-small", **IMAGE),
    "wan vace, two controls": workflow_of(
        "wan-vace-small",
        shape=frames(5),
        **on_both(
            vace_frames=[random(*frames(5, 32))] * 2,
            vace_mask=[random(*frames(5, 64))] * 2,
            vace_strength=[1.0, 0.6],
        ),
    ),
    "wan camera, path": workflow_of(
        "wan-camera-small", shape=frames(5), **on_both(camera_conditions=random(1, 24, 5, 80, 112))
    ),
    "wan scail 2, pose": workflow_of(
        "wan-scail2-small",
        shape=frames(5),
        **on_both(
            reference_latents=[random(*frames(1))],
            pose_video_latent=random(1, 16, 5, 5, 7),
            driving_mask_28ch=random(1, 5, 28, 5, 7),
            ref_mask_28ch=random(1, 6, 28, 10, 14),
            ref_mask_flag=False,
        ),
    ),
    "wan s2v, sound": workflow_of(
        "wan-s2v-small",
        shape=frames(5),
        **on_both(
            audio_embed=random(1, 25, 1024, 20),
            reference_latents=[random(*frames(1))],
            reference_motion=random(*frames(4)),
        ),
    ),
    # This has no face, with which a call is never replayed.
    "wan animate, pose": workflow_of(
        "wan-animate-small", shape=frames(5), **on_both(pose_video_latent=random(*frames(4)))
    ),
}
WORKFLOWS |= CONDITIONED
