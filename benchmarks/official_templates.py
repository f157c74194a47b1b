"""Reads ComfyUI's official templates: their usage, their active nodes, and the models they load."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

Node = Mapping[str, Any]  # This is a node in the page's form of a workflow.

_MUTED, _BYPASSED = 2, 4  # These are values of a node's `mode`.

# A template names only a file, and ComfyUI tells a model's class from the weights. So this table
# gives, for each denoiser under `comfy.ldm`, patterns of its files' names in lower case. The first
# match counts, so a variant comes before its family.
DENOISERS = {
    "ace.ace_step15.AceStepConditionGenerationModel": ("acestep_v1.5*", "ace_step_1.5*"),
    "ace.model.ACEStepTransformer2DModel": ("ace_step_v1_*",),
    "anima.model.Anima": ("anima-*",),
    "audio.dit.AudioDiffusionTransformer": ("stable_audio_3*", "stable-audio-open*"),
    "boogu.model.BooguTransformer2DModel": ("boogu_image_*",),
    "chroma.model.Chroma": ("chroma1-*",),
    "chroma_radiance.model.ChromaRadiance": ("chroma-radiance*",),
    "cogvideo.model.CogVideoXTransformer3DModel": ("void_pass*",),
    "ernie.model.ErnieImageModel": ("ernie-image*",),
    "flux.model.Flux": ("flux1-*", "flux.1-*", "flux2_*", "flux-2-*", "longcat_image*", "ovis_*"),
    "hidream.model.HiDreamImageTransformer2DModel": ("hidream_i1_*", "hidream_e1_*"),
    "hidream_o1.model.HiDreamO1Transformer": ("hidream_o1_*",),
    "hunyuan3d.model.Hunyuan3Dv2": ("hunyuan3d-dit-v2*",),
    "hunyuan3dv2_1.hunyuandit.HunYuanDiTPlain": ("hunyuan_3d_v2.1*",),
    "hunyuan_video.model.HunyuanVideo": ("hunyuan_video_*", "hunyuanvideo1.5_*", "capybara_*"),
    "ideogram4.model.Ideogram4Transformer2DModel": ("ideogram4_*",),
    "joyimage.model.JoyImageTransformer3DModel": ("joyai_image_*",),
    "kandinsky5.model.Kandinsky5": ("kandinsky5*",),
    "krea2.model.SingleStreamDiT": ("krea2_*",),
    "lens.model.LensTransformer2DModel": ("lens_*",),
    "lightricks.av_model.LTXAVModel": ("ltx-2-*", "ltx-2.3-*"),
    "lightricks.model.LTXVModel": ("ltx-video-*",),
    "lumina.model.NextDiT": ("z_image_*", "netayume*", "newbie-image*"),
    "mage_flow.model.MageFlowTransformer2DModel": ("mage_flow_*",),
    "minimax.model.MiniMaxH3Model": ("minimax_h3_*",),
    "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper": ("sd3.5_*",),
    "modules.diffusionmodules.openaimodel.UNetModel": ("sd_xl_*", "lotus-*", "svd_*"),
    "omnigen.omnigen2.OmniGen2Transformer2DModel": ("omnigen2_*",),
    "pixeldit.model.PixDiT_T2I": ("pixeldit_*",),
    "pixeldit.pid.PidNet": ("pid_*",),
    "qwen_image.model.QwenImageTransformer2DModel": (
        *("qwen_image_edit_*", "qwen_image_2512_*", "qwen_image_layered_*", "qwen_image_fp8_*"),
        "firered-image-edit-*",
    ),
    "seedvr.model.NaDiT": ("seedvr2_*",),
    "triposplat.model.LatentSeqMMFlowModel": ("triposplat_*",),
    "wan.ar_model.CausalWanModel": ("causal_forcing*",),
    "wan.model.CameraWanModel": ("wan2.?_fun_camera_*",),
    "wan.model.HumoWanModel": ("humo_*",),
    "wan.model.SCAIL2WanModel": ("wan2.1_14b_scail_2_*",),
    "wan.model.VaceWanModel": ("wan2.1_vace_*",),
    "wan.model.WanModel_S2V": ("wan2.2_s2v_*",),
    "wan.model_wandancer.WanDancerModel": ("wan2.2_dancer_*",),
    "wan.model.WanModel": (
        *("wan2.?_[it]2v_*", "wan2.2_ti2v_*", "wan2.1_flf2v_*", "wan2_1-i2v-*", "wan21-wanmove*"),
        *("wan2.?_fun_control_*", "wan2.?_fun_inp*", "wan2.2_bernini_*", "chrono_edit_*"),
    ),
}
# These load as a MODEL, but detect or segment. No sampler runs them, so there is no step to split.
_DETECTORS = ("sam3*", "rt_detr_*", "sdpose_*")


@dataclass(frozen=True)
class Template:
    """One official template.

    Attributes:
        usage: The figure by which ComfyUI's template browser ranks it.
        needs_version: The oldest ComfyUI that it is said to run on.
        nodes: The nodes that would run, with those of its subgraphs in the subgraphs' place.
    """

    name: str
    usage: int
    needs_version: str
    nodes: tuple[Node, ...]

    @property
    def model_files(self) -> list[str]:
        """The files of the models that it samples. A template of API nodes has none."""
        names = (str(node["widgets_values"][0]) for node in self.nodes if _is_loader(node))
        return [name for name in dict.fromkeys(names) if not _matches(name, _DETECTORS)]


def read_templates(folder: Path) -> list[Template]:
    """Read the templates that `index.json` in `folder` lists, each once."""
    categories = json.loads((folder / "index.json").read_text(encoding="utf-8"))
    entries = {entry["name"]: entry for category in categories for entry in category["templates"]}
    templates = []
    for name, entry in entries.items():
        graph = json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))
        subgraphs = {s["id"]: s for s in graph.get("definitions", {}).get("subgraphs", [])}
        nodes = tuple(_active_nodes(graph, subgraphs))
        version = entry.get("minComfyUIVersion", "0")
        templates.append(Template(name, entry.get("usage", 0), version, nodes))
    return templates


def denoiser_of(file: str) -> str | None:
    """Return the full name of the class that ComfyUI builds from a file, if the table has it."""
    return next((f"comfy.ldm.{k}" for k, names in DENOISERS.items() if _matches(file, names)), None)


def takes(node: Node, kind: str) -> bool:
    return any(socket["type"] == kind for socket in node.get("inputs", ()))


def _is_loader(node: Node) -> bool:
    """A loader makes a MODEL from a file. The page's reroutes only pass one on."""
    gives_model = any(socket["type"] == "MODEL" for socket in node.get("outputs", ()))
    return gives_model and "Loader" in node["type"] and not takes(node, "MODEL")


def _active_nodes(graph: Node, subgraphs: Mapping[str, Node]) -> Iterator[Node]:
    for node in graph["nodes"]:
        if node.get("mode") in (_MUTED, _BYPASSED):
            continue
        if node["type"] in subgraphs:
            yield from _active_nodes(subgraphs[node["type"]], subgraphs)
        else:
            yield node


def _matches(file: str, patterns: tuple[str, ...]) -> bool:
    name = file.replace("\\", "/").rpartition("/")[2].lower()
    return any(fnmatchcase(name, pattern) for pattern in patterns)
