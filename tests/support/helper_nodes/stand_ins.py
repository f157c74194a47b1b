"""Just enough of the large models that some stock nodes take beside a MODEL."""

from types import SimpleNamespace as Namespace

import comfy.model_patcher
import torch
from torch import nn

from .basics import ANY, node


class _AudioProjection:
    seq_len = 5

    def __call__(self, *_):
        return torch.zeros(1, 2, 4, 8)


def _model_patch(asker):
    network = nn.Module()
    if "Uni3C" in asker:
        from comfy.ldm.wan.uni3c import WanUni3CControlnet

        network.__class__ = WanUni3CControlnet
    vars(network).update(
        additional_in_dim=0,
        cond_in_channels=3,
        project_modules=[],
        controlnet_blocks=[Namespace(norm1=Namespace(linear=Namespace(in_features=512)))],
        process_input_latent_image=torch.clone,
        audio_proj=_AudioProjection(),
    )
    return comfy.model_patcher.ModelPatcher(network, *[torch.device("cpu")] * 2)


def _vae(asker):
    frames = [1] * asker.startswith(("Wan", "ARVideo"))
    return Namespace(
        encode=lambda _: torch.ones(1, 4 if "SUPIR" in asker else 16, *frames, 6, 4),
        decode=lambda _: torch.ones(1, 48, 32, 3),
        vae_dtype=torch.float32,
        first_stage_model=Namespace(gaussians_per_point=1, gs=Namespace(model_channels=1)),
    )


@node((ANY,), kind="STRING", asker="STRING")
def StandIn(kind, asker):
    hidden = torch.zeros(1, 20, 2, 8)
    made = {
        "MODEL_PATCH": _model_patch,
        "VAE": _vae,
        "LORA_MODEL": lambda _: {"diffusion_model.final_layer.linear.diff_b": torch.ones(64)},
        "AUDIO": lambda _: {"sample_rate": 44100, "waveform": torch.zeros(1, 1, 8)},
        "AUDIO_ENCODER_OUTPUT": lambda _: {"encoded_audio_all_layers": [hidden[0, None, :, 0]] * 3},
        "CLIP_VISION_OUTPUT": lambda _: Namespace(
            all_hidden_states=hidden, penultimate_hidden_states=hidden[:, 0]
        ),
    }
    return (made[kind](asker) if kind in made else None,)


@node(("MODEL",), model="MODEL")
def LikeTripoSplat(model):
    model.model.diffusion_model.q_token_length = 1
    return (model,)
