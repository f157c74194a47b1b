"""Workflows that apply the files of `controlnets.py`, through ComfyUI's own nodes."""

from typing import NamedTuple

from families import FAMILIES
from support import controlnets
from support.features import picture


class Use(NamedTuple):
    """One Apply ControlNet node. `through` are nodes between it and the loader."""

    kind: str
    start: float = 0
    end: float = 1
    strength: float = 0.7
    through: tuple = ()
    dtype: str = ""


UNION = Use("union", through=(("SetUnionControlNetType", (("type", "depth"),)),))
ADVANCED = Use("xlabs", through=(("AsAdvancedControlNet", ()),))


def file_of(server, kind, family):
    path = server.models / "controlnet" / f"{kind}.safetensors"
    if not path.exists():
        controlnets.write(path, kind, family)
    return path.name


def guided(server, workflow, *uses):
    server.file(workflow.family)  # It skips the test if this ComfyUI lacks the family.
    files = [file_of(server, use.kind, workflow.family) for use in uses]

    def sample(graph, inputs):
        prompts = {name: inputs[name] for name in ("positive", "negative")}
        vae = graph.add("StandInVae", has_frames=FAMILIES[workflow.family].video)
        networks = {}  # Two uses of one file share its network.
        for use, file in zip(uses, files, strict=True):
            if use.dtype:
                networks[file] = graph.add("LoadControlNetAs", name=file, dtype=use.dtype)
            elif file not in networks:
                networks[file] = graph.add("ControlNetLoader", control_net_name=file)
            controlnet = networks[file]
            for name, more in use.through:
                controlnet = graph.add(name, control_net=controlnet, **dict(more))
            given = {"control_net": controlnet, "image": picture(graph, workflow, "image")}
            given |= {"strength": use.strength, "start_percent": use.start, "end_percent": use.end}
            name = "ControlNetApplyAdvanced"
            if "inpainting" in use.kind:
                name = "ControlNetInpaintingAliMamaApply"
                given["mask"] = picture(graph, workflow, "mask")
            node, _ = graph.add(name, vae=vae, **given, **prompts)
            prompts = {"positive": [node, 0], "negative": [node, 1]}
        return graph.add("KSampler", **inputs | prompts)

    return workflow.but(custom=sample)


def with_reference(workflow):
    def referring(graph, prompt):
        return graph.add(
            "ReferenceLatent", conditioning=prompt, latent=picture(graph, workflow, "latent")
        )

    return workflow.but(positive=referring)
