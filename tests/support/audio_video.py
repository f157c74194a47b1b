"""Workflows for MiniMax H3 and LTX, from text and with their images, guides and references."""

from support.conditioning import first_frame_kept, on_both, random
from support.workflows import workflow_of

NO_CFG = (("cfg", 1.0),)
# The tokens of a picture within MiniMax H3's prompt are tagged as video.
TAGS = {"minimax_token_tags": {"long": [1] * 30 + [0] * 17 + [1] * 30}}
KEYFRAMES = {
    "minimax_keyframes": [
        {"resolved_frame_index": index, "latent": random(1, 24, 1, 10, 10)} for index in (0, 8)
    ],
    "minimax_frame_count": 9,
}
REFERENCES = {
    "minimax_refs": [
        {"kind": "image", "latent_h": 6, "latent_w": 4, "latent": random(1, 24, 1, 6, 4)},
        {"kind": "audio", "ref_audio_t": 3, "audio_latent": random(1, 32, 2, 3)},
    ]
}


def guided(strength):
    """Return a sampler with one of LTX's guides. A strength other than 1 adds an attention mask."""

    def sampler(graph, inputs):
        prompts = {name: inputs[name] for name in ("positive", "negative")}
        latent = inputs["latent_image"]
        joined = graph.nodes[latent[0]]["inputs"]  # With audio, this is LTXVConcatAVLatent.
        video = joined.get("video_latent", latent)
        guide, _ = graph.add("SeededLTXVGuide", **prompts, latent=video, strength=strength)
        if "video_latent" in joined:
            latent = graph.add("LTXVConcatAVLatent", **joined | {"video_latent": [guide, 2]})
        else:
            latent = [guide, 2]
        guided = {"positive": [guide, 0], "negative": [guide, 1], "latent_image": latent}
        return graph.add("KSampler", **inputs | guided)

    return sampler


def _workflow(family, **changes):
    frames = 4 if "custom" in changes else 5  # A guide adds one.
    shape = (1, 24, 2, 9, 9) if "minimax" in family else (1, 128, frames, 5, 5)
    return workflow_of(family, shape=shape, sampler=NO_CFG, **changes)


AV_WORKFLOWS = {
    "minimax": _workflow("minimax-small", lora=0.8),
    "minimax, keyframes": _workflow("minimax-small", **on_both(**TAGS, **KEYFRAMES)),
    "minimax, references": _workflow("minimax-small", **on_both(**TAGS, **REFERENCES)),
    "ltxv": _workflow("ltxv-small", lora=0.8),
    "ltxv, image": _workflow("ltxv-small", latent=first_frame_kept),
    "ltxv, guide": _workflow("ltxv-small", custom=guided(0.6)),
    "ltx 2.0": _workflow("ltx20-small", lora=0.8),
    "ltx 2.0, image": _workflow("ltx20-small", latent=first_frame_kept),
    "ltx 2.3": _workflow("ltx23-small", lora=0.8),
    "ltx 2.3, image": _workflow("ltx23-small", latent=first_frame_kept),
    "ltx 2.3, image and audio": _workflow(
        "ltx23-small", latent=first_frame_kept, audio=first_frame_kept
    ),
    "ltx 2.3, guide": _workflow("ltx23-small", custom=guided(0.6)),
    "ltx 2.3, reference audio": _workflow(
        "ltx23-small", **on_both(ref_audio={"tokens": random(1, 3, 128)})
    ),
}
# Neither 2 nor 3 divides these counts. MiniMax H3's include 77 tokens of text and 10 of audio.
TOKENS = dict.fromkeys(AV_WORKFLOWS, 125)
TOKENS |= {"minimax": 137, "minimax, keyframes": 187, "minimax, references": 149}
