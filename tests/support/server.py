"""A real ComfyUI for the tests, which runs workflows on small models through its HTTP API."""

import itertools
import json
import re
import time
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
from support.processes import eventually
from support.tolerance import relative_error
from support.workflows import FALLS_BACK, LAST, STOCK

# An older ComfyUI does not record which file a stock loader's model came from.
TELLS_FILES = comfyui_has("comfy/sd.py", "cached_patcher_init")
# An older ComfyUI takes any Flux to have the real number of heads.
NARROW_FLUX = comfyui_has("comfy/model_detection.py", 'sum(dit_config["axes_dim"])')
_HELPERS = [Path(__file__).with_name("helper_nodes"), HELPER_NODES]
_MARKS = (STOCK, LAST, FALLS_BACK)
_nonces = itertools.count()  # A new nonce makes ComfyUI run a node that it has cached.


def _with_audio(graph, workflow, video):
    """Join an empty audio latent to the video's, if the family makes both."""
    if not (shape := FAMILIES[workflow.family].audio):
        return video
    audio = graph.add("ZeroLatent", shape=" ".join(map(str, (workflow.shape[0], *shape))), nonce=0)
    audio = workflow.audio(graph, audio)
    return graph.add("LTXVConcatAVLatent", video_latent=video, audio_latent=audio)


class Server(ComfyServer):
    """A ComfyUI process with the pack and the helper nodes, which lives for one `with` block.

    The object itself lives in pytest's process. It writes each model's file on first use, and
    remembers the stock latent of each workflow, which nothing that a test does can change.
    """

    def __init__(self, base, flags=("--cpu",), **options):
        super().__init__(base, flags, _HELPERS, **options)
        self.models = base / "models"
        self._stock, self._reports = {}, []
        self._log_start = 0

    def reset(self, keep_models=False):
        """Bring the server to the state in which every test finds it.

        No prompt is queued, no model is loaded, no output is cached, and the settings, the status
        and `log` are as after the start. Idle workers and files stay, as they are slow to make.
        `keep_models` also leaves the loaded models and ComfyUI's cache, which saves seconds.
        """
        self._end_prompts()
        if not keep_models:
            self.probe("EmptyCache")
        self.probe("RestoreSettings")
        self._reports = []
        self._log_start = len(self.whole_log())

    def _end_prompts(self):
        """End what a failed test has left running. Its workers may hang, so they are stopped."""
        if any(self.request("/queue").values()):
            self.request("/queue", {"clear": True})
            self.request("/interrupt", {})
            self.request("/distri/stop", {})
            eventually(lambda: not any(self.request("/queue").values()), 300)

    def wait(self, prompt_id, timeout=3600):
        """Let the server say when the prompt ends. Polling would take CPU from the workers."""
        deadline = time.monotonic() + timeout
        while not self.request(f"/testing/wait/{prompt_id}"):
            if time.monotonic() > deadline:
                raise TimeoutError(f"No result in {timeout} s:\n{self.log()[-4000:]}")
        return super().wait(prompt_id)

    def log(self):
        """Return what the server has printed since the last reset."""
        return self.whole_log()[self._log_start :]

    def whole_log(self):
        return super().log()

    @cached_property
    def nodes(self):
        return self.request("/object_info")

    def inputs_of(self, node):
        return self.nodes[node]["input"].get("required", {})

    def needs_nodes_of(self, workflow):
        """Skip the test if an older ComfyUI lacks one of the workflow's nodes."""
        for node in self.graph(workflow).nodes.values():
            if node["class_type"] not in self.nodes and not TELLS_FILES:
                pytest.skip(f"this ComfyUI has no {node['class_type']}")

    def file(self, family, name=None, seed=0):
        """Return the name of a seeded model of that family, as Distri Load Model lists it."""
        if family.startswith("flux") and family != "flux-wide" and not NARROW_FLUX:
            pytest.skip("this ComfyUI detects Flux only at its real width")
        if not FAMILIES[family].is_in_comfyui():
            pytest.skip(f"this ComfyUI has no {family}")
        folder = "checkpoints" if FAMILIES[family].is_unet else "diffusion_models"
        name = f"{folder}/{name or family}.safetensors"
        if not (self.models / name).exists():
            random_models.write_model(self.models / name, family, seed)
        return name

    def lora(self, family):
        """Return the name of a LoRA that covers linears and convolutions throughout the model."""
        path = self.models / "loras" / f"{family}.safetensors"
        if not path.exists():
            weights = random_models.build(family).named_parameters()
            layers = [(n, w) for n, w in weights if w.ndim in (2, 4) and n.endswith(".weight")]
            random_models.write_lora(path, layers)
        return path.name

    def prompt(self, graph, workflow, seed, tokens=77):
        """Add a seeded stand-in for an encoded prompt to `graph`, and return the link to it."""
        family = FAMILIES[workflow.family]
        sizes = {"tokens": tokens, "width": family.context_width, "pooled": family.pooled_width}
        prompt = graph.add("SeededConditioning", seed=seed, **sizes)
        if options := family.prompt_options:
            return graph.add("WithExtras", conditioning=prompt, extras=json.dumps(options))
        return prompt

    def graph(self, workflow, split=None, reports=True):
        """Build `workflow` from stock nodes alone, or with our loader and the nodes of `split`."""
        graph = Graph()
        model = self._add_model(graph, workflow, split)
        ours_come_last = LAST in (split or ())
        if ours_come_last:
            model = workflow.model(graph, model)
        sampler, sampler_inputs = "KSampler", {}
        for node, inputs in (entry for entry in split or () if entry not in _MARKS):
            if node.endswith("Sampler"):
                sampler, sampler_inputs = node, inputs
            else:
                model = graph.add(node, model=model, **inputs)
        shape = " ".join(map(str, workflow.shape))
        latent = graph.add("ZeroLatent", shape=shape, nonce=next(_nonces))
        if not ours_come_last:
            model = workflow.model(graph, model)
        positive = self.prompt(graph, workflow, 1, workflow.positive_tokens)
        positive = workflow.positive(graph, positive)
        negative = self.prompt(graph, workflow, 2, workflow.negative_tokens)
        inputs = {
            "model": model,
            "positive": positive,
            "negative": workflow.negative(graph, negative),
            "latent_image": _with_audio(graph, workflow, workflow.latent(graph, latent)),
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
        if FAMILIES[workflow.family].audio:
            samples = graph.add("LTXVSeparateAVLatent", av_latent=samples)
            graph.add("SaveLatent", samples=[samples[0], 1], filename_prefix="sound")
        graph.add("SaveLatent", samples=samples, filename_prefix="latent")
        return graph

    def _add_model(self, graph, workflow, split):
        name, dtype = workflow.file or self.file(workflow.family), workflow.weight_dtype
        folder, _, file = name.partition("/")
        if split is not None and not (STOCK in split and TELLS_FILES):
            model = graph.add("DistriLoadModel", model_name=name, weight_dtype=dtype)
        elif folder == "diffusion_models":
            model = graph.add("UNETLoader", unet_name=file, weight_dtype=dtype)
        else:
            model = graph.add("CheckpointLoaderSimple", ckpt_name=file)
        if workflow.lora is not None:
            lora = {"lora_name": self.lora(workflow.family), "strength_model": workflow.lora}
            model = graph.add("LoraLoaderModelOnly", model=model, **lora)
        return model

    def latent(self, graph):
        """Run `graph`, and return the latent that it saves."""
        return self.saved(self.run(graph, timeout=600))

    def saved(self, outputs):
        """Return the saved latent, or the pair of video and audio."""
        self._reports = outputs.get("reports", self._reports)
        paths = sorted(map(self.output_path, outputs["latents"]))
        latents = tuple(load_file(path)["latent_tensor"] for path in paths)
        assert all(torch.isfinite(latent).all() for latent in latents)
        return latents if len(latents) > 1 else latents[0]

    def stock(self, workflow):
        """Return the latent that stock nodes give. The last run's reports stay as they are."""
        if workflow not in self._stock:
            self._stock[workflow] = self.latent(self.graph(workflow, reports=False))
        return self._stock[workflow]

    def sample(self, workflow, *split):
        """Return the latent that our loader and the nodes of `split` give."""
        if FALLS_BACK in split or all(node != "DistriAutoParallel" for node, _ in split):
            return self.latent(self.graph(workflow, split))
        # A fallback equals stock whatever is wrong with the workers, so none may go unnoticed.
        earlier = len(self.whole_log())
        latent = self.latent(self.graph(workflow, split))
        fallback = re.search(r"Auto has (fallen|given up|gone on).*", self.whole_log()[earlier:])
        assert not fallback, fallback[0]
        return latent

    def error(self, workflow, *split):
        """Return the relative error of our latent against the stock one."""
        return relative_error(self.sample(workflow, *split), self.stock(workflow))

    def probe(self, node, keeping=None, **inputs):
        """Run one helper node.

        ComfyUI may drop a model that a prompt lacks, so the prompt includes those of `keeping`.
        """
        graph = Graph()
        nodes = keeping.nodes.items() if keeping else ()
        graph.nodes = dict(itertools.takewhile(lambda n: n[1]["class_type"] != "ZeroLatent", nodes))
        graph.add(node, nonce=next(_nonces), **inputs)
        return self.run(graph)

    def set_variable(self, name, text):
        """Set an environment variable in the server, until the next reset."""
        self.probe("SetVariable", name=name, text=text)

    def state(self, keeping=None):
        """Return the workers' process ids, their last reports and the bytes that they hold."""
        return self.probe("WorkerState", keeping)["state"][0]

    def status(self):
        return self.request("/distri/status")

    def last_reports(self):
        """Return each rank's report of the last run. Unlike `state`, this runs no prompt."""
        return self._reports

    def calls(self):
        """Return the numbers of exact and of stale calls of each rank in the last run."""
        return [(r.get("exact", 0), r.get("stale", 0)) for r in self.state()["reports"]]
