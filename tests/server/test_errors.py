"""Bad input gets an error in a node that names cause and remedy, and the next run works."""

import pytest
import torch

import random_models
from comfy_server import Graph, PromptFailed
from support.tolerance import TOLERANCE
from support.workflows import Workflow, devices, patch, sequence, tp, workflow_of

pytestmark = pytest.mark.keeps_models
SD15, FLUX = Workflow(), workflow_of("flux-small")
SHORT_RUN = SD15.but(shape=(1, 4, 17, 3), sampler=(("steps", 1),))


@pytest.fixture
def refused(server):
    """Checks the error, and that the same workers then give the stock latent."""
    server.sample(SHORT_RUN, patch(2))
    pids = server.state()["pids"]

    def check(graph, node, message):
        with pytest.raises(PromptFailed, match=message) as failure:
            server.run(graph, timeout=120)
        assert failure.value.node_type == node
        assert server.error(SHORT_RUN, patch(2)) < TOLERANCE
        assert server.state()["pids"] == pids

    return check


@pytest.mark.older
def test_comfy_can_still_unload_a_model_whose_clones_died_together(server):
    graph = Graph()
    model = graph.add(
        "DistriLoadModel", model_name=server.file(SD15.family), weight_dtype="default"
    )
    graph.add("LoseClonesAtOnce", model=model)
    assert server.run(graph)["lost"] == [False]


@pytest.mark.parametrize(
    ("text", "node", "message"),
    [
        ("cuda:0, tpu:1", "DistriDevices", "Unknown device 'tpu:1'.*such as: cuda:0, cuda:1"),
        ("0, 99", "DistriDevices", "no device cuda:.*Visible GPUs: .*--cuda-device"),
        ("cpu, cpu", "KSampler", "takes 3 workers, but Set Devices lists 2"),
    ],
)
def test_bad_devices(server, refused, text, node, message):
    refused(server.graph(SD15, [devices(text), patch(3)]), node, message)


@pytest.mark.parametrize("suffix", ["safetensors", "ckpt"])
def test_truncated_file(server, refused, suffix):
    path = server.models / f"checkpoints/cut.{suffix}"
    if suffix == "ckpt":
        torch.save({"state_dict": {"weight": torch.zeros(1 << 20)}}, path)
    else:
        random_models.write_model(path, "sd3-small")
    path.write_bytes(path.read_bytes()[:-100_000])
    graph = server.graph(SD15.but(file=f"checkpoints/{path.name}"), [])
    refused(graph, "DistriLoadModel", f"cut.{suffix} .* truncated.* again")


def test_file_that_holds_no_model(server, refused):
    path = server.models / "diffusion_models/lora.safetensors"
    random_models.write_lora(path, [("layer.weight", torch.zeros(4, 4))])
    graph = server.graph(SD15.but(file="diffusion_models/lora.safetensors"), [])
    refused(graph, "DistriLoadModel", "does not recognise a diffusion model in lora.safetensors")


def test_family_without_a_policy(server, refused):
    graph = server.graph(SD15, [sequence(2)])
    refused(graph, "DistriSetSequenceParallel", "no policy for UNetModel. Use patch parallel")


@pytest.mark.parametrize(
    ("workflow", "split", "node", "message"),
    [
        (FLUX, [sequence(2), patch(2)], patch(2)[0], "not combine. For Flux, keep sequence"),
        (FLUX, [patch(2), sequence(1, 2)], sequence()[0], "not combine. For Flux, keep sequence"),
        (
            workflow_of("wan-small", shape=(1, 16, 21, 120, 160)),
            [patch(2, "displaced")],
            "KSampler",
            "WanModel at this size is 1.24 GB .* Use sequence parallel",
        ),
    ],
    ids=["patch second", "patch first", "stale video"],
)
def test_token_splits_that_cannot_work(server, refused, limit, workflow, split, node, message):
    limit(1e9)
    refused(server.graph(workflow, split), node, message)


@pytest.mark.parametrize("linked", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.parametrize(
    "name", ["checkpoints/../../outside.safetensors", "{base}/outside.safetensors", "diffusers/.."]
)
def test_name_outside_the_model_folders(server, refused, name, linked):
    outside = server.base / "outside.safetensors"
    if not outside.exists():
        random_models.write_model(outside, "sd3-small")
    name = name.format(base=server.base)
    graph = server.graph(SD15.but(file=name), [])
    if linked:  # ComfyUI validates only what is typed into a widget
        graph.nodes["1"]["inputs"]["model_name"] = graph.add("AnyText", text=name)
    refused(graph, "DistriLoadModel", "not in ComfyUI's model folders.*choose it")


def test_lora_of_which_no_layer_fits(server, refused):
    names = ("time_embed.0.weight", "middle_block.0.in_layers.2.weight")
    layers = [(name, torch.zeros(7, 9)) for name in names]
    random_models.write_lora(server.models / "loras/misfit.safetensors", layers)

    def misfit(graph, model):
        lora = {"lora_name": "misfit.safetensors", "strength_model": 1.0}
        return graph.add("LoraLoaderModelOnly", model=model, **lora)

    graph = server.graph(SD15.but(model=misfit), [patch(2)])
    refused(graph, "KSampler", "LoRA of LoraLoaderModelOnly has no layer in common with the model")


def test_lora_of_another_model(server, refused):
    def foreign(graph, model):
        lora = {"lora_name": server.lora("flux-small"), "strength_model": 1.0}
        return graph.add("LoraLoaderModelOnly", model=model, **lora)

    graph = server.graph(SD15.but(model=foreign), [tp(2)])
    refused(graph, "LoraLoaderModelOnly", "no layer in common with the model")
