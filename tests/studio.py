"""Builds workflows on small models and runs them through a real server's API."""

import itertools
import time
from dataclasses import dataclass, field, replace
from functools import cached_property

import psutil
import pytest
import torch
from safetensors.torch import load_file

import random_models
from comfy_server import Graph
from environment import comfyui_has
from families import FAMILIES
from ranks import relative_error

TOLERANCE = 1e-4
_IMAGE, _VIDEO = (1, 16, 10, 6), (1, 16, 3, 6, 4)
SHAPES = {
    "sd15-small": (1, 4, 35, 5),
    "sdxl-small": (1, 4, 19, 5),
    # Stock PixArt needs height and width to add up to more than 65.
    **dict.fromkeys(["pixart-alpha-small", "pixart-sigma-small"], (1, 4, 64, 2)),
    **dict.fromkeys(["sd3-small", "sd35-small", "flux-small", "flux2-small"], _IMAGE),
    **dict.fromkeys(["hunyuan-small", "hunyuan-i2v-small", "wan-small", "wan-i2v-small"], _VIDEO),
    **dict.fromkeys(["wan22-small", "hunyuan15-small"], _VIDEO),
    **dict.fromkeys(["qwen-small", "lumina-small", "zimage-small"], _IMAGE),
}
LARGE = ("qwen-small", "lumina-small", "zimage-small")  # files of 0.8 to 1.8 GB
TELLS_FILES = comfyui_has("comfy/sd.py", "cached_patcher_init")
# An older ComfyUI takes any Flux to have the real number of heads.
NARROW_FLUX = comfyui_has("comfy/model_detection.py", 'sum(dit_config["axes_dim"])')
_nonces = itertools.count()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def unchanged(graph, value):
    return value


@dataclass(frozen=True)
class Scene:
    """A workflow, less its loader and its split."""

    family: str = "sd15-small"
    file: str = ""  # another file of that family
    weight_dtype: str = "default"
    shape: tuple = (1, 4, 35, 5)  # odd at every level, and uneven on any number of ranks
    lora: float | None = None
    negative_tokens: int = 77
    sampler: tuple = ()  # (name, value) pairs that replace KSampler's inputs
    model: object = unchanged  # these four take the graph and a link, and add nodes
    positive: object = unchanged
    negative: object = unchanged
    latent: object = unchanged
    custom: object = field(default=None)  # builds the sampler in place of KSampler

    def but(self, **changes):
        return replace(self, **changes)


def scene_of(family, **changes):
    return Scene(family, **{"shape": SHAPES.get(family, _IMAGE)} | changes)


def patch(degree, mode="sync", warmup=4):
    return ("DistriSetPatchParallel", {"degree": degree, "mode": mode, "warmup_steps": warmup})


def tp(degree):
    return ("DistriSetTPDegree", {"degree": degree})


def sequence(ulysses=1, ring=1):
    return ("DistriSetSequenceParallel", {"ulysses_degree": ulysses, "ring_degree": ring})


def patch_sampler(degree, mode="sync", warmup=4):
    return ("DistriPatchParallelSampler", patch(degree, mode, warmup)[1])


def cache(method, threshold=-1, interval=3, order=1, **optional):
    numbers = {"threshold": threshold, "interval": interval, "order": order}
    return ("DistriFeatureCache", {"method": method, **numbers, **optional})


def offload(percent):
    return ("DistriOffload", {"resident_percent": percent})


def devices(text, **optional):
    return ("DistriDevices", {"devices": text, **optional})


def auto(approximate=False):
    return ("DistriAutoParallel", {"allow_approximate": approximate})


CFG = ("DistriSetCFGParallel", {"enabled": True})
# These two go among a split's nodes.
STOCK = ("the stock loader, where ComfyUI tells its file", {})
LAST = ("our nodes come after the scene's", {})


class Studio:
    def __init__(self, server):
        self.server = server
        self.models = server.base / "models"
        self._stock, self._reports = {}, []

    @cached_property
    def nodes(self):
        return self.server.request("/object_info")

    def inputs_of(self, node):
        return self.nodes[node]["input"].get("required", {})

    def needs_nodes_of(self, scene):
        for node in self.graph(scene).nodes.values():
            if node["class_type"] not in self.nodes and not TELLS_FILES:
                pytest.skip(f"this ComfyUI has no {node['class_type']}")

    def file(self, family, name=None, seed=0):
        if family.startswith("flux") and family != "flux-wide" and not NARROW_FLUX:
            pytest.skip("this ComfyUI detects Flux only at its real width")
        folder = "checkpoints" if FAMILIES[family].is_unet else "diffusion_models"
        name = f"{folder}/{name or family}.safetensors"
        if not (self.models / name).exists():
            random_models.write_model(self.models / name, family, seed)
        return name

    def lora(self, family):
        """It covers linears and convolutions throughout the model."""
        path = self.models / "loras" / f"{family}.safetensors"
        if not path.exists():
            weights = random_models.build(family).named_parameters()
            layers = [(n, w) for n, w in weights if w.ndim in (2, 4) and n.endswith(".weight")]
            random_models.write_lora(path, layers)
        return path.name

    def prompt(self, graph, scene, seed, tokens=77):
        family = FAMILIES[scene.family]
        sizes = {"tokens": tokens, "width": family.context_width, "pooled": family.pooled_width}
        return graph.add("SeededConditioning", seed=seed, **sizes)

    def graph(self, scene, split=None, reports=True):
        """With stock nodes only if `split` is None, else with our loader and those Set nodes."""
        graph, name = Graph(), scene.file or self.file(scene.family)
        kind, _, file = name.partition("/")
        if split is not None and not (STOCK in split and TELLS_FILES):
            model = graph.add("DistriLoadModel", model_name=name, weight_dtype=scene.weight_dtype)
        elif kind == "diffusion_models":
            model = graph.add("UNETLoader", unet_name=file, weight_dtype=scene.weight_dtype)
        else:
            model = graph.add("CheckpointLoaderSimple", ckpt_name=file)
        if scene.lora is not None:
            lora = {"lora_name": self.lora(scene.family), "strength_model": scene.lora}
            model = graph.add("LoraLoaderModelOnly", model=model, **lora)
        sampler, sampler_inputs = "KSampler", {}
        last = LAST in (split or ())
        model = scene.model(graph, model) if last else model
        for node, inputs in (entry for entry in split or () if entry not in (STOCK, LAST)):
            if node.endswith("Sampler"):
                sampler, sampler_inputs = node, inputs
            else:
                model = graph.add(node, model=model, **inputs)
        latent = graph.add("ZeroLatent", shape=" ".join(map(str, scene.shape)), nonce=next(_nonces))
        inputs = {
            "model": model if last else scene.model(graph, model),
            "positive": scene.positive(graph, self.prompt(graph, scene, 1)),
            "negative": scene.negative(graph, self.prompt(graph, scene, 2, scene.negative_tokens)),
            "latent_image": scene.latent(graph, latent),
            **{"seed": 7, "steps": 2, "cfg": 3.0, "denoise": 1.0},
            **{"sampler_name": "euler", "scheduler": "normal"},
            **dict(scene.sampler),
        }
        if scene.custom:
            samples = scene.custom(graph, inputs)
        else:
            samples = graph.add(sampler, **inputs, **sampler_inputs)
        if reports:
            samples = graph.add("ReportsAfter", latent=samples)
        graph.add("SaveLatent", samples=samples, filename_prefix="latent")
        return graph

    def latent(self, graph):
        return self.saved(self.server.run(graph, timeout=600))

    def saved(self, outputs):
        (entry,), self._reports = outputs["latents"], outputs.get("reports", self._reports)
        latent = load_file(self.server.output_path(entry))["latent_tensor"]
        assert torch.isfinite(latent).all()
        return latent

    def stock(self, scene):
        if scene not in self._stock:
            self._stock[scene] = self.latent(self.graph(scene, reports=False))
        return self._stock[scene]

    def sample(self, scene, *split):
        return self.latent(self.graph(scene, split))

    def error(self, scene, *split):
        """Our latent's distance from stock's."""
        return relative_error(self.sample(scene, *split), self.stock(scene))

    def probe(self, node, keeping=None, **inputs):
        """ComfyUI drops the models that a prompt lacks, but for those of the graph `keeping`."""
        graph = Graph()
        nodes = keeping.nodes.items() if keeping else ()
        graph.nodes = dict(itertools.takewhile(lambda n: n[1]["class_type"] != "ZeroLatent", nodes))
        graph.add(node, nonce=next(_nonces), **inputs)
        return self.server.run(graph)

    def state(self, keeping=None):
        return self.probe("WorkerState", keeping)["state"][0]

    def status(self):
        return self.server.request("/distri/status")

    def last_reports(self):
        """Without a prompt of its own, which would drop the models from ComfyUI's cache."""
        return self._reports

    def calls(self):
        """(exact, stale) calls of each rank in the last run."""
        return [(r.get("exact", 0), r.get("stale", 0)) for r in self.state()["reports"]]
