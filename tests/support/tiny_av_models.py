"""Tiny forms of MiniMax H3 and LTX, and their conditioning, as data for `tiny_models.py`."""

import torch

from environment import comfyui_has


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


_MINIMAX = {
    "name": "minimax-small",
    "batch": 1,
    **{"hidden_size": 48, "ffn_hidden_size": 88, "time_embed_dim": 16},
    **{"num_attention_heads": 5, "attention_head_dim": 16, "rope_inv_freq_len": 2},
}
_LTX = {"size": (3, 2), "frames": 5, "num_attention_heads": 5}
_LTX |= {"attention_head_dim": 16, "cross_attention_dim": 80}
_LTXAV = _LTX | {
    **{"audio_num_attention_heads": 5, "audio_attention_head_dim": 8},
    **{"audio_cross_attention_dim": 40, "connector_num_attention_heads": 5},
}
_LTXV = _LTX | {"name": "ltxv-small"}
_LTX20, _LTX23 = (_LTXAV | {"name": name} for name in ("ltx20-small", "ltx23-small"))

_TIME = torch.tensor([700.0])
_KEYFRAMES = [_random(1, 24, 1, 6, 4), -_random(1, 24, 1, 6, 4)]
_REFERENCES = [
    {"kind": "image", "latent_h": 2, "latent_w": 6},
    {"kind": "audio", "ref_audio_t": 3},
]
_TAGS = {"text_token_tags": torch.tensor([1, 1, 0, 0, 0, 1, 1])}
_TEXT_MASK = {"attention_mask": torch.tensor([[1] * 7, [1] * 4 + [0] * 3])}


def _masked(by_frame, holes=(), audio=False):
    """Return a noise mask, and the timestep for each token that ComfyUI makes of it.

    `holes` are tokens that the model drops, as it does between those of a dilated guide.
    """
    mask = torch.tensor(by_frame).repeat_interleave(6) ** torch.tensor([[1], [2]])
    mask[:, list(holes)] = -1
    # The samples share one sigma, as in a sampler. LTX-AV's gates take the batch's largest.
    timestep = 0.7 * mask[:, :, None]
    # The first tokens of the audio are kept too.
    audio_timestep = (torch.arange(7) > 1)[:, None] * timestep.amax(1, keepdim=True)
    timestep = (timestep, audio_timestep) if audio else timestep
    return {"denoise_mask": mask.view(2, 1, 5, 3, 2), "timestep": timestep}


# The last three frames are guides. So they span two ranks of three, and the first rank has none.
_GUIDES = {"keyframe_idxs": 32 * _random(2, 3, 18, 2).abs().long()}
_ENTRIES = [
    {"pre_filter_count": 6, "strength": 0.0},
    {"pre_filter_count": 6, "strength": 3.0},
    # This mask is smaller than its guide, which leaves the last queries without one.
    {"pre_filter_count": 6, "strength": 0.8, "latent_shape": [1, 2, 1]}
    | {"pixel_mask": _random(1, 1, 1, 4, 4).sigmoid()},
]
_GUIDED = [1.0, 1.0, 0.4, 0.0, 0.2]

# Each case is its form, the arguments that it needs, and those that it could do without.
CASES = {"comfy ltxv": (_LTXV, _TEXT_MASK, {})}
if comfyui_has("comfy/ldm/lightricks/model.py", "GuideAttentionMask"):
    CASES |= {
        "comfy ltxv, guides": (
            _LTXV,
            _masked(_GUIDED) | _GUIDES,
            {"guide_attention_entries": _ENTRIES},
        ),
        "comfy ltx 2.0": (_LTX20, {"context": _random(2, 7, 2 * 96)}, _TEXT_MASK),
        "comfy ltx 2.3, first frame": (
            _LTX23,
            _masked([0.0, 0.5, 1.0, 0.8, 1.0], audio=True) | {"context": _random(2, 7, 80 + 40)},
            {},
        ),
        "comfy ltx 2.3, dilated guides": (
            _LTX23,
            _masked(_GUIDED, (13, 15), audio=True) | _GUIDES | {"context": _random(2, 7, 80 + 40)},
            {"guide_attention_entries": _ENTRIES, "ref_audio": {"tokens": _random(1, 3, 128)}},
        ),
    }
if comfyui_has("comfy/model_base.py", "class MiniMaxH3"):
    CASES |= {
        "comfy minimax, keyframes": (
            _MINIMAX,
            {"timestep": _TIME},
            {
                "minimax_payload": _TAGS
                | {"keyframes": [{"resolved_frame_index": index} for index in (0, 8)]}
                | {"frame_count": 9, "cond_video_latents": _KEYFRAMES}
            },
        ),
        "comfy minimax, references": (
            _MINIMAX | {"adaln_curve_grid": 9},  # Pruned files have a table of time embeddings.
            {"timestep": _TIME, "context": _random(1, 7, 48)},
            {
                "minimax_payload": _TAGS
                | {"refs": _REFERENCES, "cond_video_latents": [_random(1, 24, 1, 2, 6)]}
                | {"cond_audio_latents": [_random(1, 32, 2, 3)]}
            },
        ),
    }
