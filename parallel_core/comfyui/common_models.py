"""ComfyUI's classes at the sizes of common models, and a call of each, with no download.

The sizes are the defaults of ComfyUI's classes, what its detection forces, or published configs.
The calls are those of ComfyUI's official templates, and the lengths of prompts are typical ones.
"""

import importlib
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from ..nested import Inputs

Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ComfyModel:
    """One of ComfyUI's denoisers, as `distri doctor` builds it. Shapes are those of one sample.

    Attributes:
        title: Its name for users.
        kind: The path of its class, below `comfy.ldm`.
        config: The arguments of that class.
        later_config: Those arguments that an older ComfyUI's class does not know.
        size: The size in pixels of the call.
        prompts: The number of prompts in a step, which is 2 with CFG.
        is_eight_bit: Whether its usual file has the blocks' matrices in fp8 or int8.
        latents: The latent's shape, and then that of the audio if there is any.
        timestep: The name of the argument for the time.
        tensors: The shapes of the further arguments.
        constants: The arguments that are no tensors.
    """

    title: str
    kind: str
    config: Mapping[str, object]
    later_config: Mapping[str, object] = field(default_factory=dict)
    size: str
    prompts: int
    is_eight_bit: bool
    latents: tuple[Shape, ...]
    timestep: str = "timestep"
    tensors: Mapping[str, Shape]
    constants: Mapping[str, object] = field(default_factory=dict)

    def empty(self, dtype: torch.dtype) -> nn.Module:
        """Build the model on the meta device. Raise ValueError if this ComfyUI lacks its class."""
        import comfy.ops

        module, _, name = f"comfy.ldm.{self.kind}".rpartition(".")
        try:
            cls = getattr(importlib.import_module(module), name)
        except (ModuleNotFoundError, AttributeError) as error:
            raise ValueError(f"This ComfyUI has no {self.title}. Update it.") from error
        source = inspect.getsource(sys.modules[module])
        config = {**self.config, **{k: v for k, v in self.later_config.items() if k in source}}
        with torch.device("meta"):
            operations = comfy.ops.manual_cast
            return cls(**config, dtype=dtype, device="meta", operations=operations).eval()

    def inputs(self, dtype: torch.dtype) -> Inputs:
        def zeros(shape: Shape) -> torch.Tensor:
            return torch.zeros(1, *shape, dtype=dtype, device="meta" if shape else "cpu")

        latents = [zeros(shape) for shape in self.latents]
        inputs = {"x": latents if len(latents) > 1 else latents[0], self.timestep: torch.ones(1)}
        return inputs | {name: zeros(s) for name, s in self.tensors.items()} | dict(self.constants)


_WAN_14B = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40}
_WAN_LATENT = (16, 21, 60, 104)
COMFY_MODELS = {
    # The templates use the pruned file, whose modulation has a few inputs from a table. Their
    # number and the table's length are assumed, and are too small to matter.
    "minimax": ComfyModel(
        title="MiniMax H3", kind="minimax.model.MiniMaxH3Model",
        config={"adaln_curve_grid": 1024, "time_embed_dim": 8},
        size="864x480x124", prompts=1, is_eight_bit=True,
        latents=((24, 37, 30, 54), (32, 2, 207)), tensors={"context": (256, 5376)},
    ),
    "ltx2": ComfyModel(
        title="LTX 2.3", kind="lightricks.av_model.LTXAVModel",
        config={
            "rope_type": "split", "cross_attention_adaln": True, "apply_gated_attention": True,
            "caption_proj_before_connector": True, "caption_projection_first_linear": False,
            "connector_num_layers": 8, "connector_num_attention_heads": 32,
            "audio_connector_attention_head_dim": 64, "connector_apply_gated_attention": True,
        },
        size="1280x704x121", prompts=1, is_eight_bit=True,
        latents=((128, 16, 22, 40), (8, 126, 16)),
        tensors={"context": (1024, 4096 + 2048), "a_timestep": ()},
        constants={"attention_mask": None},
    ),
    "ltxv": ComfyModel(
        title="LTXV 2B", kind="lightricks.model.LTXVModel", config={},
        size="768x512x97", prompts=2, is_eight_bit=False,
        latents=((128, 13, 16, 24),), tensors={"context": (128, 4096)},
        constants={"attention_mask": None},
    ),
    "krea2": ComfyModel(
        title="Krea2", kind="krea2.model.SingleStreamDiT", config={},
        size="1024", prompts=1, is_eight_bit=True,
        latents=((16, 1, 128, 128),), timestep="timesteps", tensors={"context": (256, 12 * 2560)},
    ),
    "chroma": ComfyModel(
        title="Chroma", kind="chroma.model.Chroma",
        config={
            "in_channels": 64, "out_channels": 64, "context_in_dim": 4096, "hidden_size": 3072,
            "mlp_ratio": 4.0, "num_heads": 24, "depth": 19, "depth_single_blocks": 38,
            "axes_dim": [16, 56, 56], "theta": 10000, "patch_size": 2, "qkv_bias": True,
            "in_dim": 64, "out_dim": 3072, "hidden_dim": 5120, "n_layers": 5,
        },
        later_config={"txt_ids_dims": [], "vec_in_dim": None},
        size="1024", prompts=2, is_eight_bit=True,
        latents=((16, 128, 128),), tensors={"context": (256, 4096), "guidance": ()},
    ),
    "anima": ComfyModel(
        title="Anima", kind="anima.model.Anima",
        config={
            "max_img_h": 240, "max_img_w": 240, "max_frames": 128, "in_channels": 16,
            "out_channels": 16, "patch_spatial": 2, "patch_temporal": 1, "model_channels": 2048,
            "num_blocks": 28, "num_heads": 16, "crossattn_emb_channels": 1024,
            "pos_emb_cls": "rope3d", "use_adaln_lora": True, "rope_enable_fps_modulation": False,
        },
        size="1024", prompts=2, is_eight_bit=False,
        latents=((16, 1, 128, 128),), timestep="timesteps", tensors={"context": (512, 1024)},
    ),
    "wan": ComfyModel(
        title="Wan 14B", kind="wan.model.WanModel", config=_WAN_14B,
        size="832x480x81", prompts=1, is_eight_bit=True,
        latents=(_WAN_LATENT,), tensors={"context": (512, 4096)},
    ),
    "vace": ComfyModel(
        title="Wan VACE 14B", kind="wan.model.VaceWanModel",
        config=_WAN_14B | {"vace_layers": 8, "vace_in_dim": 96},
        size="832x480x81", prompts=1, is_eight_bit=False, latents=(_WAN_LATENT,),
        tensors={"context": (512, 4096), "vace_context": (1, 96, *_WAN_LATENT[1:])},
        constants={"vace_strength": [1.0]},
    ),
}  # fmt: skip
