"""A tiny form, and a call, of each of ComfyUI's diffusion transformers that has no written policy.

Token counts are odd where the model allows that, and most have heads that 2 and 3 do not divide.
"""

import copy
import importlib
from dataclasses import dataclass, field

import torch

import random_models


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@dataclass(frozen=True)
class Other:
    """`inputs` are the arguments beside the latent, the timestep and a text of 7 tokens."""

    model_class: str
    config: dict
    latent: tuple
    text_width: int
    inputs: dict = field(default_factory=dict)
    names: tuple = ("x", "timestep")

    def build(self):
        random_models.import_comfy()
        import comfy.ops

        module, _, name = self.model_class.rpartition(".")
        model_class = getattr(importlib.import_module(f"comfy.ldm.{module}"), name)
        settings = {"dtype": torch.float32, "operations": comfy.ops.disable_weight_init}
        model = model_class(**copy.deepcopy(self.config), device="cpu", **settings)
        model.load_state_dict(random_models.random_weights(model.state_dict(), dtype=torch.float32))
        return model.eval().requires_grad_(False)

    def call(self):
        """Return the arguments of the model's innermost forward, by name."""
        latent, time, text = (*self.names, "context")[:3]
        batch = self.latent[0]
        named = {latent: _random(*self.latent), time: torch.full((batch,), 0.5)}
        named[text] = _random(batch, 7, self.text_width)
        return named | {"transformer_options": {}} | copy.deepcopy(self.inputs)


_IMAGE, _VIDEO = (2, 16, 10, 6), (1, 16, 3, 10, 6)
_STEPS, _T = ("x", "timesteps"), ("x", "t")
_MASK = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
_HEADS = dict(num_attention_heads=5, attention_head_dim=16)
_WAN = dict(dim=80, ffn_dim=88, num_heads=5, num_layers=2, text_dim=12)
_OMNI = dict(hidden_size=96, num_refiner_layers=1, num_attention_heads=6, num_kv_heads=3)
_OMNI |= dict(multiple_of=8, axes_dim_rope=(4, 6, 6))
_OMNI_INPUTS = {"num_tokens": 7, "ref_latents": [_random(2, 16, 4, 4)]}
_PIXELS = dict(num_groups=5, hidden_size=80, pixel_hidden_size=4, pixel_attn_hidden_size=40)
_PIXELS |= dict(pixel_num_groups=5, patch_depth=3, pixel_depth=1, txt_embed_dim=12)

# fmt: off
OTHERS = {
    "SeedVR2": Other(
        "seedvr.model.NaDiT",
        dict(norm_eps=1e-5, num_layers=2, mlp_type="swiglu", vid_dim=80, txt_in_dim=12, heads=5,
             head_dim=16, mm_layers=1, rope_dim=12, vid_out_norm=True),
        _VIDEO, 12,
        {"condition": _random(1, 17, 3, 10, 6), "transformer_options": {"cond_or_uncond": [0]}},
    ),
    "Stable Audio": Other(  # This is the third release, which has the most arguments.
        "audio.dit.AudioDiffusionTransformer",
        dict(io_channels=8, embed_dim=384, num_heads=6, depth=2, global_cond_dim=6,
             cond_token_dim=192, num_memory_tokens=8, local_add_cond_dim=9, norm_type="rms_norm",
             global_cond_type="adaLN", global_cond_shared_embed=True,
             attn_kwargs=dict(qk_norm="rms", differential=True)),
        (2, 8, 15), 192, {"global_embed": _random(2, 6), "local_add_cond": _random(2, 9, 15)},
        (*_T, "cross_attn_cond"),
    ),
    "ACE-Step 1.5": Other(
        "ace.ace_step15.AceStepConditionGenerationModel",
        dict(in_channels=24, hidden_size=96, text_hidden_dim=12, timbre_hidden_dim=8,
             audio_acoustic_hidden_dim=8, num_dit_layers=2, num_lyric_layers=1, num_timbre_layers=1,
             num_tokenizer_layers=1, num_heads=6, num_kv_heads=3, head_dim=16, intermediate_size=88,
             sliding_window=3, fsq_dim=96, encoder_hidden_size=96, encoder_intermediate_size=88,
             encoder_num_heads=6),
        (1, 8, 30), 12,
        {"lyric_embed": _random(1, 5, 12), "refer_audio": _random(1, 8, 30),
         "audio_codes": torch.arange(6).view(1, 6, 1)},
    ),
    "ACE-Step": Other(
        "ace.model.ACEStepTransformer2DModel",
        dict(num_layers=2, inner_dim=80, speaker_embedding_dim=6, text_embedding_dim=12,
             ssl_latent_dims=[8, 8], lyric_encoder_vocab_size=9, **_HEADS),
        (1, 8, 16, 15), 12,
        {"speaker_embeds": _random(1, 6), "lyric_token_idx": torch.arange(5)[None]},
    ),
    "Hunyuan3D 2": Other(
        "hunyuan3d.model.Hunyuan3Dv2",
        dict(in_channels=8, context_in_dim=12, hidden_size=80, num_heads=5, depth=2,
             depth_single_blocks=2),
        (2, 8, 15), 12,
    ),
    "Hunyuan3D 2.1": Other(
        "hunyuan3dv2_1.hunyuandit.HunYuanDiTPlain",
        dict(in_channels=8, hidden_size=80, context_dim=12, depth=5, num_heads=5, num_moe_layers=2,
             num_experts=3),
        (2, 8, 14), 12, names=_T,
    ),
    "TripoSplat": Other(
        "triposplat.model.LatentSeqMMFlowModel",
        dict(q_token_length=15, model_channels=120, cond_channels=12, num_blocks=2,
             num_head_channels=24),
        (1, 15, 16), 12, {"x": [_random(1, 15, 16), _random(1, 1, 5)]}, _T,
    ),
    "MageFlow": Other(
        "mage_flow.model.MageFlowTransformer2DModel",
        dict(in_channels=16, out_channels=16, num_layers=2, joint_attention_dim=12,
             axes_dims_rope=(4, 6, 6), **_HEADS),
        (2, 16, 5, 3), 12, {"attention_mask": _MASK, "ref_latents": [_random(2, 16, 2, 2)]},
    ),
    "CogVideoX": Other(
        "cogvideo.model.CogVideoXTransformer3DModel",
        dict(num_layers=2, time_embed_dim=16, text_embed_dim=12,
             use_rotary_positional_embeddings=True, **_HEADS),
        _VIDEO, 12,
    ),
    "HiDream": Other(
        "hidream.model.HiDreamImageTransformer2DModel",
        dict(patch_size=2, in_channels=16, num_layers=2, num_single_layers=2,
             caption_channels=[12, 12], text_emb_dim=6, axes_dims_rope=(4, 6, 6),
             llama_layers=[0, 1, 2, 2], **_HEADS),
        _IMAGE, 12, {"y": _random(2, 6), "encoder_hidden_states_llama3": _random(2, 3, 4, 12)}, _T,
    ),
    "HiDream O1": Other(
        "hidream_o1.model.HiDreamO1Transformer",
        dict(
            text_config_overrides=dict(
                vocab_size=9, hidden_size=96, intermediate_size=88, num_hidden_layers=2,
                num_attention_heads=6, num_key_value_heads=3, head_dim=16, rope_dims=[4, 2, 2],
            ),
            vision_config_overrides=dict(hidden_size=16, num_heads=2, intermediate_size=8, depth=1),
        ),
        (1, 3, 160, 96), 12,
        {"input_ids": torch.arange(7)[None], "position_ids": torch.arange(22).expand(1, 3, 22),
         "vinput_mask": torch.arange(22)[None] >= 7, "ar_len": 6},
        _STEPS,
    ),
    "Ernie Image": Other(
        "ernie.model.ErnieImageModel",
        dict(hidden_size=80, num_attention_heads=5, num_layers=2, ffn_hidden_size=88,
             in_channels=16, out_channels=16, text_in_dim=12, rope_axes_dim=(4, 6, 6)),
        (2, 16, 5, 3), 12, names=_STEPS,
    ),
    "Ideogram 4": Other(
        "ideogram4.model.Ideogram4Transformer2DModel",
        dict(num_layers=2, intermediate_size=88, adaln_dim=16, llm_features_dim=12,
             mrope_section=(4, 2, 2), **_HEADS),
        (2, 128, 5, 3), 12, {"attention_mask": _MASK}, _STEPS,
    ),
    "Boogu": Other(
        "boogu.model.BooguTransformer2DModel",
        dict(num_layers=2, num_double_stream_layers=2, instruction_feat_dim=12, **_OMNI),
        _IMAGE, 12, _OMNI_INPUTS, _STEPS,
    ),
    "OmniGen2": Other(
        "omnigen.omnigen2.OmniGen2Transformer2DModel",
        dict(num_layers=2, text_feat_dim=12, **_OMNI), _IMAGE, 12, _OMNI_INPUTS, _STEPS,
    ),
    "Kandinsky 5": Other(
        "kandinsky5.model.Kandinsky5",
        dict(in_text_dim=12, in_text_dim2=6, time_dim=16, model_dim=80, ff_dim=88,
             visual_embed_dim=64, num_text_blocks=1, num_visual_blocks=2, axes_dims=(4, 6, 6)),
        _VIDEO, 12, {"y": _random(1, 6)},
    ),
    "Lens": Other(
        "lens.model.LensTransformer2DModel",
        dict(in_channels=16, out_channels=4, num_layers=2, enc_hidden_dim=3,
             axes_dims_rope=(4, 6, 6), **_HEADS),
        (2, 16, 5, 3), 12, {"attention_mask": _MASK},
    ),
    "PixelDiT": Other("pixeldit.model.PixDiT_T2I", _PIXELS, (2, 3, 80, 48), 12, names=_STEPS),
    "PiD": Other(
        "pixeldit.pid.PidNet", dict(lq_hidden_dim=32, lq_num_res_blocks=1, **_PIXELS),
        (1, 3, 160, 96), 12, {"lq_latent": _random(1, 16, 5, 3), "degrade_sigma": torch.ones(1)},
        _STEPS,
    ),
    "WanDancer": Other(
        "wan.model_wandancer.WanDancerModel", dict(audio_inject_layers=[0], **_WAN),
        (1, 16, 3, 8, 8), 12, {"audio_embed": _random(1, 9, 35), "clip_fea": _random(1, 4, 1280)},
    ),
    "HuMo": Other(
        "wan.model.HumoWanModel", _WAN, _VIDEO, 12, {"audio_embed": _random(1, 3, 8, 5, 1280)}
    ),
    "Chroma Radiance": Other(
        "chroma_radiance.model.ChromaRadiance",
        dict(in_channels=3, out_channels=3, context_in_dim=12, hidden_size=80, mlp_ratio=4.0,
             num_heads=5, depth=2, depth_single_blocks=2, axes_dim=[4, 6, 6], theta=10000,
             patch_size=4, qkv_bias=True, in_dim=64, out_dim=80, hidden_dim=16, n_layers=1,
             txt_ids_dims=[], vec_in_dim=None, nerf_hidden_size=8, nerf_mlp_ratio=2, nerf_depth=1,
             nerf_max_freqs=2, nerf_tile_size=0, nerf_final_head_type="conv",
             nerf_embedder_dtype=None, use_x0=False, use_sequential_txt_ids=False),
        (2, 3, 20, 12), 12, {"guidance": torch.zeros(2)},
    ),
    "JoyImage": Other(
        "joyimage.model.JoyImageTransformer3DModel",
        dict(hidden_size=80, num_attention_heads=5, text_dim=12, num_layers=2,
             rope_dim_list=[4, 6, 6]),
        (2, 16, 1, 10, 6), 12, {"ref_latents": [_random(2, 16, 1, 4, 4)]},
        ("hidden_states", "timestep"),
    ),
    "Z-Image in pixels": Other(
        "lumina.model.NextDiTPixelSpace",
        dict(patch_size=4, in_channels=3, dim=320, n_heads=5, n_kv_heads=5, n_layers=2,
             n_refiner_layers=1, qk_norm=True, cap_feat_dim=12, axes_dims=[16, 24, 24],
             axes_lens=[300, 512, 512], multiple_of=8, z_image_modulation=True,
             pad_tokens_multiple=32, decoder_hidden_size=16, decoder_num_res_blocks=1),
        (1, 3, 20, 12), 12, {"num_tokens": 7}, _STEPS,
    ),
    "AuraFlow": Other(
        "aura.mmdit.MMDiT",
        dict(dim=80, n_layers=4, n_double_layers=2, n_heads=5, global_conddim=80, cond_seq_dim=12),
        (2, 4, 10, 6), 12,
    ),
    "HunyuanDiT": Other(
        "hydit.models.HunYuanDiT",
        dict(hidden_size=80, depth=6, num_heads=5, text_states_dim=12, text_states_dim_t5=16,
             text_len=7, text_len_t5=4, log_fn=id),
        (2, 4, 10, 6), 12,
        {"text_embedding_mask": _MASK, "encoder_hidden_states_t5": _random(2, 4, 16),
         "text_embedding_mask_t5": torch.ones(2, 4)},
        _T,
    ),
    "Mochi": Other(
        "genmo.joint_model.asymm_models_joint.AsymmDiTJoint",
        dict(in_channels=16, hidden_size_x=80, hidden_size_y=40, depth=2, num_heads=5, use_t5=True,
             t5_feat_dim=16, t5_token_length=7, learn_sigma=False, qk_norm=True,
             mlp_ratio_x=12288 / 80),
        _VIDEO, 16, {"attention_mask": _MASK[1:].float(), "num_tokens": 4},
    ),
    "Cosmos": Other(
        "cosmos.model.GeneralDIT",
        dict(max_img_h=64, max_img_w=64, max_frames=8, in_channels=16, out_channels=16,
             patch_spatial=2, patch_temporal=1, model_channels=120, num_blocks=2, num_heads=5,
             block_x_format="THWBD", crossattn_emb_channels=12, pos_emb_cls="rope3d",
             affline_emb_norm=True, use_adaln_lora=True, adaln_lora_dim=8,
             extra_per_block_abs_pos_emb=True, extra_per_block_abs_pos_emb_type="learnable"),
        _VIDEO, 12, {"fps": 24}, _STEPS,
    ),
}
# fmt: on
