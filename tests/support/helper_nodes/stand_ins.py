"""Just enough of the large models that some stock nodes take beside a MODEL."""

from types import SimpleNamespace as Namespace

import comfy.model_patcher
import torch
from torch import nn

from .basics import ANY, node
from .second_models import PoolingVae, second_model

_SECOND_MODELS = {
    **dict.fromkeys(["QwenImageDiffsynthControlnet", "ZImageFunControlnet"], "blockwise for wan"),
    "AnimaLLLiteApply": "lllite",
    "USOStyleReference": "style",
    "WanUni3CControlnetApply": "uni3c",
    "WanInfiniteTalkToVideo": "infinite talk",
}


def _model_patch(asker):
    if asker in _SECOND_MODELS:
        return second_model(_SECOND_MODELS[asker])
    network = nn.Module()
    network.project_modules = []
    return comfy.model_patcher.ModelPatcher(network, *[torch.device("cpu")] * 2)


def _vae(asker):
    if asker in _SECOND_MODELS:
        return PoolingVae(has_frames=True)
    frames = [1] * asker.startswith(("Wan", "ARVideo"))
    return Namespace(
        encode=lambda _: torch.ones(1, 4 if "SUPIR" in asker else 16, *frames, 6, 4),
        decode=lambda _: torch.ones(1, 48, 32, 3),
        vae_dtype=torch.float32,
        first_stage_model=Namespace(gaussians_per_point=1, gs=Namespace(model_channels=1)),
    )


@node((ANY,), kind="STRING", asker="STRING")
def StandIn(kind, asker):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(1, 20, 2, 8, generator=generator)
    sound = torch.randn(13, 1, 24, 768, generator=generator)
    made = {
        "MODEL_PATCH": _model_patch,
        "VAE": _vae,
        "LORA_MODEL": lambda _: {"diffusion_model.final_layer.linear.diff_b": torch.ones(64)},
        "AUDIO": lambda _: {"sample_rate": 44100, "waveform": torch.zeros(1, 1, 8)},
        "AUDIO_ENCODER_OUTPUT": lambda _: {"encoded_audio_all_layers": list(sound)},
        "CLIP_VISION_OUTPUT": lambda _: Namespace(
            all_hidden_states=hidden, penultimate_hidden_states=hidden[:, 0]
        ),
    }
    return (made[kind](asker) if kind in made else None,)


@node(("MODEL",), model="MODEL")
def LikeTripoSplat(model):
    model.model.diffusion_model.q_token_length = 1
    return (model,)
