"""The sizes of each model family: real ones for benchmarks, and small ones that ComfyUI detects."""

from dataclasses import dataclass, field, replace

from environment import comfyui_dir, comfyui_has


@dataclass(frozen=True)
class Family:
    """A denoiser's class and arguments, and the shapes of its inputs.

    Attributes:
        model_class: The path of its class, below `comfy.ldm`.
        config: The arguments of that class.
        context_width: The channels of a text token.
        pooled_width: The channels of the pooled text, if the model takes one.
        channels: The channels of its input.
        video: Whether its latent has frames.
        guided: Whether it runs cond and uncond.
        tokens: The length of the text.
        extras: Its further arguments, each with its shape for one sample.
        audio: If it makes audio beside the video, the shape of a short audio latent for one sample.
        compression: The frames of a video in one frame of its latent, and the pixels in one cell.
        in_metadata: Whether ComfyUI needs `config` in the file, as it cannot tell it from shapes.
        prompt_options: What its text encoder adds to a prompt, as the tests' WithExtras takes it.
    """

    model_class: str
    config: dict[str, object]
    context_width: int
    pooled_width: int = 0
    channels: int = 16
    video: bool = False
    guided: bool = True
    tokens: int = 77
    extras: dict[str, tuple[int, ...]] = field(default_factory=dict)
    audio: tuple[int, ...] = ()
    compression: tuple[float, int] = (4, 8)
    in_metadata: bool = False
    prompt_options: dict[str, object] = field(default_factory=dict)

    @property
    def is_unet(self) -> bool:
        return self.model_class.endswith("UNetModel")

    def is_in_comfyui(self) -> bool:
        """Whether the ComfyUI under test has this family's class."""
        module, _, name = self.model_class.rpartition(".")
        file = f"comfy/ldm/{module.replace('.', '/')}.py"
        return (comfyui_dir() / file).exists() and comfyui_has(file, f"class {name}(")

    def sized(self, **config: object) -> "Family":
        return replace(self, config=self.config | config)


def _unet(
    width: int, mult: list[int], blocks: list[int], depth: list[int], **more: object
) -> Family:
    """`depth` is the number of transformer blocks after each ResBlock, by level."""
    levels = list(zip(depth, blocks, strict=True))
    config = dict(
        image_size=32, in_channels=4, out_channels=4, model_channels=320, legacy=False,
        channel_mult=mult, num_res_blocks=blocks, context_dim=width, use_spatial_transformer=True,
        transformer_depth=[d for d, n in levels for _ in range(n)],
        transformer_depth_output=[d for d, n in levels for _ in range(n + 1)],
        transformer_depth_middle=max(depth),
    )  # fmt: skip
    return Family(
        "modules.diffusionmodules.openaimodel.UNetModel", config | more, width, channels=4
    )


def _sdxl(mult: list[int], blocks: list[int], depth: list[int]) -> Family:
    family = _unet(2048, mult, blocks, depth, num_classes="sequential", adm_in_channels=2816)
    family = family.sized(num_head_channels=64, use_linear_in_transformer=True)
    return replace(family, pooled_width=1280, extras={"y": (2816,)})


# fmt: off
_FLUX = Family(
    "flux.model.Flux",
    dict(
        in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=4096, patch_size=2,
        hidden_size=3072, num_heads=24, mlp_ratio=4.0, depth=19, depth_single_blocks=38,
        axes_dim=[16, 56, 56], theta=10000, qkv_bias=True, guidance_embed=True, txt_ids_dims=[],
    ),
    4096, 768, guided=False, tokens=512, extras={"y": (768,), "guidance": ()},
)
_FLUX2 = replace(_FLUX, channels=128, pooled_width=0, extras={}).sized(
    in_channels=128, out_channels=128, vec_in_dim=None, patch_size=1, axes_dim=[32] * 4,
    mlp_ratio=3.0, global_modulation=True, mlp_silu_act=True, qkv_bias=False, ops_bias=False,
    txt_ids_dims=[3], guidance_embed=False,
)
_HUNYUAN = Family(
    "hunyuan_video.model.HunyuanVideo",
    dict(
        in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=4096, patch_size=[1, 2, 2],
        hidden_size=3072, num_heads=24, mlp_ratio=4.0, depth=20, depth_single_blocks=40,
        axes_dim=[16, 56, 56], theta=256, qkv_bias=True, guidance_embed=True, byt5=False,
        meanflow=False, use_cond_type_embedding=False, vision_in_dim=None, meanflow_sum=False,
    ),
    4096, 768, video=True, guided=False, tokens=256, extras={"y": (768,), "guidance": ()},
)
_WAN = Family(
    "wan.model.WanModel", dict(dim=5120, ffn_dim=13824, num_heads=40, num_layers=40),
    4096, video=True, tokens=512,
)
_QWEN = Family("qwen_image.model.QwenImageTransformer2DModel", {}, 3584, video=True)
_SD3 = Family(
    "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper",
    dict(
        depth=4, in_channels=16, input_size=None, adm_in_channels=2048,
        pos_embed_max_size=48, num_patches=48 * 48,
        context_embedder_config={
            "target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 256}
        },
    ),
    4096, 2048, extras={"y": (2048,)},
)
_PIXART = Family("pixart.pixartms.PixArtMS", dict(depth=2), 4096, channels=4)
_LUMINA = Family(
    "lumina.model.NextDiT",
    dict(
        in_channels=16, dim=2304, n_heads=24, n_kv_heads=8, n_layers=1, qk_norm=True,
        cap_feat_dim=2304, axes_dims=[32, 32, 32], axes_lens=[300, 512, 512],
    ),
    2304,
)
_Z_IMAGE = replace(_LUMINA, context_width=2560).sized(
    dim=3840, n_heads=30, n_kv_heads=30, cap_feat_dim=2560, axes_dims=[32, 48, 48],
    ffn_dim_multiplier=8 / 3, z_image_modulation=True, pad_tokens_multiple=32,
)
_MINIMAX = Family(
    "minimax.model.MiniMaxH3Model", {}, 5120, channels=24, video=True, guided=False,
    audio=(32, 2, 5), compression=(17 / 5, 16),
)
_SMALL_MINIMAX = replace(_MINIMAX, context_width=96).sized(
    hidden_size=192, num_layers=2, token_refiner_num_layers=1, num_attention_heads=4,
    ffn_hidden_size=512, text_dim=96, time_embed_hidden_size=128, time_embed_dim=64,
)
_SMALL_LTXV = Family(
    "lightricks.model.LTXVModel",
    dict(
        num_layers=2, num_attention_heads=4, attention_head_dim=32, cross_attention_dim=128,
        caption_channels=96,
    ),
    96, channels=128, video=True, compression=(8, 32), in_metadata=True,
    prompt_options={"attention_mask": {"ones": [9, 77]}},
)
_SMALL_LTXAV = replace(
    _SMALL_LTXV, model_class="lightricks.av_model.LTXAVModel", audio=(8, 7, 16),
    prompt_options={"unprocessed_ltxav_embeds": True},
).sized(
    audio_num_attention_heads=4, audio_attention_head_dim=16, audio_cross_attention_dim=64,
    rope_type="split", frequencies_precision="float64", use_middle_indices_grid=True,
    causal_temporal_positioning=True, av_ca_timestep_scale_multiplier=1000.0,
    connector_num_layers=1, connector_num_attention_heads=4, connector_attention_head_dim=24,
)
# In LTX 2.3 the text arrives at the widths of the video and the audio, side by side.
_SMALL_LTX23 = replace(_SMALL_LTXAV, context_width=128 + 64).sized(
    cross_attention_adaln=True, apply_gated_attention=True, caption_proj_before_connector=True,
    caption_projection_first_linear=False, connector_apply_gated_attention=True,
    connector_attention_head_dim=32, audio_connector_attention_head_dim=16,
)
_TWO_AND_TWO = dict(depth=2, depth_single_blocks=2)
_SMALL_HUNYUAN = _HUNYUAN.sized(hidden_size=384, num_heads=3, **_TWO_AND_TWO)
_SMALL_WAN = _WAN.sized(dim=512, ffn_dim=1280, num_heads=4, num_layers=3)
_KREA2 = Family("krea2.model.SingleStreamDiT", {}, 12 * 2560, video=True, guided=False)
_CHROMA = replace(_FLUX, model_class="chroma.model.Chroma", guided=True, pooled_width=0)
_CHROMA = replace(_CHROMA, extras={"guidance": ()}, config=dict(
    in_channels=64, out_channels=64, vec_in_dim=None, context_in_dim=4096, patch_size=2,
    hidden_size=3072, num_heads=24, mlp_ratio=4.0, axes_dim=[16, 56, 56], theta=10000,
    qkv_bias=True, txt_ids_dims=[], in_dim=64, out_dim=3072, hidden_dim=5120, n_layers=5,
))
_COSMOS = Family(
    "cosmos.predict2.MiniTrainDIT",
    dict(
        max_img_h=240, max_img_w=240, max_frames=128, in_channels=16, out_channels=16,
        patch_spatial=2, patch_temporal=1, model_channels=384, pos_emb_cls="rope3d",
        use_adaln_lora=True,
    ),
    1024, video=True,
)


def _wan_variant(model_class: str, channels: int = 16, **config: object) -> Family:
    family = replace(_SMALL_WAN, model_class=f"wan.{model_class}", channels=channels)
    narrow = dict(dim=384, ffn_dim=640, num_heads=3, num_layers=4, in_dim=channels)
    return family.sized(**narrow | config)


FAMILIES = {
    "sd15": _unet(768, [1, 2, 4, 4], [2, 2, 2, 2], [1, 1, 1, 0], num_heads=8),
    "sdxl": _sdxl([1, 2, 4], [2, 2, 2], [0, 2, 10]),
    "flux": _FLUX,
    "hunyuan": _HUNYUAN,
    "wan": _WAN,
    "qwen": _QWEN,
    "sd15-small": _unet(768, [1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 0], num_heads=8),
    # This is the smallest that ComfyUI takes for an SDXL. Its depths are Segmind Vega's.
    "sdxl-small": _sdxl([1, 2, 1], [2, 1, 3], [0, 1, 1]).sized(
        transformer_depth=[0, 0, 1, 1, 2, 2]
    ),
    "pixart-alpha-small": _PIXART,
    "pixart-sigma-small": _PIXART.sized(micro_condition=False),
    "sd3-small": _SD3,
    "sd35-small": _SD3.sized(qk_norm="rms", x_block_self_attn_layers=[0, 1]),
    "flux-small": replace(_FLUX, tokens=128).sized(hidden_size=512, num_heads=4, **_TWO_AND_TWO),
    # This has the real number of blocks, on which the costs of skipping and of offload depend.
    "flux-deep": replace(_FLUX, tokens=128).sized(hidden_size=256, num_heads=2),
    "flux-wide": _FLUX.sized(depth=1, depth_single_blocks=1),  # ComfyUI 0.3.75 needs this width.
    "flux2-small": _FLUX2.sized(hidden_size=256, num_heads=2, **_TWO_AND_TWO),
    "hunyuan-small": _SMALL_HUNYUAN,
    "hunyuan-i2v-small": replace(_SMALL_HUNYUAN, channels=33).sized(in_channels=33),
    "hunyuan15-small": replace(_SMALL_HUNYUAN, channels=65, extras={}).sized(
        in_channels=65, out_channels=32, vec_in_dim=None, patch_size=[1, 1, 1], byt5=True,
        depth_single_blocks=0, guidance_embed=False, use_cond_type_embedding=True,
        vision_in_dim=1152, meanflow_sum=True,
    ),
    "wan-small": _SMALL_WAN,
    "wan-i2v-small": replace(_SMALL_WAN, channels=36, extras={"clip_fea": (257, 1280)}).sized(
        model_type="i2v", in_dim=36
    ),
    "wan22-small": replace(_SMALL_WAN, channels=48).sized(in_dim=48, out_dim=48),
    "wan-vace-small": _wan_variant("model.VaceWanModel", vace_layers=2, vace_in_dim=96),
    "wan-camera-small": _wan_variant("model.CameraWanModel", 32),
    "wan-scail-small": _wan_variant("model.SCAILWanModel", 20),
    "wan-scail2-small": _wan_variant("model.SCAIL2WanModel", 20),
    "wan-s2v-small": _wan_variant("model.WanModel_S2V", num_layers=5),
    "wan-animate-small": _wan_variant("model_animate.AnimateWanModel", 36, num_layers=10),
    # This variant has no written policy.
    "wan-humo-small": _wan_variant("model.HumoWanModel", 36),
    "krea2-small": replace(_KREA2, context_width=3 * 160).sized(
        features=512, heads=4, kvheads=2, layers=2, txtlayers=3, txtdim=160
    ),
    # ComfyUI gives these two 10 blocks and 16 heads at any unknown width.
    "cosmos-predict2-small": _COSMOS,
    "anima-small": replace(
        _COSMOS, model_class="anima.model.Anima",
        prompt_options={"t5xxl_ids": {"long": [5, 81, 907, 1]}, "t5xxl_weights": {"random": [4]}},
    ),
    # ComfyUI forces this width, and the size of the MLP that makes the modulations.
    "chroma-small": _CHROMA.sized(depth=1, depth_single_blocks=1),
    "minimax-small": _SMALL_MINIMAX,
    # ConvRot rotates 256 inputs together. This has 3 such groups in its heads, and 5 in its MLP.
    "minimax-wide": _SMALL_MINIMAX.sized(
        hidden_size=256, num_attention_heads=6, ffn_hidden_size=1280
    ),
    "ltxv-small": _SMALL_LTXV,
    "ltx20-small": _SMALL_LTXAV,
    "ltx23-small": _SMALL_LTX23,
    # These two are for benchmarks. They have the real heads, ratios of widths and two seconds of
    # audio, and their text is as a forward gets it: refined already, and in LTX padded.
    "minimax-deep": replace(_SMALL_MINIMAX, context_width=512, audio=(32, 2, 80)).sized(
        hidden_size=512, ffn_hidden_size=1280, num_layers=12
    ),
    "ltx23-deep": replace(
        _SMALL_LTX23, context_width=512 + 256, tokens=1024, audio=(8, 51, 16), guided=False
    ).sized(
        num_layers=12, attention_head_dim=128, cross_attention_dim=512,
        audio_attention_head_dim=64, audio_cross_attention_dim=256,
        connector_attention_head_dim=128, audio_connector_attention_head_dim=64,
    ),
    # ComfyUI detects these three only at their real widths.
    "qwen-small": _QWEN.sized(num_layers=1),
    "lumina-small": _LUMINA,
    "zimage-small": _Z_IMAGE,
}
# fmt: on
