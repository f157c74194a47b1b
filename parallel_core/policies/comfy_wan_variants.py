"""ComfyUI's variants of Wan that have a class of their own. They share Wan's blocks and signal."""

from dataclasses import replace

from ..layers.sequence.by_frame import ByFrame
from ..layers.sequence.follow import along
from ..layers.sequence.tokens import IMAGE
from ..layers.tensor.sharding import Shard
from . import comfy_wan

(_WAN,) = comfy_wan.POLICIES
(_STACK,) = _WAN.stacks
# `c` is one control stream, and `x` is the main stream as it was before the first block.
_VACE_STACK = replace(
    _STACK, blocks={"vace_blocks": {"c": IMAGE}}, follow={**_STACK.follow, "x": along(IMAGE, 1)}
)
_AUDIO = ByFrame(
    path="audio_injector",
    frames=("audio_emb", "audio_emb_global"),
    length="seq_len",
    streamed="injector",
)
_FACE = ByFrame(path="face_adapter.fuser_blocks", frames=("motion_vec",), returns_residual=True)

POLICIES = (
    # These add the camera, the pose and the references to the tokens before the first block.
    replace(
        _WAN,
        classes=(
            "comfy.ldm.wan.model.CameraWanModel",
            "comfy.ldm.wan.model.SCAILWanModel",
            "comfy.ldm.wan.model.SCAIL2WanModel",
        ),
    ),
    replace(
        _WAN,
        classes=("comfy.ldm.wan.model.VaceWanModel",),
        shards=(
            *_WAN.shards,
            Shard(of="VaceWanAttentionBlock", columns=("ffn.0",), rows=("ffn.2",)),
        ),
        stacks=(replace(_STACK, second=_VACE_STACK),),
    ),
    replace(
        _WAN,
        classes=("comfy.ldm.wan.model.WanModel_S2V",),
        # The audio's attention has the class of the text's, so Wan's own rule cuts it.
        shards=(*_WAN.shards, Shard(of="AdaLayerNorm", gathered=("linear",))),
        stacks=(replace(_STACK, by_frame=(_AUDIO,)),),
        cpu_factories=(*_WAN.cpu_factories, "FramePackMotioner.forward"),
    ),
    replace(
        _WAN,
        classes=("comfy.ldm.wan.model_animate.AnimateWanModel",),
        shards=(
            *_WAN.shards,
            Shard(
                of="FaceBlock",
                units="heads_num",
                columns=("linear1_q", "linear1_kv"),
                rows=("linear2",),
                segments={"linear1_kv": 2},
            ),
        ),
        stacks=(replace(_STACK, by_frame=(_FACE,)),),
    ),
)
