"""The networks that ComfyUI's model patches hold, small and with seeded weights."""

import importlib
import logging

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import torch
from torch import nn

from .basics import ANY, node
from .controls import CPU, DEVICE, seeded

_BUILT = {"operations": comfy.ops.manual_cast, "dtype": torch.float32}
_WAN_WIDTH = 512


def _stock(name):
    """ComfyUI loads its extra nodes under another name, and they check their own classes."""
    loader = importlib.import_module("nodes").NODE_CLASS_MAPPINGS["ModelPatchLoader"]
    return loader.load_model_patch.__globals__[name]


def _blockwise(layers, width, masked=False):
    make = _stock("QwenImageBlockWiseControlNet")
    return make(layers, additional_in_dim=4 * masked, dim=width, **_BUILT)


def _z_image():
    """The small Z-Image has one block, so only the refiner's two blocks pass a hint on."""
    from comfy.ldm.lumina.controlnet import ZImage_Control

    narrow = {"n_kv_heads": 1, "ffn_dim_multiplier": 0.05, "n_control_layers": 1}
    return ZImage_Control(additional_in_dim=17, refiner_control=True, **narrow, **_BUILT)


def _lllite(masked):
    from comfy.ldm.anima.lllite import AnimaLLLite

    shapes = {
        "lllite_conditioning1.conv1.weight": (8, 3 + masked),
        "lllite_conditioning1.conv3.weight": (16,),
        "lllite_conditioning1.proj.weight": (8,),
    }
    targets = ("self_attn_q_proj", "self_attn_v_proj", "cross_attn_q_proj", "mlp_layer1")
    for name in (f"lllite_dit_blocks_{i}_{target}" for i in (0, 1, 27) for target in targets):
        shapes |= {f"{name}.down.weight": (8, 384), f"{name}.cond_to_film.weight": (16, 8)}
    return AnimaLLLite({name: torch.empty(s) for name, s in shapes.items()}, None, **_BUILT)


def _uni3c():
    from comfy.ldm.wan.uni3c import WanUni3CControlnet

    widths = dict.fromkeys(("conv_out_dim", "time_embed_dim", "out_proj_dim"), _WAN_WIDTH)
    sizes = {"dim": 48, "ffn_dim": 64, "num_heads": 2, "num_layers": 2, "mid_channels": 8}
    return WanUni3CControlnet(**widths, **sizes, **_BUILT)


def _infinite_talk():
    sizes = {"intermediate_dim": 8, "in_dim": _WAN_WIDTH, "out_dim": 8, "context_tokens": 4}
    network = _stock("MultiTalkModelPatch")(num_layers=3, **sizes, **_BUILT)
    for block in network.blocks:
        block.audio_cross_attn.num_heads, block.audio_cross_attn.head_dim = 4, _WAN_WIDTH // 4
    return network


def _style_projector():
    sizes = {"siglip_token_nums": 2, "style_token_nums": 5, "siglip_token_dims": 8}
    return _stock("SigLIPMultiFeatProjModel")(hidden_size=512, **sizes, **_BUILT)


_NETWORKS = {
    "qwen": lambda: _blockwise(1, 3072),
    "qwen, masked": lambda: _blockwise(1, 3072, masked=True),
    "blockwise for wan": lambda: _blockwise(3, _WAN_WIDTH),
    "z-image": _z_image,
    "lllite": lambda: _lllite(masked=False),
    "lllite, masked": lambda: _lllite(masked=True),
    "uni3c": _uni3c,
    "infinite talk": _infinite_talk,
    "style": _style_projector,
}


def second_model(kind, seed=0):
    return comfy.model_patcher.ModelPatcher(seeded(_NETWORKS[kind](), seed), DEVICE, CPU)


@node(("MODEL_PATCH",), kind="STRING", seed="INT")
def RandomModelPatch(kind, seed):
    return (second_model(kind, seed),)


class _Pages:
    """Like the objects of ComfyUI's pager, this holds an address and cannot be pickled."""

    __module__ = "comfy_aimdo.model_vbar"


class _Packed(nn.Parameter):
    pass


@node(("MODEL_PATCH",), model_patch="MODEL_PATCH", how="STRING")
def ChangedModelPatch(model_patch, how):
    network = model_patch.model
    linears = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    if how == "paged":  # This is what dynamic VRAM leaves on a network that it has loaded.
        network.dynamic_pins, network.dynamic_vbars = {CPU: _Pages()}, {CPU: _Pages()}
        for layer in linears:
            layer._pin_state, layer._v_signature, layer._pins = _Pages(), _Pages(), _Pages()
    elif how == "fp8":
        for layer in linears:
            layer.weight.data = layer.weight.to(torch.float8_e4m3fn)
    elif how == "packed":
        linears[0].weight = _Packed(linears[0].weight, requires_grad=False)
    elif how == "lora":
        model_patch = model_patch.clone()
        model_patch.add_patches({"img_in.bias": (torch.ones(_WAN_WIDTH),)})
    return (model_patch,)


class PoolingVae(comfy.sd.VAE):
    """Encodes a picture as its means over squares of 8 pixels. ComfyUI loads it as any VAE."""

    def __init__(self, has_frames):
        self.first_stage_model = seeded(nn.Linear(3, 16), 0)
        self.patcher = comfy.model_patcher.ModelPatcher(self.first_stage_model, CPU, CPU)
        self._has_frames = has_frames

    def spacial_compression_encode(self):
        return 8

    def temporal_compression_decode(self):
        return 4

    def encode(self, pixels):
        logging.info("encoding a picture of %s", tuple(pixels.shape))
        comfy.model_management.unload_all_models()  # A small card has no room for both.
        comfy.model_management.load_models_gpu([self.patcher])
        means = nn.functional.avg_pool2d(pixels.movedim(-1, 1), 8).movedim(1, -1)
        latent = 20 * self.first_stage_model(means - 0.5).movedim(-1, 1)
        return latent[::4].movedim(0, 1)[None] if self._has_frames else latent


@node((ANY,), has_frames="BOOLEAN")
def SmallVae(has_frames):
    return (PoolingVae(has_frames),)


class _Guide:
    """Another pack's patch with a second model, which carries its hints in a list."""

    def __init__(self, model_patch, vae, image, habit):
        self.model_patch, self.vae, self.image, self.habit = model_patch, vae, image, habit
        self.hints, self.encoded, self.calls = [], None, 0

    def __call__(self, args):
        network, index = self.model_patch.model, args["block_index"]
        if self.encoded is None:
            try:
                latent = self.vae.encode(self.image)
            except Exception:  # Packs fall back like this when memory runs out.
                latent = torch.zeros(1, 16, 1, 6, 4)
            self.encoded = network.process_input_latent_image(latent).mean(1, keepdim=True)
        if self.habit == "counts":
            self.calls += 1
        elif self.habit == "counts in its network":
            network.additional_in_dim += 1
        elif self.habit == "opens the vae":
            self.vae.first_stage_model.eval()
        hint = network.control_block(
            args["img"], self.hints.pop() if index else self.encoded, index
        )
        if index < 2:
            self.hints.append(hint)
        return args | {"img": args["img"] + hint}

    def models(self):
        return [self.model_patch]


@node(("MODEL",), model="MODEL", model_patch="MODEL_PATCH", vae=ANY, image="IMAGE", habit="STRING")
def GuideOfAPack(model, model_patch, vae, image, habit):
    model = model.clone()
    model.set_model_double_block_patch(_Guide(model_patch, vae, image, habit))
    return (model,)
