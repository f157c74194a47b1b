"""Each node's title, inputs, outputs, tooltips and help page."""

import pytest

PATCH = ["degree", "mode", "warmup_steps"]
KSAMPLER = "model seed steps cfg sampler_name scheduler positive negative latent_image denoise"
# Saved workflows hold these names, and the widgets' values in this order.
INTERFACE = {
    "DistriLoadModel": ("Distri Load Model", ["model_name", "weight_dtype"], "MODEL CLIP VAE"),
    "DistriAutoParallel": ("Distri Auto Parallel", ["model", "allow_approximate"], "MODEL"),
    "DistriVAEDecode": ("Parallel VAE Decode", ["samples", "vae", "degree"], "IMAGE"),
    "DistriSetTPDegree": ("Set TP Degree", ["model", "degree"], "MODEL"),
    "DistriSetPatchParallel": ("Set Patch Parallel", ["model", *PATCH], "MODEL"),
    "DistriSetSequenceParallel": (
        "Set Sequence Parallel",
        ["model", "ulysses_degree", "ring_degree"],
        "MODEL",
    ),
    "DistriSetCFGParallel": ("Set CFG Parallel", ["model", "enabled"], "MODEL"),
    "DistriSetBatchParallel": ("Set Batch Parallel", ["model", "degree"], "MODEL"),
    "DistriFeatureCache": (
        "Set Feature Cache",
        ["model", "method", "threshold", "interval", "order"],
        "MODEL",
    ),
    "DistriOffload": ("Set Offload", ["model", "resident_percent"], "MODEL"),
    "DistriDevices": ("Set Devices", ["model", "devices"], "MODEL"),
    "DistriPatchParallelSampler": ("Patch-Parallel Sampler", KSAMPLER.split() + PATCH, "LATENT"),
}
OPTIONAL = {
    "DistriSetPatchParallel": ["eight_bit", "compression"],
    "DistriPatchParallelSampler": ["compression"],
    "DistriSetSequenceParallel": ["eight_bit", "compression", "micro_batches"],
    "DistriSetTPDegree": ["micro_batches"],
    "DistriFeatureCache": ["per_block"],
    "DistriDevices": ["shares"],
    "DistriVAEDecode": ["devices"],
}


@pytest.mark.parametrize("name", INTERFACE)
@pytest.mark.quick
def test_node_interface(server, name):
    node = server.request(f"/object_info/{name}")[name]
    title, inputs, outputs = INTERFACE[name]
    assert (node["display_name"], node["category"]) == (title, "Distri")
    assert (node["input_order"]["required"], node["output"]) == (inputs, outputs.split())
    assert node["input_order"].get("optional", []) == OPTIONAL.get(name, [])
    entries = node["input"]["required"] | node["input"].get("optional", {})
    assert node["description"] and all(options["tooltip"] for _, options in entries.values())
    page = server.request(f"/extensions/my-distri.v2/docs/{name}.md")
    assert page.decode().startswith(f"# {title}")
