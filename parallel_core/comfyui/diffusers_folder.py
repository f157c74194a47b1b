"""Opens a diffusers folder as a ComfyUI model."""

import json
from pathlib import Path
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.sd
import comfy.supported_models_base
import comfy.utils
import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from torch import Tensor, nn

from ..extras import require_diffusers

# ComfyUI prefers the suffixes in this order.
_SUFFIXES = (".fp16.safetensors", ".safetensors", ".fp16.bin", ".bin")
_PREDICTIONS = {"epsilon": "EPS", "v_prediction": "V_PREDICTION"}
# Early releases of diffusers saved the attention weights under other names.
_RENAMED = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


class PixelUNet(nn.Module):
    """Gives diffusers' unconditional `UNet2DModel` the arguments that ComfyUI passes."""

    def __init__(self, unet: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.unet, self.dtype = unet, dtype

    def forward(self, x: Tensor, timesteps: Tensor, **unused: object) -> Tensor:
        return self.unet(x, timesteps).sample


class Folder:
    """A pipeline with a `unet` subfolder, or a bare UNet. It is needed only during one load."""

    def __init__(self, root: Path) -> None:
        self._root = root
        unet = root / "unet" if (root / "unet").is_dir() else root
        self._config = _read_json(unet / "config.json")
        weights = _weights_in(unet, "diffusion_pytorch_model")
        kind = self._config.get("_class_name")
        if weights is None or kind not in ("UNet2DConditionModel", "UNet2DModel"):
            raise ValueError(
                f"The diffusers folder {root.name} holds no UNet with its config.json and one "
                "weights file. For other models, put a single-file version in diffusion_models."
            )
        self.unet_file = weights
        self._scheduler = _read_json(root / "scheduler" / "scheduler_config.json") or _read_json(
            root / "scheduler_config.json"
        )

    def denoiser(self, weights: dict[str, Tensor], options: dict[str, Any]) -> ModelPatcher | None:
        """Return a stock patcher, or None if ComfyUI does not know this UNet."""
        if self._config["_class_name"] == "UNet2DModel":
            patcher = self._pixel_model(weights, options.get("dtype"))
        else:
            patcher = comfy.sd.load_diffusion_model_state_dict(weights, options)
        if patcher is not None and self._scheduler:
            self._apply_scheduler(patcher.model)
        return patcher

    def companions(self, embeddings: list[str] | None) -> tuple[CLIP | None, VAE | None]:
        """Return the text encoder and the VAE, or None for each that is missing."""
        encoders = [
            str(path)
            for name in ("text_encoder", "text_encoder_2")
            if (path := _weights_in(self._root / name, "model", "pytorch_model"))
        ]
        clip = comfy.sd.load_clip(encoders, embedding_directory=embeddings) if encoders else None
        vae = _weights_in(self._root / "vae", "diffusion_pytorch_model")
        return clip, VAE(sd=comfy.utils.load_torch_file(str(vae))) if vae else None

    def _apply_scheduler(self, model: BaseModel) -> None:
        """What a single file says with marker tensors, a folder says in its scheduler."""
        prediction = self._scheduler.get("prediction_type", "epsilon")
        if prediction not in _PREDICTIONS or "EDM" in self._scheduler.get("_class_name", ""):
            raise ValueError(
                f"The scheduler of {self._root.name} ({self._scheduler.get('_class_name')}, "
                f"{prediction}) is not supported. Use a single-file checkpoint of this model."
            )
        zero_snr = bool(self._scheduler.get("rescale_betas_zero_snr"))
        model.model_config.sampling_settings["zsnr"] = zero_snr
        model.model_type = comfy.model_base.ModelType[_PREDICTIONS[prediction]]
        model.model_sampling = comfy.model_base.model_sampling(model.model_config, model.model_type)
        if isinstance(model.diffusion_model, PixelUNet):
            from diffusers import DDPMScheduler

            settings = self._scheduler | {"rescale_betas_zero_snr": False}
            betas = DDPMScheduler.from_config(settings).betas.double()
            model.model_sampling._register_schedule(given_betas=betas, zsnr=zero_snr)

    def _pixel_model(self, weights: dict[str, Tensor], dtype: torch.dtype | None) -> ModelPatcher:
        require_diffusers(f"{self._root.name} holds a UNet2DModel, which")
        from diffusers import UNet2DModel

        dtype = dtype or comfy.model_management.unet_dtype(supported_dtypes=[torch.float32])
        if dtype.itemsize == 1:
            raise ValueError("A UNet2DModel cannot run in fp8. Set weight_dtype to default.")
        if not self._scheduler or self._config.get("num_class_embeds"):
            raise ValueError(
                f"{self._root.name} must be an unconditional model with a scheduler_config.json, "
                "which holds its noise schedule. Copy the whole pipeline folder."
            )
        with torch.device("meta"):
            unet = UNet2DModel.from_config(self._config).to(dtype).eval().requires_grad_(False)
        config = comfy.supported_models_base.BASE({"disable_unet_model_creation": True})
        config.set_inference_dtype(dtype, None)
        config.latent_format = comfy.latent_formats.LatentFormat()
        config.latent_format.latent_channels = unet.config.in_channels
        config.latent_format.spacial_downscale_ratio = 1
        model = BaseModel(config)
        model.diffusion_model = PixelUNet(unet, dtype)

        def current_name(key: str) -> str:
            return ".".join(["unet", *(_RENAMED.get(part, part) for part in key.split("."))])

        model.load_model_weights({current_name(key): value for key, value in weights.items()})
        if missing := [name for name, weight in unet.named_parameters() if weight.is_meta]:
            raise ValueError(
                f"The weights in {self._root.name} lack {missing[0]}, which its config.json needs. "
                "Download the folder again."
            )
        device = comfy.model_management.get_torch_device()
        return ModelPatcher(model, device, torch.device("cpu"))


def _weights_in(folder: Path, *stems: str) -> Path | None:
    candidates = (folder / (stem + suffix) for stem in stems for suffix in _SUFFIXES)
    return next(filter(Path.is_file, candidates), None)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path.name} is damaged ({error}). Download it again.") from error
