"""Writes LoRA files of each kind of adapter that ComfyUI knows."""

import torch
from safetensors.torch import save_file


def with_lora(server, name, tensors):
    save_file(tensors, server.models / "loras" / f"{name}.safetensors")
    lora = {"lora_name": f"{name}.safetensors", "strength_model": 0.7}
    return lambda graph, model: graph.add("LoraLoaderModelOnly", model=model, **lora)


def adapter(kind, outputs, inputs):
    def random(*shape, scale=0.1):
        return torch.randn(shape) * scale

    lora = {"lora_up.weight": random(outputs, 4), "lora_down.weight": random(4, inputs)}
    return {
        "lora": lambda: lora,
        "dora": lambda: lora | {"dora_scale": 1 + random(outputs, 1)},
        "loha": lambda: {
            f"hada_w{i}_{side}": random(*shape, scale=0.3)
            for i in (1, 2)
            for side, shape in (("a", (outputs, 4)), ("b", (4, inputs)))
        },
        "lokr": lambda: {
            "lokr_w1": random(8, 8, scale=0.3),
            "lokr_w2": random(outputs // 8, inputs // 8),
        },
        "glora": lambda: {
            **{"a1.weight": random(inputs, 4), "a2.weight": random(4, inputs)},
            **{"b1.weight": random(outputs, 4), "b2.weight": random(4, inputs)},
        },
        "oft": lambda: {"oft_blocks": random(outputs // 16, 16, 16), "alpha": torch.tensor(0.0)},
        "boft": lambda: {
            "oft_blocks": random(2, outputs // 16, 16, 16),
            "alpha": torch.tensor(0.0),
        },
        "diff": lambda: {"diff": random(outputs, inputs, scale=0.02), "diff_b": random(outputs)},
        "set": lambda: {"set_weight": random(outputs, inputs, scale=0.03)},
    }[kind]()
