"""What comparison.py adds to its server: a prompt that needs no text encoder."""

import torch


class RandomPrompt:
    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "make"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        return {"required": dict.fromkeys(("tokens", "width", "pooled"), ("INT",))}

    def make(self, tokens: int, width: int, pooled: int) -> tuple[object]:
        extras = {"pooled_output": torch.randn(1, pooled)} if pooled else {}
        return ([[torch.randn(1, tokens, width), extras]],)


NODE_CLASS_MAPPINGS = {"RandomPrompt": RandomPrompt}
