"""The templates in workflows/, and the same on small models."""

import itertools
import json
from dataclasses import dataclass, field

import numpy
from PIL import Image

from comfy_server import Graph
from environment import ROOT
from families import FAMILIES
from support.decoding import vae_file
from support.gguf_models import gguf_pair
from support.workflows import Workflow

FOLDER = ROOT / "workflows"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))


@dataclass(frozen=True)
class Small:
    """Says what a template runs on in the tests, and how it must be split."""

    family: str
    vae: str
    degrees: dict = field(default_factory=dict)
    exact: bool = True
    width: int = 32
    height: int = 64
    length: int = 1
    steps: int = 2
    pictures: int = 1


SMALL = {
    "auto_parallel": Small("sdxl-small", "sd"),
    "flux_gguf_pooled_memory": Small("flux-small", "flux", {"tp": 2}),
    "flux_tensor_parallel": Small("flux-small", "flux", {"tp": 2}),
    "hunyuan_image_to_video_offload": Small("hunyuan-small", "hunyuan", {"ulysses": 2}, length=5),
    "hunyuan_text_to_video_cache": Small(
        "hunyuan-small", "hunyuan", {"ulysses": 2}, exact=False, length=5, steps=10
    ),
    "krea2_sequence_parallel": Small("krea2-small", "wan", {"ulysses": 2}),
    "ltx2_sequence_parallel": Small(
        "ltx23-small", "ltx-2.3", {"ulysses": 2}, width=96, height=160, length=9, steps=8
    ),
    "minimax_h3_sequence_parallel": Small("minimax-small", "minimax", {"ulysses": 2}, length=5),
    # Stock PixArt needs the latent's height and width to add up to more than 65.
    "pixart_sequence_parallel": Small(
        "pixart-sigma-small", "sd", {"ulysses": 2}, width=16, height=512
    ),
    "sdxl_lora_controlnet": Small("sdxl-small", "sd", {"cfg": 2}),
    "sdxl_patch_parallel": Small("sdxl-small", "sd", {"patch": 2}, exact=False, steps=6),
    "wan_cfg_parallel": Small("wan-small", "wan", {"cfg": 2}, length=5),
    "z_image_batch_parallel": Small("zimage-small", "flux", {"batch": 2}, pictures=4),
}


def template(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def api_workflow(name):
    return json.loads((FOLDER / "api" / f"{name}.json").read_text(encoding="utf-8"))


def is_model_file(value):
    return str(value).endswith((".safetensors", ".gguf"))


def listed_files(name):
    """Return the template's entries in `properties.models`, by the name of the file."""
    nodes = template(name)["nodes"]
    return {file["name"]: file for node in nodes for file in node["properties"].get("models", [])}


def ids_of(nodes, *words):
    """Return the ids of the nodes whose class has one of these words in its name."""
    return [key for key, node in nodes.items() if any(word in node["class_type"] for word in words)]


def overlapping(boxes):
    """Return the pairs of names whose (x, y, width, height) meet."""
    return [
        (first, second)
        for (first, a), (second, b) in itertools.combinations(boxes.items(), 2)
        if all(a[i] < b[i] + b[i + 2] and b[i] < a[i] + a[i + 2] for i in (0, 1))
    ]


def _picture(server):
    path = server.base / "input" / "noise.png"
    Image.fromarray(numpy.random.default_rng(0).integers(0, 256, (64, 64, 3), "uint8")).save(path)
    return path.name


def _model(server, family, real_name):
    """Return the name of a small model in the real one's format."""
    if real_name.endswith(".gguf"):
        return gguf_pair(server, Workflow(family=family), "Q8_0")[0].file
    return server.file(family)


def shrunk(server, name):
    """Return the API workflow with small files, encoders and sizes. Its nodes keep their ids."""
    small, graph = SMALL[name], Graph()
    family, graph.nodes = FAMILIES[small.family], api_workflow(name)
    (loader,) = ids_of(graph.nodes, "DistriLoadModel", "UNETLoader")
    loader_inputs = graph.nodes[loader]["inputs"]
    text = ("StandInTextEncoder", {"width": family.context_width, "pooled": family.pooled_width})
    classes = {
        "CLIPLoader": text,
        "DualCLIPLoader": text,
        "LTXAVTextEncoderLoader": text,
        "LTXVAudioVAELoader": ("StandInAudioVAE", {}),
        "CLIPVisionLoader": ("StandInVisionEncoder", {}),
        "ControlNetLoader": ("RandomControl", {"model": [loader, 0], "kind": "plain", "seed": 1}),
    }
    files = {
        "model_name": lambda: _model(server, small.family, loader_inputs["model_name"]),
        "unet_name": lambda: server.file(small.family).removeprefix("diffusion_models/"),
        "lora_name": lambda: server.lora(small.family),
        "vae_name": lambda: vae_file(server, small.vae),
        "image": lambda: _picture(server),
    }
    # A small checkpoint holds neither a text encoder nor a VAE.
    companions = {
        1: lambda: graph.add(text[0], **text[1]),
        2: lambda: graph.add("VAELoader", vae_name=files["vae_name"]()),
    }
    for node in list(graph.nodes.values()):
        if (file := node["inputs"].get("vae_name", "")).startswith("minimax"):
            # Load VAE builds these only at their real sizes.
            node["class_type"] = "StandInAudioVAE" if "audio" in file else "SmallMiniMaxVAE"
            node["inputs"] = {}
        for key, value in node["inputs"].items():
            if isinstance(value, list):
                if value[0] == loader and value[1] in companions:
                    node["inputs"][key] = companions[value[1]]()
            elif key in files:
                node["inputs"][key] = files[key]()
            elif key in ("width", "height", "length", "steps"):
                node["inputs"][key] = getattr(small, key)
            elif key == "frames_number":
                node["inputs"][key] = small.length
        if node["class_type"] in classes:
            node["class_type"], node["inputs"] = classes[node["class_type"]]
    return graph
