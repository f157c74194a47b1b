"""Builds workflows on small models and runs them through a real server's API."""

import itertools
from functools import cached_property
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import random_models
from comfy_server import ComfyServer, Graph
from demo import HELPER_NODES
from environment import comfyui_has
from families import FAMILIES
from support.tolerance import relative_error
from support.workflows import LAST, STOCK

TELLS_FILES = comfyui_has("comfy/sd.py", "cached_patcher_init")
# An older ComfyUI takes any Flux to have the real number of heads.
NARROW_FLUX = comfyui_has("comfy/model_detection.py", 'sum(dit_config["axes_dim"])')
HELPERS = [Path(__file__).with_name("helper_nodes"), HELPER_NODES]
_nonces = itertools.count()


class Server(ComfyServer):
    """A ComfyUI with the helper nodes, which runs `Workflow`s. Use it in a `with` block."""

    def __init__(self, base, flags=("--cpu",), **options):
        super().__init__(base, flags, HELPERS, **options)
        self.models = base / "models"
        self._stock, self._reports = {}, []

    @cached_property
    def nodes(self):
        return self.request("/object_info")

    def inputs_of(self, node):
        return self.nodes[node]["input"].get("required", {})

    def needs_nodes_of(self, workflow):
        for node in self.graph(workflow).nodes.values():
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

    def prompt(self, graph, workflow, seed, tokens=77):
        family = FAMILIES[workflow.family]
        sizes = {"tokens": tokens, "width": family.context_width, "pooled": family.pooled_width}
        return graph.add("SeededConditioning", seed=seed, **sizes)

    def graph(self, workflow, split=None, reports=True):
        """With stock nodes only if `split` is None, else with our loader and those Set nodes."""
        graph, name = Graph(), workflow.file or self.file(workflow.family)
        kind, _, file = name.partition("/")
        if split is not None and not (STOCK in split and TELLS_FILES):
            model = graph.add(
                "DistriLoadModel", model_name=name, weight_dtype=workflow.weight_dtype
            )
        elif kind == "diffusion_models":
            model = graph.add("UNETLoader", unet_name=file, weight_dtype=workflow.weight_dtype)
        else:
            model = graph.add("CheckpointLoaderSimple", ckpt_name=file)
        if workflow.lora is not None:
            lora = {"lora_name": self.lora(workflow.family), "strength_model": workflow.lora}
            model = graph.add("LoraLoaderModelOnly", model=model, **lora)
        sampler, sampler_inputs = "KSampler", {}
        last = LAST in (split or ())
        model = workflow.model(graph, model) if last else model
        for node, inputs in (entry for entry in split or () if entry not in (STOCK, LAST)):
            if node.endswith("Sampler"):
                sampler, sampler_inputs = node, inputs
            else:
                model = graph.add(node, model=model, **inputs)
        latent = graph.add(
            "ZeroLatent", shape=" ".join(map(str, workflow.shape)), nonce=next(_nonces)
        )
        inputs = {
            "model": model if last else workflow.model(graph, model),
            "positive": workflow.positive(graph, self.prompt(graph, workflow, 1)),
            "negative": workflow.negative(
                graph, self.prompt(graph, workflow, 2, workflow.negative_tokens)
            ),
            "latent_image": workflow.latent(graph, latent),
            **{"seed": 7, "steps": 2, "cfg": 3.0, "denoise": 1.0},
            **{"sampler_name": "euler", "scheduler": "normal"},
            **dict(workflow.sampler),
        }
        if workflow.custom:
            samples = workflow.custom(graph, inputs)
        else:
            samples = graph.add(sampler, **inputs, **sampler_inputs)
        if reports:
            samples = graph.add("ReportsAfter", latent=samples)
        graph.add("SaveLatent", samples=samples, filename_prefix="latent")
        return graph

    def latent(self, graph):
        return self.saved(self.run(graph, timeout=600))

    def saved(self, outputs):
        (entry,), self._reports = outputs["latents"], outputs.get("reports", self._reports)
        latent = load_file(self.output_path(entry))["latent_tensor"]
        assert torch.isfinite(latent).all()
        return latent

    def stock(self, workflow):
        if workflow not in self._stock:
            self._stock[workflow] = self.latent(self.graph(workflow, reports=False))
        return self._stock[workflow]

    def sample(self, workflow, *split):
        return self.latent(self.graph(workflow, split))

    def error(self, workflow, *split):
        """Our latent's distance from stock's."""
        return relative_error(self.sample(workflow, *split), self.stock(workflow))

    def probe(self, node, keeping=None, **inputs):
        """ComfyUI drops the models that a prompt lacks, but for those of the graph `keeping`."""
        graph = Graph()
        nodes = keeping.nodes.items() if keeping else ()
        graph.nodes = dict(itertools.takewhile(lambda n: n[1]["class_type"] != "ZeroLatent", nodes))
        graph.add(node, nonce=next(_nonces), **inputs)
        return self.run(graph)

    def state(self, keeping=None):
        return self.probe("WorkerState", keeping)["state"][0]

    def status(self):
        return self.request("/distri/status")

    def last_reports(self):
        """Without a prompt of its own, which would drop the models from ComfyUI's cache."""
        return self._reports

    def calls(self):
        """(exact, stale) calls of each rank in the last run."""
        return [(r.get("exact", 0), r.get("stale", 0)) for r in self.state()["reports"]]
