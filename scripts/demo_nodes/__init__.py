"""What an unconditional pixel model lacks: a prompt, an empty latent and a decoder."""

import torch


class DistriDemoInputs:
    CATEGORY = "Distri/demo"
    RETURN_TYPES = ("CONDITIONING", "LATENT")
    FUNCTION = "make"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        return {"required": {"size": ("INT", {"default": 32}), "count": ("INT", {"default": 4})}}

    def make(self, size: int, count: int) -> tuple[list[list[object]], dict[str, torch.Tensor]]:
        return [[torch.zeros(1, 1, 1), {}]], {"samples": torch.zeros(count, 3, size, size)}


class DistriDemoDecode:
    CATEGORY = "Distri/demo"
    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "decode"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        return {"required": {"samples": ("LATENT",)}}

    def decode(self, samples: dict[str, torch.Tensor]) -> tuple[torch.Tensor]:
        return ((samples["samples"].movedim(1, -1) / 2 + 0.5).clamp(0, 1),)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (DistriDemoInputs, DistriDemoDecode)}
